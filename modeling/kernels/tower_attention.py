"""Attention within each of many sequences packed end to end: full, banded or causal, with no KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.dispatch import kernel

_FULL_ROWS = 1024  # queries in one product
_BAND_ROWS = 128  # queries under one mask


@dataclass(frozen=True)
class Packing:
    lengths: tuple[int, ...]
    starts: Tensor  # int32 [sequences + 1]
    order: Tensor | None = None  # int32 [tokens]: the row at each place of a second order, within its own sequence
    windows: "Packing | None" = None  # the same rows, cut finer

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device, order: Tensor | None = None) -> "Packing":
        pinned = torch.device(device).type == "cuda"
        starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, pin_memory=pinned)
        return cls(tuple(lengths), starts.to(device, non_blocking=True), order)


@kernel
def tower_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing,
    before: int | None = None,
    after: int | None = None,
    sinks: Tensor | None = None,
    reordered: bool = False,
) -> Tensor:
    """[tokens, heads, size], where keys and values may have fewer heads. Rows and heads may be strided.

    Place i sees places i - before to i + after of its sequence; None is no limit. If `reordered`, places are those of
    `packing.order`, though no row moves. A head's sink is one more score in the softmax, with no value.
    """
    order = packing.order.long() if reordered and packing.order is not None else slice(None)
    group = q.shape[1] // k.shape[1]
    q, k, v = q[order], k[order], v[order]
    if group > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    parts = []
    start = 0
    for length, run in groupby(packing.lengths):
        stop = start + length * len(list(run))
        qs, ks, vs = (x[start:stop].unflatten(0, (-1, length)).transpose(1, 2) for x in (q, k, v))
        if before is None and after is None and sinks is None:
            part = _full(qs, ks, vs)
        else:
            part = _banded(qs, ks, vs, length if before is None else before, length if after is None else after, sinks)
        parts.append(part.transpose(1, 2).flatten(0, 1))
        start = stop
    out = parts[0] if len(parts) == 1 else torch.cat(parts)
    return torch.empty_like(out).index_copy_(0, order, out) if isinstance(order, Tensor) else out


def _full(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """[sequences, heads, length, size]. Without AMX, torch's fused kernel gains nothing from bfloat16; products do."""
    if not q.is_cpu or q.dtype != torch.bfloat16 or q.shape[2] < _FULL_ROWS // 4 or torch.cpu._is_amx_tile_supported():
        return F.scaled_dot_product_attention(q, k, v)
    heads = zip(*(x.flatten(0, 1).contiguous() for x in (q * q.shape[-1] ** -0.5, k, v)), strict=True)
    parts = [(rows @ keys.T).softmax(-1) @ values for head, keys, values in heads for rows in head.split(_FULL_ROWS)]
    return torch.cat(parts).view(q.shape)


def _banded(q: Tensor, k: Tensor, v: Tensor, before: int, after: int, sinks: Tensor | None) -> Tensor:
    """[sequences, heads, length, size], a few queries at a time against only the keys that they can see."""
    length = q.shape[2]
    places = torch.arange(length, device=q.device)
    parts = []
    for start in range(0, length, _BAND_ROWS):
        rows = slice(start, start + _BAND_ROWS)
        seen = slice(max(0, start - before), start + _BAND_ROWS + after)
        ahead = places[seen] - places[rows, None]
        scores = q[:, :, rows].float() @ k[:, :, seen].float().mT * q.shape[-1] ** -0.5
        scores.masked_fill_((ahead < -before) | (ahead > after), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            total = torch.logaddexp(total, sinks.float()[:, None, None])
        parts.append((scores - total).exp().to(v.dtype) @ v[:, :, seen])
    return torch.cat(parts, 2)
