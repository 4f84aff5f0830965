"""Puts an engine together: loads this rank's share, measures what memory is left, and warms the kernels."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from llm_service.engine.engine import Engine
from llm_service.engine.options import EngineOptions
from llm_service.engine.running.executor import Executor
from llm_service.engine.running.grammar import Grammars
from llm_service.engine.running.memory import agree, shape_cache
from llm_service.engine.running.runner import Limits, Runner
from llm_service.engine.scheduling.budget import PrefillPacer
from llm_service.engine.scheduling.cache import CacheManager, CacheShape
from llm_service.engine.scheduling.drafting import DraftGovernor
from llm_service.engine.scheduling.scheduler import Scheduler
from llm_service.engine.scheduling.units import UnitLedger
from llm_service.engine.warming import warm_and_measure, warm_sampler
from llm_service.models.decoder import Decoder
from llm_service.models.drafts.base import DraftModel
from llm_service.models.drafts.dflash import load_dflash
from llm_service.models.drafts.eagle3 import load_eagle3
from llm_service.models.drafts.mtp import load_mtp
from llm_service.models.layers.kv_scales import read_scales_file
from llm_service.models.layers.state import PagedState, RecurrentState, State
from llm_service.models.load import load_decoder
from llm_service.parallel.ranks import Ranks
from modeling.device import choose_dtype
from modeling.loading.checkpoint import Checkpoint
from processors.text.tokenizer import load_tokenizer
from protocol.errors import SetupError
from protocol.generation import Ready

log = logging.getLogger(__name__)

_CPU_CACHE_BYTES = 2 << 30
_GPU_TOKEN_GAP_MS = 85


@dataclass(frozen=True)
class Built:
    engine: Engine
    ready: Ready


@torch.inference_mode()
def build_engine(
    checkpoint: Checkpoint,
    options: EngineOptions,
    ranks: Ranks,
    on_loaded: Callable[[], None] = lambda: None,
    await_others: Callable[[], object] = lambda: None,
) -> Built:
    """`await_others` returns once all else on this rank's GPU is loaded. `on_loaded` follows when every rank is."""
    on_gpu = ranks.device.type != "cpu"
    dtype = choose_dtype(checkpoint.options.dtype, ranks.device)
    if len(set(ranks.collect(repr((options, dtype, checkpoint.config)), str))) > 1:
        raise SetupError(
            "The hosts of one model must have the same config, --dtype and engine flags, and these differ."
        )
    model = load_decoder(checkpoint, ranks, dtype, int8=options.quantization == "int8")
    if options.quantization_param_path:
        _set_kv_scales(model, options.quantization_param_path)
    draft = _load_draft(checkpoint, model, options)
    states = [*model.states, *(draft.states if draft else ())]
    sizes = model.sizes
    await_others()
    ranks.collect(None, None)  # hosts load at different speeds, and NCCL would not wait for hours
    on_loaded()
    ranks.warm_up()
    if options.fp8_activations:
        _round_activations(model, ranks)

    cache_dtype = torch.float8_e4m3fn if options.kv_cache_dtype == "fp8" else dtype
    shape, limits = _size_cache(model, draft, states, cache_dtype, options, ranks)
    runner = Runner(model, draft, ranks, shape, cache_dtype, limits)
    if ranks.can_capture and not options.enforce_eager:
        runner.capture()

    row_bytes = (1 + model.num_deepstack_levels) * sizes.hidden * dtype.itemsize
    scheduler = Scheduler(
        [CacheManager(shape, reuse=options.enable_prefix_caching) for _ in range(options.num_lanes)],
        UnitLedger(options.max_embedding_bytes // row_bytes),
        num_seats=limits.num_seats,
        max_step_tokens=limits.max_step_tokens,
        overlap=options.overlap_prefill,
        num_guesses=draft.num_guesses if draft else 0,
        num_stages=options.pp,
        governor=DraftGovernor() if draft else None,
        pacer=_make_pacer(options, limits, on_gpu),
    )
    grammars = Grammars(lambda: load_tokenizer(checkpoint).guidance(sizes.vocab), sizes.vocab)
    engine = Engine(scheduler, Executor(runner, ranks, grammars), plan_ahead=on_gpu, num_stages=options.pp)
    if on_gpu:
        warm_sampler(engine.executor.sampler, sizes.vocab, dtype, ranks.device)
    cache_format = _describe_cache(options, model, states, draft, ranks)
    return Built(engine, Ready(limits.max_len, sizes.vocab, cache_format, runner.pages.page_bytes))


def _make_pacer(options: EngineOptions, limits: Limits, on_gpu: bool) -> PrefillPacer | None:
    gap_ms = options.max_token_gap_ms
    if gap_ms is None and on_gpu:
        gap_ms = _GPU_TOKEN_GAP_MS
    if not gap_ms:
        return None
    # In a pipeline, a stream gets a token from one step in every `pp`.
    return PrefillPacer(gap_ms / 1000 / options.pp, limits.max_step_tokens)


def _round_activations(model: Decoder, ranks: Ranks) -> None:
    if ranks.device.type == "cuda" and torch.cuda.get_device_capability(ranks.device) < (8, 9):
        raise SetupError("--fp8-activations needs a GPU with FP8 arithmetic (Ada, Hopper or later). Leave it out.")
    num_rounding = sum(layer.round_activations() for layer in model.expert_layers)
    if not any(ranks.collect(num_rounding, int)):
        raise SetupError(
            "--fp8-activations needs experts in whole FP8 blocks of 128 x 128 on each rank. "
            "Leave it out, or if --tp cuts the blocks, add --ep."
        )


def _set_kv_scales(model: Decoder, path: str) -> None:
    scales = read_scales_file(path, model.sizes.num_layers)
    for state, index in zip(model.states, model.layers, strict=True):
        if isinstance(state, PagedState):
            state.calibrated = scales[index], scales[index]


def _size_cache(
    model: Decoder,
    draft: DraftModel | None,
    states: list[State],
    dtype: torch.dtype,
    options: EngineOptions,
    ranks: Ranks,
) -> tuple[CacheShape, Limits]:
    on_gpu = ranks.device.type != "cpu"
    context = model.sizes.context
    max_len = options.max_model_len or context
    if max_len > context:
        raise SetupError(f"--max-model-len {max_len} is beyond this model's context of {context} tokens.")
    limits = Limits(options.max_num_seqs, max_len, options.max_num_batched_tokens or (8192 if on_gpu else 256))
    lookahead = draft.lookahead if draft else 0
    margin = draft.margin if draft else 0

    free = _CPU_CACHE_BYTES
    if on_gpu:
        pools = dict.fromkeys([None, *(state.window for state in states if isinstance(state, PagedState))], 0)
        empty = agree(ranks.collect(CacheShape(options.block_size, pools, 0, lookahead, margin), CacheShape))
        free = warm_and_measure(Runner(model, draft, ranks, empty, dtype, limits), ranks, options)
    num_bytes = options.kv_cache_memory_bytes or free
    shape = shape_cache(states, dtype, num_bytes, options, max_len, limits.max_step_tokens, lookahead, margin)
    shape = agree(ranks.collect(shape, CacheShape))
    capacity = shape.num_pages[None] * shape.page_size - margin
    if options.max_model_len and capacity < max_len:
        raise SetupError(
            f"The KV cache holds {capacity} tokens, fewer than --max-model-len {max_len}. "
            "Lower that, or raise --gpu-memory-utilization or --kv-cache-memory-bytes."
        )
    limits = replace(limits, max_len=min(max_len, capacity))
    if ranks.control.rank == 0:
        log.info("The KV cache holds %d tokens; one request may have %d.", capacity * options.num_lanes, limits.max_len)
    return shape, limits


def _load_draft(checkpoint: Checkpoint, model: Decoder, options: EngineOptions) -> DraftModel | None:
    if options.speculative is None:
        return None
    recurrent = [state for state in model.states if isinstance(state, RecurrentState)]
    if not all(state.can_undo for state in recurrent):
        raise SetupError("--speculative does not work with this model: its recurrent state cannot undo a draft token.")
    count = options.num_speculative_tokens
    draft: DraftModel
    if options.draft_model is None:
        draft = load_mtp(checkpoint, model, count or 1, before_norm=options.mtp_state == "before_norm")
    else:
        source = Checkpoint(replace(checkpoint.options, model=options.draft_model, revision=None, hf_overrides=None))
        is_dflash = options.speculative == "dflash"
        draft = load_dflash(source, model, count) if is_dflash else load_eagle3(source, model, count or 1)
    for state in recurrent:
        state.num_draft_tokens = draft.num_guesses
    return draft


def _describe_cache(
    options: EngineOptions, model: Decoder, states: list[State], draft: DraftModel | None, ranks: Ranks
) -> str:
    """All that decides what a page's bytes mean. Shown to operators when two differ."""
    own = [repr((s.window, s.num_heads, s.widths, s.scales)) for s in states if isinstance(s, PagedState)]
    stages = ranks.collect(("".join(own), "".join(block.signature() for block in model.blocks)), tuple[str, str])
    layers = "".join("".join(texts) for texts in zip(*stages[:: ranks.tp.size], strict=True))
    drafting = f", {options.speculative} x{draft.lookahead}" if draft else ""
    if draft and any(isinstance(state, RecurrentState) for state in states):  # which hold what undoes each draft token
        drafting += f" with {draft.num_guesses} draft tokens"
    digest = hashlib.sha256(layers.encode()).hexdigest()[:12]
    return f"pages of {options.block_size}, {options.kv_cache_dtype} KV{drafting}, weights and KV scales {digest}"
