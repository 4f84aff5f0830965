"""Warm-up on a GPU: compiles every kernel that a request could need, so that none stalls the others."""

from collections.abc import Iterator
from itertools import product

import msgspec
import torch

from llm_service.engine.options import EngineOptions
from llm_service.engine.running.piecewise import captured_sizes
from llm_service.engine.running.runner import Limits, Runner
from llm_service.engine.running.sampler import Draw, Sampler
from llm_service.engine.scheduling.request import Request
from llm_service.engine.scheduling.step import Chunk, Step
from llm_service.models.decoder import Decoder
from llm_service.parallel.ranks import Ranks
from protocol.generation import Sampling, Submit

_SAMPLER_BYTES = 40  # for each logit: the sampler's tables, its scores, a grammar's mask and the logprobs
_LATER_TURNS = (32, 256)  # new tokens behind a context
_LONG_TURN = 2048  # new tokens, from which attention first copies the keys out of their pages
_CONTEXTS = (512, 4096)  # attention is split by keys behind the longer
_HEAD_ROWS = (1, 2, 16, 32)  # more take no other kernel of ours


def warm_and_measure(runner: Runner, ranks: Ranks, options: EngineOptions) -> int:
    """Runs steps up to the largest, and returns the bytes left for the cache."""
    torch.cuda.empty_cache()
    limits = runner.limits
    vocab = runner.model.sizes.vocab
    num_drafted = runner.speculator.draft.num_guesses if runner.speculator else 0
    for index, chunks in enumerate(_steps(limits, vocab, num_drafted)):
        for lane in range(options.num_lanes if index == 0 else 1):
            step = Step([msgspec.structs.replace(chunk, lane=lane) for chunk in chunks])
            runner.run(step)
            if ranks.stage.size > 1 and ranks.stage.rank == 0:
                runner.collect(step)
            if runner.speculator:
                runner.speculator.propose(step)
    if ranks.stage.rank == 0:
        _warm_head(runner.model)
    torch.cuda.synchronize()
    ranks.collect(None, None)  # ranks that share the GPU have all reached their peak
    # torch keeps what those steps used, so it is not counted as free.
    free, size = torch.cuda.mem_get_info()
    spare = size * (1 - options.gpu_memory_utilization)
    num_sampled = limits.num_seats * (1 + num_drafted)
    later = num_sampled * vocab * _SAMPLER_BYTES
    if ranks.can_capture and not options.enforce_eager and not ranks.dp_attention:
        later += _graph_output_bytes(runner.model, limits)
    return int((free - spare) / ranks.num_sharing_device) - later


def _graph_output_bytes(model: Decoder, limits: Limits) -> int:
    """The last hidden state, and the streams that a draft model reads."""
    row_bytes = model.blocks[0].first_norm.weight.nbytes
    return sum(captured_sizes(limits.max_step_tokens)) * (1 + len(model.boundaries)) * row_bytes


def _steps(limits: Limits, vocab: int, num_drafted: int) -> Iterator[list[Chunk]]:
    """The largest first. Tiles depend on a step's tokens, its contexts, and the draft tokens of its decodes."""

    def chunk(count: int, start: int = 0, num_guesses: int = 0) -> Chunk:
        token_ids = [(count + index) % vocab for index in range(count)]
        return Chunk(seat=0, start=start, token_ids=token_ids, samples=False, num_guesses=num_guesses)

    def prefills(total: int) -> list[Chunk]:
        counts = (min(limits.max_len, total - start) for start in range(0, total, limits.max_len))
        return [chunk(count) for count in sorted(counts)]

    total = limits.max_step_tokens
    yield prefills(total)
    while total:
        yield [chunk(1), *prefills(total - 1)]
        total = total * 3 // 4
    for context, count, num_guesses in product(_CONTEXTS, _LATER_TURNS, range(1 + num_drafted)):
        if 1 + num_guesses + count <= min(limits.max_step_tokens, limits.max_len):
            start = min(context, limits.max_len - count - num_guesses)
            yield [chunk(1 + num_guesses, start, num_guesses), chunk(count, start)]
    longest = min(limits.max_step_tokens, limits.max_len)
    if longest >= _LONG_TURN:
        for context, count in product(_CONTEXTS, sorted({_LONG_TURN, longest})):
            yield [chunk(count, min(context, limits.max_len - count))]


def _warm_head(model: Decoder) -> None:
    """Logits are made outside the graphs, so no capture compiles their kernels."""
    for num_rows in _HEAD_ROWS:
        model.head.logits(model.head.rows.new_zeros(num_rows, model.sizes.hidden))


def warm_sampler(sampler: Sampler, vocab: int, dtype: torch.dtype, device: torch.device) -> None:
    logits = torch.zeros(1, vocab, dtype=dtype, device=device)
    for penalty in (0.0, 1.0):
        sampling = Sampling(max_tokens=1, temperature=1.0, presence_penalty=penalty)
        sampler.sample(logits, [Draw(Request(Submit("", [0], [], sampling), arrival=-1), seat=0, position=1)])
