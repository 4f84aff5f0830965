"""Messages between the language service's front (HTTP, media, encoders) and its engine (scheduler, model)."""

from typing import Literal

import msgspec


class ReasoningBudget(msgspec.Struct, frozen=True, array_like=True):
    """After `num_tokens` tokens of reasoning, the output is forced to spell `closer`."""

    num_tokens: int
    opener: tuple[int, ...]  # the tokens that begin reasoning; none if the prompt has begun it
    closer: tuple[int, ...]
    exits: tuple[int, ...] = ()  # tokens that end reasoning too, such as the one that begins a tool call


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
    min_tokens: int = 0  # `stop_token_ids` are barred until the output has this many
    allowed_token_ids: frozenset[int] | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()  # token sequences that the output never completes
    reasoning_budget: ReasoningBudget | None = None

    @property
    def is_constrained(self) -> bool:
        """Whether the host works out, from the output so far, which tokens may come next."""
        return bool(self.grammar or self.bad_words or self.reasoning_budget)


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
    min_remote_tokens: int | None = None  # a prefill of this many tokens or more is asked for with `Reserved`
    export_from: int | None = None  # on a prefill worker: sample nothing, and output the cache from this page on
    priority: int = 0  # lower runs first, and is preempted last
    # For M-RoPE: int32 [prompt tokens, axes]. Output tokens go on from the largest, plus one, on every axis.
    # Empty where each token's rotary position is its place in the sequence.
    rotary_positions: bytes = b""


class Abort(msgspec.Struct, tag=True):
    request_id: str


class Pause(msgspec.Struct, tag=True):
    """A paused request keeps its place and its pages, and gets no more steps."""

    request_id: str
    paused: bool


class Provide(msgspec.Struct, tag=True):
    """A needed unit's embeddings."""

    key: bytes
    data: memoryview


class PageRun(msgspec.Struct, frozen=True, array_like=True):
    """Consecutive pages of one request in one pool. After the last pool comes the recurrent state, as a single page."""

    pool: int
    first: int
    count: int


class Pages(msgspec.Struct, array_like=True):
    run: PageRun
    data: memoryview  # whole pages, each with every layer and every head, however either side is cut


class Reserved(msgspec.Struct, array_like=True):
    """A request holds empty pages, and waits for a `Fill` of each and then `Filled`."""

    request_id: str
    ticket: int  # a preemption voids it
    runs: list[PageRun]  # the full pages first


class Fill(msgspec.Struct, tag=True):
    ticket: int
    pages: Pages


class Filled(msgspec.Struct, tag=True):
    ticket: int
    complete: bool  # if not, the engine computes the prompt itself


class Delivered(msgspec.Struct, tag=True):
    """Exported pages have reached the decoder, so more may follow."""

    request_id: str
    num_pages: int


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
    pages: Pages | None = None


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
    num_guessed: int = 0
    num_accepted: int = 0
    prefill_seconds: float = 0.0  # in steps with any prefill
    decode_seconds: float = 0.0  # in the others


class Report(msgspec.Struct, tag=True):
    """What one turn of the engine's loop produced."""

    outputs: list[Output]
    needs: list[Need]  # in the order they should be encoded
    load: Load
    reservations: list[Reserved] = []
    expert_tokens: list[int] | None = None  # so far, by expert, over all layers; only when it was counted anew


class Ready(msgspec.Struct, tag=True):
    max_model_len: int  # prompt plus output
    vocab_size: int
    cache_format: str = ""  # engines can exchange pages if this is equal
    page_bytes: tuple[int, ...] = ()  # of a page in `Pages.data`, by pool
    row_width: int | None = None  # values in a row of a unit: the hidden size, or with DeepStack a multiple of it


class Failed(msgspec.Struct, tag=True):
    """The engine could not start. The reason is written for the operator."""

    reason: str


ToEngine = Submit | Abort | Pause | Provide | Fill | Filled | Delivered
FromEngine = Report | Ready | Failed
