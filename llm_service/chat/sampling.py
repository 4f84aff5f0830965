"""A request's parameters and the server's defaults, as the engine's `Sampling`."""

import secrets
from collections.abc import Collection
from typing import Any

from llm_service.chat.errors import ContextOverflow
from llm_service.chat.request import ChatRequest, CompletionRequest, Request
from llm_service.chat.settings import ChatSettings
from llm_service.front.service import LanguageService
from protocol.errors import RequestError
from protocol.generation import Sampling

_DEFAULT_COMPLETION_TOKENS = 16
USUAL_SAMPLING = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}


class SamplingRules:
    def __init__(
        self, service: LanguageService, stop_token_ids: frozenset[int], settings: ChatSettings | None = None
    ) -> None:
        settings = settings or ChatSettings()
        self._service = service
        self._stop_token_ids = stop_token_ids
        self._max_new_tokens = settings.generation_config.get("max_new_tokens") or service.max_model_len
        self._defaults: dict[str, Any] = dict(USUAL_SAMPLING)
        if settings.reads_generation_config:
            self._adopt(service.checkpoint.json("generation_config.json", optional=True))
        self._adopt(settings.generation_config)

    def resolve(
        self, body: ChatRequest | CompletionRequest, num_prompt_tokens: int, grammar: str | None = None
    ) -> Sampling:
        self.check_ids(body.logit_bias, "logit_bias")
        self.check_ids(body.stop_token_ids, "stop_token_ids")
        self.check_ids(body.allowed_token_ids or (), "allowed_token_ids")
        prompt_logprobs = body.prompt_logprobs
        if isinstance(body, ChatRequest):
            logprobs = body.top_logprobs if body.logprobs else None
        else:
            logprobs = body.logprobs
            if body.echo and prompt_logprobs is None:
                prompt_logprobs = logprobs
        stop_token_ids = frozenset(body.stop_token_ids).union(() if body.ignore_eos else self._stop_token_ids)
        allowed = None if body.allowed_token_ids is None else frozenset(body.allowed_token_ids)
        if body.min_tokens and allowed and allowed <= stop_token_ids:
            raise RequestError("min_tokens bars every one of allowed_token_ids.", "min_tokens")
        return Sampling(
            max_tokens=self.max_tokens(body, num_prompt_tokens),
            seed=secrets.randbits(63) if body.seed is None else body.seed % 2**63,
            logit_bias=body.logit_bias,
            stop_token_ids=stop_token_ids,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            grammar=grammar,
            min_tokens=body.min_tokens,
            allowed_token_ids=allowed,
            **self._shape(body),
        )

    def max_tokens(self, body: ChatRequest | CompletionRequest, num_prompt_tokens: int) -> int:
        """What is asked for is a ceiling: clients send one large value to every server."""
        limit = self._service.max_model_len
        if isinstance(body, ChatRequest):
            param = "messages"
            asked = body.max_completion_tokens or body.max_tokens or limit
        else:
            param = "prompt"
            asked = _DEFAULT_COMPLETION_TOKENS if body.max_tokens is None else body.max_tokens
        if num_prompt_tokens == 0:
            raise RequestError("The prompt is empty.", param)
        if body.min_tokens > asked:
            raise RequestError(f"min_tokens is over the {asked} tokens that the answer may have.", "min_tokens")
        needed = max(body.min_tokens, min(asked, 1))
        if num_prompt_tokens + needed > limit:
            raise ContextOverflow(
                f"This model's maximum context length is {limit} tokens, but the request needs at least "
                f"{num_prompt_tokens} for its prompt, media included, and {needed} for its answer. Send less.",
                param,
            )
        return min(asked, limit - num_prompt_tokens, max(self._max_new_tokens, body.min_tokens))

    def check_ids(self, token_ids: Collection[int], param: str) -> None:
        if (largest := max(token_ids, default=0)) >= (size := self._service.vocab_size):
            raise RequestError(f"{param} holds the token id {largest}, but this model's ids end at {size - 1}.", param)

    def _adopt(self, config: dict[str, Any]) -> None:
        if config.get("do_sample") is False:
            self._defaults["temperature"] = 0.0
        self._defaults |= {name: config[name] for name in USUAL_SAMPLING if config.get(name) is not None}

    def _shape(self, body: Request) -> dict[str, Any]:
        shape = self._defaults | {name: value for name in self._defaults if (value := getattr(body, name)) is not None}
        if shape["temperature"] < 1e-5 or shape["top_p"] == 0:  # greedy in the limit, and unsafe to compute as asked
            shape |= {"temperature": 0.0, "top_p": 1.0}
        if not 0 < shape["top_k"] < self._service.vocab_size:
            shape["top_k"] = 0
        return shape
