"""Causal attention over a paged cache, and the write into it.

A cache is [pages, page size, KV heads, width], in the model's dtype or in float8_e4m3fn. Position p of sequence s lies
in page `table[s, p // page size]`. Table entries wholly before a window, or past a sequence's end, mean nothing, and
unwritten parts of a page hold any finite values.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.dispatch import kernel


class Extent(NamedTuple):
    """What the host knows of a long sequence."""

    first_token: int
    num_new: int
    length: int


@dataclass(frozen=True)
class Sequences:
    """The sequences of one step, their new tokens packed end to end.

    The first `num_single` are short: one new token, and any draft tokens after it. The others are long.
    A step of short sequences may be replayed as a CUDA graph, so its kernels size their grids by `num_single` and
    `max_short` alone. Its padding sequences have length 0, and its last tokens may belong to no sequence.
    """

    starts: Tensor  # int32 [sequences + 1]: where each one's new tokens begin
    lengths: Tensor  # int32 [sequences]: cached positions, the new ones included
    num_single: int
    max_new: int  # the most new tokens of any one
    max_short: int = 1  # and of any short one
    extents: tuple[Extent, ...] = ()  # of the long ones; if not given, only the device knows them
    is_causal: bool = True  # else each new token sees the later ones too, as in a block of DFlash

    @property
    def has_spare_rows(self) -> bool:
        """Whether some of the step's rows may belong to no sequence."""
        return self.max_short > 1 and not self.extents

    def split(self) -> tuple["Sequences", "Sequences"]:
        """The short ones, and the long ones. Both still count their tokens from the step's first."""
        count = self.num_single
        short = Sequences(self.starts[: count + 1], self.lengths[:count], count, self.max_short, self.max_short)
        long = Sequences(self.starts[count:], self.lengths[count:], 0, self.max_new, extents=self.extents)
        return short, long

    def take(self, first: int, stop: int) -> tuple[slice, "Sequences"]:
        """All the short ones, or a range of long ones, of a step with `extents`: their tokens, and them alone."""
        if first < self.num_single:
            return slice(0, self.extents[0].first_token), self.split()[0]
        own = self.extents[first - self.num_single : stop - self.num_single]
        offset = own[0].first_token
        starts = self.starts[first : stop + 1]
        part = Sequences(
            starts - offset if offset else starts,
            self.lengths[first:stop],
            num_single=0,
            max_new=max(extent.num_new for extent in own),
            extents=tuple(extent._replace(first_token=extent.first_token - offset) for extent in own),
        )
        return slice(offset, own[-1].first_token + own[-1].num_new), part


class PaddedSequences(NamedTuple):
    """The sequences of a replayed step, long or short, of which the host knows nothing. All are int32.

    Every row belongs to one. Those of padding have length 0.
    """

    starts: Tensor
    lengths: Tensor
    table_rows: Tensor  # each one's row of the page table


