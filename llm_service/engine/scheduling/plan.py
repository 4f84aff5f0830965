"""A step as rank 0 holds it, and what comes of it."""

from dataclasses import dataclass, field

from llm_service.engine.scheduling.request import Request
from llm_service.engine.scheduling.step import Step
from protocol.generation import Logprob, PageRun

Exported = memoryview | list[memoryview]  # an export's bytes: whole, or in pieces of whole pages


@dataclass
class Plan:
    step: Step = field(default_factory=Step)
    requests: list[Request] = field(default_factory=list)  # one for each chunk
    imported: list[memoryview] = field(default_factory=list)  # the bytes of each import
    exporters: list[tuple[Request, PageRun]] = field(default_factory=list)  # one for each export
    handed_over: list[Request] = field(default_factory=list)  # those whose last export is here


@dataclass
class Sampled:
    """A step's results, by the index of the chunk."""

    token_ids: dict[int, list[int]] = field(default_factory=dict)  # the accepted draft tokens, and one more
    logprobs: dict[int, list[Logprob]] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[Logprob]] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)
    exported: list[Exported] = field(default_factory=list)  # one for each export
    expert_tokens: list[int] | None = None
