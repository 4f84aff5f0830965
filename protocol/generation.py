"""Messages between the language service's front (HTTP, media, encoders) and its engine (scheduler, model)."""

from typing import Literal

import msgspec


class Sampling(msgspec.Struct, frozen=True, omit_defaults=True):
    max_tokens: int  # 0 scores the prompt and generates nothing
    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is off
    min_p: float = 0.0
    seed: int = 0  # the same seed, prompt and logits give the same tokens; below 2**63
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: int | None = None  # alternatives to report beside each generated token
    prompt_logprobs: int | None = None  # the same for each prompt token after the first
    grammar: str | None = None  # an llguidance grammar that the output must follow


class Span(msgspec.Struct, frozen=True, array_like=True):
    """Prompt positions [start, start + count) take rows [offset, offset + count) of a unit with `num_rows` in all."""

    key: bytes
    start: int
    offset: int
    count: int
    num_rows: int


class Submit(msgspec.Struct, tag=True):
    request_id: str
    token_ids: list[int]
    spans: list[Span]  # in prompt order
    sampling: Sampling
    cache_salt: str = ""


class Abort(msgspec.Struct, tag=True):
    request_id: str


class Provide(msgspec.Struct, tag=True):
    """A needed unit's embeddings."""

    key: bytes
    data: memoryview


class Logprob(msgspec.Struct, array_like=True):
    """Of the model's own distribution, before temperature, penalties and masks."""

    value: float
    top: list[tuple[int, float]]


class Progress(msgspec.Struct):
    """How a request's prefill went. Sent once, with its first output."""

    num_cached_tokens: int
    queue_ms: float
    encode_wait_ms: float
    prefill_ms: float
    prompt_logprobs: list[Logprob] | None = None


class Output(msgspec.Struct, array_like=True):
    """New tokens of one request. A stop token is included. The last output has a `finish_reason` or an `error`."""

    request_id: str
    token_ids: list[int]
    logprobs: list[Logprob] | None = None
    finish_reason: Literal["stop", "length"] | None = None
    progress: Progress | None = None
    error: str | None = None


class Need(msgspec.Struct, array_like=True):
    """A request is about to use a unit. Unless the engine has it for another request, it waits for `Provide`."""

    request_id: str
    key: bytes
    present: bool


class Load(msgspec.Struct):
    """The engine's gauges and counters."""

    num_running: int = 0
    num_waiting: int = 0
    num_pages: int = 0
    num_pages_in_use: int = 0
    embedding_bytes: int = 0
    num_preemptions: int = 0
    num_steps: int = 0


class Report(msgspec.Struct, tag=True):
    """What one turn of the engine's loop produced."""

    outputs: list[Output]
    needs: list[Need]  # in the order they should be encoded
    load: Load


class Ready(msgspec.Struct, tag=True):
    max_model_len: int  # prompt plus output
    vocab_size: int


class Failed(msgspec.Struct, tag=True):
    """The engine could not start. The reason is written for the operator."""

    reason: str


ToEngine = Submit | Abort | Provide
FromEngine = Report | Ready | Failed