@kernel
def find_slots(tables: Tensor, table_rows: Tensor, positions: Tensor, page_size: int) -> Tensor:
    """int32 [pools, tokens]: where each token is cached, by its row of `tables` [pools, rows, pages]."""
    pages = tables[:, table_rows, positions // page_size]
    return torch.add(positions % page_size, pages, alpha=page_size).contiguous()


@kernel
def rotate_and_store(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    turns: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_factor: float = 1.0,
    v_factor: float = 1.0,
) -> None:
    """Rotates `q` in place, and caches the rotated `k` and `v`, each times its factor. `k` may be overwritten.

    q, k and v are [tokens, heads, width] views of one projection. `turns` is float32 [tokens, cos | sin]; with R its
    width, channel j < R / 2 turns with channel j + R / 2. `slots` (int32) is page * page size + offset.
    """
    cos, sin = turns[:, None].chunk(2, -1)
    for x in (q, k):
        a, b = x[..., : turns.shape[1]].chunk(2, -1)
        x[..., : turns.shape[1]] = torch.cat((a * cos - b * sin, b * cos + a * sin), -1)
    _store(k_cache, slots, k, k_factor)
    _store(v_cache, slots, v, v_factor)


@kernel
def rotate_and_store_latent(
    q_rotary: Tensor,
    latent: Tensor,
    norm_weight: Tensor,
    eps: float,
    turns: Tensor,
    cache: Tensor,
    slots: Tensor,
    factor: float = 1.0,
) -> None:
    """Rotates `q_rotary` [tokens, heads, R] in place, and caches [RMSNorm(c) | rotated k] of `latent` [tokens, c | k].

    Here channel 2j turns with channel 2j + 1. The cache has one KV head.
    """
    cos, sin = turns[:, None].chunk(2, -1)

    def rotate(x: Tensor) -> Tensor:
        a, b = x[..., 0::2], x[..., 1::2]
        return torch.stack((a * cos - b * sin, b * cos + a * sin), -1).flatten(-2).to(x.dtype)

    c, k = latent[:, None].split([len(norm_weight), turns.shape[1]], -1)
    q_rotary.copy_(rotate(q_rotary))
    _store(cache, slots, torch.cat((F.rms_norm(c, norm_weight.shape, norm_weight, eps), rotate(k)), -1), factor)


@kernel
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    sequences: Sequences,
    scale: float,
    window: int | None = None,
    sinks: Tensor | None = None,
    out_factor: float = 1.0,
    room: Tensor | None = None,
) -> Tensor:
    """[tokens, heads, K width] to [tokens, heads, V width], times `out_factor`. The result may be written to `room`.

    A query sees the last `window` keys, its own included. `sinks` (float32 [heads]) join each softmax's denominator.
    Rows of no sequence are zeros, or stay as they are in `room`.
    """
    page_size, num_kv_heads = k_cache.shape[1:3]
    out = q.new_zeros(*q.shape[:2], v_cache.shape[3])
    starts = sequences.starts.tolist()
    for index, length in enumerate(sequences.lengths.tolist()):
        if length == 0:
            continue
        new = slice(starts[index], starts[index + 1])
        num_new = new.stop - new.start
        first = max(0, length - num_new - window + 1) if window else 0
        pages = table[index, first // page_size : (length - 1) // page_size + 1]
        seen = slice(first % page_size, first % page_size + length - first)
        k, v = (c.index_select(0, pages).flatten(0, 1)[seen].to(q.dtype).transpose(0, 1) for c in (k_cache, v_cache))
        queries = q[new].transpose(0, 1).unflatten(0, (num_kv_heads, -1))  # [KV heads, group, new, width]
        visible = None
        if num_new > 1:
            keys = torch.arange(first, length, device=q.device)
            age = keys[-num_new:, None] - keys
            visible = age < (window or length)
            if sequences.is_causal:
                visible &= age >= 0
        out[new] = _attend(queries, k, v, visible, scale, sinks).flatten(0, 1).transpose(0, 1)
    return out if out_factor == 1 else out * out_factor


@kernel
def padded_window_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    padded: PaddedSequences,
    scale: float,
    window: int,
    sinks: Tensor | None = None,
    out_factor: float = 1.0,
) -> Tensor:
    """`paged_attention` in one launch that fits any step of this many rows. It shares out no keys, so suits few."""
    sequences = Sequences(padded.starts, padded.lengths, num_single=0, max_new=len(q))
    own_table = table.index_select(0, padded.table_rows)
    return paged_attention.twin(q, k_cache, v_cache, own_table, sequences, scale, window, sinks, out_factor)


@kernel
def latent_attention(
    q_latent: Tensor,
    q_rotary: Tensor,
    cache: Tensor,
    table: Tensor,
    sequences: Sequences,
    scale: float,
    out_factor: float = 1.0,
) -> Tensor:
    """Absorbed MLA: the keys are the cached rows, and the values their first `q_latent.shape[2]` channels."""
    q = torch.cat((q_latent, q_rotary), -1)
    values = cache[..., : q_latent.shape[2]]
    return paged_attention.twin(q, cache, values, table, sequences, scale, out_factor=out_factor)


@kernel
def expanded_attention(
    q: Tensor,
    keys: Tensor,
    shared_keys: Tensor,
    values: Tensor,
    sequences: Sequences,
    scale: float,
    out_factor: float,
    room: Tensor | None = None,
) -> Tensor:
    """MLA with each head's own keys and values, [sequences, positions, heads, width]. Their rows may be strided.

    `shared_keys` has one head, and ends every head's key. The result may be written to `room`.
    """
    whole_keys = torch.cat((keys, shared_keys.expand(-1, -1, keys.shape[2], -1)), -1)
    table = torch.arange(len(keys), device=q.device)[:, None]
    return paged_attention.twin(q, whole_keys, values, table, sequences, scale, out_factor=out_factor)


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None, scale: float, sinks: Tensor | None) -> Tensor:
    if sinks is None and visible is None:
        return F.scaled_dot_product_attention(q.transpose(1, 2), k[:, None], v[:, None], scale=scale).transpose(1, 2)
    if sinks is None:
        return F.scaled_dot_product_attention(q, k[:, None], v[:, None], visible, scale=scale, enable_gqa=True)
    scores = q.float() @ k.float()[:, None].mT * scale
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    total = torch.logaddexp(scores.logsumexp(-1, keepdim=True), sinks.view(*q.shape[:2], 1, 1))
    return (scores - total).exp() @ v.float()[:, None]


def _store(cache: Tensor, slots: Tensor, values: Tensor, factor: float) -> None:
    if cache.dtype == torch.float8_e4m3fn:
        packed = (values.float() * factor).clamp(-448, 448).to(cache.dtype)
        cache.view(torch.uint8).flatten(0, 1)[slots] = packed.view(torch.uint8)
    else:
        cache.flatten(0, 1)[slots] = values if factor == 1 else values * factor
