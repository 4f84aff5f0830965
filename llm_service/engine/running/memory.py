"""Sizes the cache pools, and allocates each layer's tensors."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from llm_service.engine.options import EngineOptions
from llm_service.engine.scheduling.cache import CacheShape
from llm_service.models.layers.state import PagedState, RecurrentState, State
from protocol.errors import SetupError

_WINDOW_SHARE = 0.4  # of the memory, at most, goes to window pages


def shape_cache(
    states: Sequence[State],
    dtype: torch.dtype,
    num_bytes: int,
    options: EngineOptions,
    max_model_len: int,
    max_step_tokens: int,
    lookahead: int = 0,
    margin: int = 0,
) -> CacheShape:
    """Window pools get twice what running requests can hold, the other half being reusable. Full pages get the rest."""
    size = options.block_size
    seats = options.max_num_seqs
    page_bytes: dict[int | None, int] = {None: 0}
    for state in states:
        if isinstance(state, PagedState):
            page_bytes[state.window] = page_bytes.get(state.window, 0) + size * state.bytes_per_token(dtype)
    most = seats * -(-(max_model_len + margin) // size)
    num_slots = 0
    if slot_bytes := sum(state.bytes_per_slot for state in states if isinstance(state, RecurrentState)):
        num_slots = max(1, (options.state_cache_bytes or min(num_bytes // 2, 4 * seats * slot_bytes)) // slot_bytes)
    windows = dict[int | None, int]()
    left = num_bytes - num_slots * slot_bytes
    for window in filter(None, page_bytes):
        one = -(-(window + lookahead + margin) // size) + 1
        affordable = int(num_bytes * _WINDOW_SHARE / (len(page_bytes) - 1)) // page_bytes[window]
        windows[window] = max(one + 1, min(2 * (seats * one + max_step_tokens // size), affordable))
        left -= windows[window] * page_bytes[window]
    num_full = min(most, left // max(1, page_bytes[None]))
    if num_full < 1:
        raise SetupError(
            f"Too little memory is left for the KV cache ({max(0, num_bytes) / 2**20:.1f} MiB). Raise "
            "--gpu-memory-utilization or --kv-cache-memory-bytes, lower --max-num-batched-tokens or --max-num-seqs, "
            "or use a larger --tp."
        )
    return CacheShape(size, {None: num_full, **windows}, num_slots, lookahead, margin)


def agree(shapes: Sequence[CacheShape]) -> CacheShape:
    """One scheduler serves every rank, so each pool is as small as on any rank whose layers use it."""
    windows = [None, *sorted({window for shape in shapes for window in shape.num_pages if window})]
    num_pages = {w: min(shape.num_pages[w] for shape in shapes if w in shape.num_pages) for w in windows}
    num_slots = min((shape.num_slots for shape in shapes if shape.num_slots), default=0)
    return replace(shapes[0], num_pages=num_pages, num_slots=num_slots)


def allocate(states: Sequence[State], shape: CacheShape, dtype: torch.dtype, device: torch.device) -> None:
    for state in states:
        num_heads = state.heads.stop - state.heads.start
        if isinstance(state, RecurrentState):
            slots = (shape.num_slots + 1, num_heads)
            state.tensors = tuple(zeros((*slots, *part.shape), part.dtype, device) for part in state.parts)
        else:
            pages = (shape.num_pages[state.window] + 1, shape.page_size, num_heads)
            state.tensors = tuple(zeros((*pages, width), dtype, device) for width in state.widths)


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On a CPU, NumPy's zeros take no memory until they are written; torch's take it at once."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.zeros((*shape[:-1], shape[-1] * dtype.itemsize), np.uint8)).view(dtype)
