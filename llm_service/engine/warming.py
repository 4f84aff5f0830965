"""Warm-up on a GPU: compiles every kernel that a request could need, so that none stalls the others."""

from collections.abc import Iterator

import msgspec
import torch

from llm_service.engine.options import EngineOptions
from llm_service.engine.running.runner import Limits, Runner
from llm_service.engine.running.sampler import Draw, Sampler
from llm_service.engine.scheduling.request import Request
from llm_service.engine.scheduling.step import Chunk, Step
from llm_service.parallel.ranks import Ranks
from protocol.generation import Sampling, Submit

_SAMPLER_BYTES = 40  # for each logit: the sampler's tables, its scores, a grammar's mask and the logprobs
_LATER_TURNS = (32, 256)  # new tokens behind a long context, whose attention is split by keys
_LONG_CONTEXT = 4096


def warm_and_measure(runner: Runner, ranks: Ranks, options: EngineOptions) -> int:
    """Runs steps up to the largest, and returns the bytes left for the cache."""
    torch.cuda.empty_cache()
    limits = runner.limits
    vocab = runner.model.sizes.vocab
    for index, chunks in enumerate(_steps(limits, vocab)):
        for lane in range(options.num_lanes if index == 0 else 1):
            step = Step([msgspec.structs.replace(chunk, lane=lane) for chunk in chunks])
            runner.run(step)
            if ranks.stage.size > 1 and ranks.stage.rank == 0:
                runner.collect(step)
            if runner.speculator:
                runner.speculator.propose(step)
    torch.cuda.synchronize()
    ranks.collect(None, None)  # ranks that share the GPU have all reached their peak
    # torch keeps what those steps used, so it is not counted as free.
    free, size = torch.cuda.mem_get_info()
    spare = size * (1 - options.gpu_memory_utilization)
    num_drafted = runner.speculator.draft.num_guesses if runner.speculator else 0
    num_sampled = limits.num_seats * (1 + num_drafted)
    return int((free - spare) / ranks.num_sharing_device) - num_sampled * vocab * _SAMPLER_BYTES


def _steps(limits: Limits, vocab: int) -> Iterator[list[Chunk]]:
    """The largest first. Each has a decode beside its prefills."""

    def chunks(counts: list[int], start: int) -> list[Chunk]:
        tokens = ([(first + n) % vocab for n in range(count)] for first, count in enumerate(counts))
        return [Chunk(0, start, token_ids, False) for token_ids in tokens]

    total = limits.max_step_tokens
    while total > 1:
        prefills = [min(limits.max_len, total - start) for start in range(1, total, limits.max_len)]
        yield chunks(sorted([1, *prefills]), start=0)
        total //= 2
    for count in _LATER_TURNS:
        if count < min(limits.max_step_tokens, limits.max_len):
            yield chunks([1, count], start=min(_LONG_CONTEXT, limits.max_len - count))


def warm_sampler(sampler: Sampler, vocab: int, dtype: torch.dtype, device: torch.device) -> None:
    logits = torch.zeros(1, vocab, dtype=dtype, device=device)
    for penalty in (0.0, 1.0):
        sampling = Sampling(max_tokens=1, temperature=1.0, presence_penalty=penalty)
        sampler.sample(logits, [Draw(Request(Submit("", [0], [], sampling), arrival=-1), seat=0, position=1)])
