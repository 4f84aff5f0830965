"""Keeps outputs inside their grammars, with llguidance."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from llm_service.engine.running.transfer import upload
from llm_service.engine.scheduling.request import Request


class Grammars:
    def __init__(self, load_tokenizer: Callable[[], Any], vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = cache(load_tokenizer), vocab_size
        self._matchers: WeakKeyDictionary[Request, tuple[Any, int]] = WeakKeyDictionary()  # and the tokens it has seen

    def allowed(self, requests: Sequence[Request], device: torch.device) -> tuple[Tensor | None, dict[int, str]]:
        """bool [requests, vocabulary], or None if no request has a grammar; and the error of each row that failed."""
        if not any(request.sampling.grammar for request in requests):
            return None, {}
        from llguidance import LLMatcher
        from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask

        bits, errors = allocate_token_bitmask(len(requests), self._tokenizer().vocab_size), {}
        for row, request in enumerate(requests):
            if request.sampling.grammar is None:
                continue
            matcher, num_seen = self._matchers.get(request) or (
                LLMatcher(self._tokenizer(), request.sampling.grammar, log_level=0),
                request.num_prompt_tokens,
            )
            matcher.consume_tokens(request.token_ids[num_seen:])
            self._matchers[request] = matcher, len(request.token_ids)
            fill_next_token_bitmask(matcher, bits, row)
            if matcher.is_error():
                errors[row] = "The output cannot follow the requested format: it has no way on, or is too complex."
        words = upload(bits, np.int32, device)
        allowed = (words[:, :, None] >> torch.arange(32, dtype=torch.int32, device=device)) & 1
        return allowed.flatten(1)[:, : self._vocab_size].bool(), errors
