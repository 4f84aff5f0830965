"""Token masks that depend on the output so far: grammars (with llguidance), bad words and reasoning budgets."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask
from torch import Tensor

from llm_service.engine.running.transfer import upload
from llm_service.engine.scheduling.request import Request
from protocol.generation import ReasoningBudget

_MAX_KEPT_GRAMMARS = 32
# Copies of a matcher share their lexer's states, of which llguidance allows only so many.
_MAX_COPIES = 1024
_LIMITS = LLParserLimits(step_lexer_fuel=2_000_000)  # the default is too little for an enum of 50,000 strings
_NO_WAY_ON = "The output cannot follow the requested format: it has no way on, or is too complex."


@dataclass
class _Compiled:
    matcher: Future[LLMatcher]
    num_copies: int = 0


class Grammars:
    def __init__(self, load_tokenizer: Callable[[], Any], vocab_size: int) -> None:
        self._load_tokenizer = cache(load_tokenizer)
        self._tokenizer_lock = threading.Lock()
        self._vocab_size = vocab_size
        self._compilers = ThreadPoolExecutor(4, "grammar")  # llguidance releases the interpreter lock
        self._compiled: OrderedDict[str, _Compiled] = OrderedDict()
        self._prepared: WeakKeyDictionary[Request, Future[LLMatcher]] = WeakKeyDictionary()  # outlasts `_compiled`
        self._constraints: WeakKeyDictionary[Request, _Constraints] = WeakKeyDictionary()

    def prepare(self, request: Request) -> Future[LLMatcher]:
        """Compiles its grammar on a thread, once for all the requests that have it."""
        grammar = request.sampling.grammar or ""
        compiled = self._compiled.get(grammar)
        if compiled is None or compiled.num_copies >= _MAX_COPIES:
            compiled = self._compiled[grammar] = _Compiled(self._compilers.submit(self._compile, grammar))
        compiled.num_copies += 1
        self._compiled.move_to_end(grammar)
        if len(self._compiled) > _MAX_KEPT_GRAMMARS:
            self._compiled.popitem(last=False)
        self._prepared[request] = compiled.matcher
        return compiled.matcher

    def allowed(self, requests: Sequence[Request], device: torch.device) -> tuple[Tensor | None, dict[int, str]]:
        """bool [requests, vocabulary], or None if no request is constrained; and the error of each row that failed."""
        rows = [row for row, request in enumerate(requests) if request.sampling.is_constrained]
        if not rows:
            return None, {}
        has_grammar = any(request.sampling.grammar for request in requests)
        width = self._load_tokenizer().vocab_size if has_grammar else self._vocab_size
        bits = allocate_token_bitmask(len(requests), width)
        errors = {}
        for row in rows:
            request = requests[row]
            if request not in self._constraints:
                self._constraints[request] = _Constraints(request, self._new_matcher(request))
            if not self._constraints[request].mask(request.token_ids, bits, row):
                errors[row] = _NO_WAY_ON
                self._compiled.pop(request.sampling.grammar or "", None)  # an error can stay in the shared lexer
        words = upload(bits, np.int32, device)
        allowed = (words[:, :, None] >> torch.arange(32, dtype=torch.int32, device=device)) & 1
        return allowed.flatten(1)[:, : self._vocab_size].bool(), errors

    def _new_matcher(self, request: Request) -> LLMatcher | None:
        if not request.sampling.grammar:
            return None
        matcher = self._prepared.get(request) or self.prepare(request)
        return matcher.result().deep_copy()

    def _compile(self, grammar: str) -> LLMatcher:
        with self._tokenizer_lock:
            tokenizer = self._load_tokenizer()
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # the first mask builds much of the lexer
        return matcher


class _Constraints:
    """One request's."""

    def __init__(self, request: Request, matcher: LLMatcher | None) -> None:
        self._matcher = matcher
        self._start = request.num_prompt_tokens
        self._num_seen = request.num_prompt_tokens
        budget = request.sampling.reasoning_budget
        self._reasoning = _Reasoning(budget) if budget else None
        self._last_tokens: dict[tuple[int, ...], list[int]] = {}  # of the bad words, by the tokens before them
        for word in request.sampling.bad_words:
            self._last_tokens.setdefault(word[:-1], []).append(word[-1])
        self._prefix_lengths = {len(prefix) for prefix in self._last_tokens}

    def mask(self, token_ids: list[int], bits: np.ndarray, row: int) -> bool:
        """Clears the bits of the tokens that may not follow `token_ids`. False if none is left."""
        new_ids = token_ids[self._num_seen :]
        self._num_seen = len(token_ids)
        if self._matcher:
            self._matcher.consume_tokens(new_ids)
            fill_next_token_bitmask(self._matcher, bits, row)
            if self._matcher.is_error():
                return False
        words = bits[row].view(np.uint32)
        forced = self._reasoning.next_token(new_ids) if self._reasoning else None
        # A grammar does not let reasoning end inside a character, so the closer may have to wait a step.
        if forced is not None and words[forced // 32] & _bit(forced):
            words[:] = 0
            words[forced // 32] = _bit(forced)
            return True
        for length in self._prefix_lengths:
            if length <= len(token_ids) - self._start:
                for token_id in self._last_tokens.get(tuple(token_ids[len(token_ids) - length :]), ()):
                    words[token_id // 32] &= ~_bit(token_id)
        return bool(words.any())


class _Reasoning:
    """Follows an output through its reasoning, to end it when the budget is spent."""

    def __init__(self, budget: ReasoningBudget) -> None:
        self._budget = budget
        self._recent: tuple[int, ...] = ()
        self._has_begun = not budget.opener
        self._has_ended = False
        self._num_tokens = 0

    def next_token(self, new_ids: list[int]) -> int | None:
        """The token that must come next, if one must."""
        for token_id in new_ids:
            self._see(token_id)
        if self._has_ended or not self._has_begun or self._num_tokens < self._budget.num_tokens:
            return None
        closer = self._budget.closer
        num_written = max(count for count in range(len(closer)) if self._ends_with(closer[:count]))
        return closer[num_written]

    def _see(self, token_id: int) -> None:
        budget = self._budget
        self._recent = (*self._recent, token_id)[-max(len(budget.opener), len(budget.closer)) :]
        if self._has_begun:
            self._num_tokens += 1
            self._has_ended |= self._ends_with(budget.closer) or token_id in budget.exits
        else:
            self._has_begun = self._ends_with(budget.opener)

    def _ends_with(self, token_ids: tuple[int, ...]) -> bool:
        return not token_ids or self._recent[-len(token_ids) :] == token_ids


def _bit(token_id: int) -> np.uint32:
    return np.uint32(1 << token_id % 32)
