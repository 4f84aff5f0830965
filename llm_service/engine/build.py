"""Puts an engine together: loads this rank's share, measures what memory is left, and warms the kernels."""

import logging
from dataclasses import dataclass

import torch

from llm_service.engine.cache import CacheManager, CacheShape
from llm_service.engine.engine import Engine
from llm_service.engine.executor import Executor
from llm_service.engine.grammar import Grammars
from llm_service.engine.memory import shape_cache
from llm_service.engine.options import EngineOptions
from llm_service.engine.runner import Runner
from llm_service.engine.scheduler import Scheduler
from llm_service.engine.step import Chunk, Step
from llm_service.engine.units import UnitLedger
from llm_service.models.decoder import Decoder
from llm_service.models.kv_scales import read_scales_file
from llm_service.models.load import load_decoder
from llm_service.models.state import PagedState
from llm_service.parallel.ranks import Ranks
from modeling.checkpoint import Checkpoint
from modeling.device import choose_dtype
from processors.tokenizer import load_tokenizer
from protocol.errors import SetupError
from protocol.generation import Ready

log = logging.getLogger(__name__)

_CPU_CACHE_BYTES = 2 << 30
_SAMPLER_BYTES = 40  # for each logit, while a batch is sorted


@dataclass(frozen=True)
class Built:
    engine: Engine
    ready: Ready


@torch.inference_mode()
def build_engine(checkpoint: Checkpoint, options: EngineOptions, ranks: Ranks) -> Built:
    on_gpu, seats = ranks.device.type == "cuda", options.max_num_seqs
    dtype = choose_dtype(checkpoint.options.dtype, ranks.device)
    model = load_decoder(checkpoint, ranks, dtype)
    sizes = model.sizes
    max_len = options.max_model_len or sizes.context
    if max_len > sizes.context:
        raise SetupError(f"--max-model-len {max_len} is beyond this model's context of {sizes.context} tokens.")
    step_tokens = options.max_num_batched_tokens or (8192 if on_gpu else 256)

    cache_dtype = torch.float8_e4m3fn if options.kv_cache_dtype == "fp8" else dtype
    if options.quantization_param_path:
        for state, scale in zip(
            model.states, read_scales_file(options.quantization_param_path, sizes.num_layers), strict=True
        ):
            if isinstance(state, PagedState):
                state.calibrated = scale, scale

    free = _warm_and_measure(model, ranks, options, cache_dtype, step_tokens, max_len) if on_gpu else _CPU_CACHE_BYTES
    num_bytes = ranks.least(options.kv_cache_memory_bytes or free)
    shape = shape_cache(model.states, cache_dtype, num_bytes, options, max_len, step_tokens)
    capacity = shape.num_pages[None] * shape.page_size
    if options.max_model_len and capacity < max_len:
        raise SetupError(
            f"The KV cache holds {capacity} tokens, fewer than --max-model-len {max_len}. "
            "Lower that, or raise --gpu-memory-utilization or --kv-cache-memory-bytes."
        )
    max_len = min(max_len, capacity)
    if ranks.control.rank == 0:
        log.info("The KV cache holds %d tokens; one request may have %d.", capacity, max_len)

    runner = Runner(model, ranks, shape, cache_dtype, seats, max_len)
    if ranks.can_capture and not options.enforce_eager:
        runner.capture()
    scheduler = Scheduler(
        CacheManager(shape, reuse=options.enable_prefix_caching),
        UnitLedger(options.max_embedding_bytes // (sizes.hidden * dtype.itemsize)),
        num_seats=seats,
        max_step_tokens=step_tokens,
        overlap=options.overlap_prefill,
    )
    grammars = Grammars(lambda: load_tokenizer(checkpoint).guidance(sizes.vocab), sizes.vocab)
    return Built(Engine(scheduler, Executor(runner, ranks, grammars), plan_ahead=on_gpu), Ready(max_len, sizes.vocab))


def _warm_and_measure(
    model: Decoder, ranks: Ranks, options: EngineOptions, dtype: torch.dtype, step_tokens: int, max_len: int
) -> int:
    """Runs steps up to the largest, which compiles the kernels, and returns the bytes left for the cache."""
    shape = CacheShape(
        options.block_size, dict.fromkeys([None, *(s.window for s in model.states if isinstance(s, PagedState))], 0)
    )
    runner = Runner(model, ranks, shape, dtype, options.max_num_seqs, max_len)
    torch.cuda.empty_cache()
    total = step_tokens
    while total > 1:
        counts = [min(max_len, total - start) for start in range(1, total, max_len)]
        tokens = [[(start + index) % model.sizes.vocab for index in range(n)] for start, n in enumerate([1, *counts])]
        runner.run(Step([Chunk(0, 0, token_ids, False) for token_ids in sorted(tokens, key=len)]))
        total //= 2
    torch.cuda.synchronize()
    ranks.least(0)  # ranks that share the GPU have all reached their peak
    # torch keeps what those steps used, so it is not counted as free.
    free, size = torch.cuda.mem_get_info()
    spare = size * (1 - options.gpu_memory_utilization)
    return int((free - spare) / ranks.num_sharing_device) - options.max_num_seqs * model.sizes.vocab * _SAMPLER_BYTES
