"""A request's parameters and the checkpoint's defaults, as the engine's `Sampling`."""

import secrets
from typing import Any

from llm_service.api.errors import ApiError
from llm_service.api.schema import Body, ChatBody, CompletionBody
from llm_service.front.service import LanguageService
from protocol.errors import RequestError
from protocol.generation import Sampling

_DEFAULT_COMPLETION_TOKENS = 16


class SamplingRules:
    def __init__(self, service: LanguageService, stop_token_ids: frozenset[int]) -> None:
        self._service, self._stop_token_ids = service, stop_token_ids
        config = service.checkpoint.json("generation_config.json", optional=True)
        temperature = 0.0 if config.get("do_sample") is False else 1.0
        usual = {"temperature": temperature, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
        self._defaults = {name: value if config.get(name) is None else config[name] for name, value in usual.items()}

    def resolve(self, body: ChatBody | CompletionBody, num_prompt_tokens: int, grammar: str | None = None) -> Sampling:
        self.check_ids(list(body.logit_bias), "logit_bias")
        self.check_ids(body.stop_token_ids, "stop_token_ids")
        if isinstance(body, ChatBody):
            max_tokens = self._fit(num_prompt_tokens, body.max_completion_tokens or body.max_tokens, None, "messages")
            logprobs, prompt_logprobs = (body.top_logprobs if body.logprobs else None), None
        else:
            max_tokens = self._fit(num_prompt_tokens, body.max_tokens, _DEFAULT_COMPLETION_TOKENS, "prompt")
            logprobs, prompt_logprobs = body.logprobs, (body.logprobs if body.echo else None)
        return Sampling(
            max_tokens=max_tokens,
            seed=secrets.randbits(63) if body.seed is None else body.seed % 2**63,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            logit_bias=body.logit_bias,
            stop_token_ids=frozenset(body.stop_token_ids).union(() if body.ignore_eos else self._stop_token_ids),
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            grammar=grammar,
            **self._shape(body),
        )

    def check_ids(self, token_ids: list[int], param: str) -> None:
        if (largest := max(token_ids, default=0)) >= (size := self._service.vocab_size):
            raise RequestError(f"{param} holds the token id {largest}, but this model's ids end at {size - 1}.", param)

    def _shape(self, body: Body) -> dict[str, Any]:
        shape = self._defaults | {name: value for name in self._defaults if (value := getattr(body, name)) is not None}
        if shape["temperature"] < 1e-5 or shape["top_p"] == 0:  # greedy in the limit, and unsafe to compute as asked
            shape |= {"temperature": 0.0, "top_p": 1.0}
        if not 0 < shape["top_k"] < self._service.vocab_size:
            shape["top_k"] = 0
        return shape

    def _fit(self, num_prompt_tokens: int, asked: int | None, default: int | None, param: str) -> int:
        if num_prompt_tokens == 0:
            raise RequestError("The prompt is empty.", param)
        limit = self._service.max_model_len
        room = limit - num_prompt_tokens
        if room < (needed := 1 if asked is None else asked):
            message = (
                f"This model's maximum context length is {limit} tokens, but the request needs {num_prompt_tokens} "
                f"for its prompt, media included, and {needed} for its answer. Send less, or ask for fewer tokens."
            )
            raise ApiError(400, message, param, "context_length_exceeded")
        return min(room, default or room) if asked is None else asked
