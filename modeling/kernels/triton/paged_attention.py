"""Attention over a paged cache: which sequences share a launch of the kernel, and with what tiles.

When their rows are too few to fill the GPU, keys are split among programs too.
"""

from itertools import groupby
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from modeling.kernels.paged import PaddedSequences, Sequences
from modeling.kernels.triton.attention_kernel import LOG2_E, attend
from modeling.kernels.triton.card import this_card
from modeling.kernels.triton.key_splits import MAX_SPLITS, Parts, merge, new_parts
from modeling.kernels.triton.overlap import can_overlap

# A prefill with this many new tokens first copies its keys and values out of their pages, which it reads faster.
LEAST_GATHERED = 2048
_MOST_GATHERED_BYTES = 512 << 20
_LONGEST_TRIANGLE = 4096  # keys
_FETCHED_KEYS = 128  # of a decode's program, brought into the L2 cache while the kernels before it still run


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    depth: int  # tiles of keys in flight
    occupancy: int = 1  # programs that a multiprocessor runs at once
    min_keys: int = 128  # of a split


class Cache(NamedTuple):
    """Each is [pages, page size, KV heads, width]. Without a table, a page holds the whole of one sequence."""

    k_front: Tensor
    k_back: Tensor
    values: Tensor | None  # None if the keys' front is the value
    table: Tensor | None

    @classmethod
    def of(cls, keys: Tensor, values: Tensor, table: Tensor | None) -> "Cache":
        return cls(*_front_and_back(keys), values, table)

    @property
    def max_keys(self) -> int:
        """Of one sequence."""
        page_size = self.k_front.shape[1]
        return page_size if self.table is None else self.table.shape[1] * page_size

    @property
    def key_width(self) -> int:
        return self.k_front.shape[3] + self.k_back.shape[3]

    @property
    def value_width(self) -> int:
        return (self.k_front if self.values is None else self.values).shape[3]


class Queries(NamedTuple):
    """All that a call's launches share."""

    front: Tensor
    back: Tensor
    out: Tensor
    sequences: Sequences
    scale: float
    out_factor: float
    window: int | None = None
    sinks: Tensor | None = None


class Work(NamedTuple):
    """What one launch does: sequences from the `first` on, with up to `max_new` new tokens each."""

    first: int
    num_sequences: int
    max_new: int
    short: bool = False
    table_rows: Tensor | None = None  # of padded sequences, whose items are blocks of rows
    parts: Parts | None = None  # if keys are split, among about `num_wanted` items
    num_wanted: int = 0


def choose_tile(num_rows: int, queries: Queries, cache: Cache, *, short: bool) -> Tile:
    """For sequences with up to `num_rows` pairs of a new token and a query head, for each KV head."""
    wide = cache.key_width > 256
    if queries.out.dtype == torch.float32:
        return Tile(16, 16, 8 if wide else 4, 1, min_keys=32)
    if short:
        tile = _decode_tile(num_rows, queries.window, cache)
    elif wide:
        tile = Tile(64 if this_card().is_hopper else 32, 32, 8, 3, min_keys=1024)
    elif queries.window:
        tile = Tile(64, 32, 4, 2, min_keys=1024)
    elif _is_short_triangle(queries, cache):
        tile = Tile(64, 64, 4, 3, min_keys=_LONGEST_TRIANGLE)
    else:
        fills_twice = num_rows * cache.k_front.shape[2] >= 2 * 256 * (this_card().num_processors - 4)
        is_large = fills_twice and cache.table is None and cache.value_width <= 128 and this_card().is_hopper
        tile = Tile(256 if is_large else 128, 64, 8, 3, min_keys=1024)
    return _fitted(tile, cache)


def _is_short_triangle(queries: Queries, cache: Cache) -> bool:
    """A new prompt whose large tiles would all run at once, so that the step would wait for the last rows alone."""
    num_tokens, num_heads, width = queries.out.shape
    is_one_wave = num_tokens * num_heads <= 128 * this_card().num_processors
    is_new = cache.max_keys <= min(2 * num_tokens, _LONGEST_TRIANGLE)
    return this_card().is_hopper and width <= 128 and is_one_wave and is_new


def _decode_tile(num_rows: int, window: int | None, cache: Cache) -> Tile:
    rows = min(max(triton.next_power_of_2(num_rows), 16), 64 if this_card().is_hopper else 32)
    is_fp8 = cache.k_front.element_size() == 1
    # With one KV head, as a rank of many has, a single program with more keys in flight uses a processor best.
    is_alone = this_card().is_hopper and cache.k_front.shape[2] == 1 and not is_fp8
    if cache.key_width > 256:
        if rows > 16:
            return Tile(rows, keys=32, warps=8, depth=3, min_keys=64)
        keys = 64 if is_fp8 or is_alone else 32
        return Tile(rows, keys, warps=4, depth=3, occupancy=1 if is_alone else 2, min_keys=keys)
    if is_alone and rows == 16:
        return Tile(rows, 128, warps=4, depth=2, occupancy=2) if window else Tile(rows, 64, 4, depth=4, min_keys=64)
    keys = 128 if is_fp8 else 64
    return Tile(rows, keys, warps=4, depth=3, occupancy=2, min_keys=128 if window else keys)


def _fitted(tile: Tile, cache: Cache) -> Tile:
    """Made smaller until its queries and its keys in flight fit in shared memory."""
    key_bytes = cache.key_width + (0 if cache.values is None else cache.value_width)
    key_bytes *= cache.k_front.element_size()
    while 2 * tile.rows * cache.key_width + tile.depth * tile.keys * key_bytes > this_card().shared_bytes - 4096:
        if tile.keys > 32:
            tile = tile._replace(keys=tile.keys // 2)
        elif tile.depth > 2:
            tile = tile._replace(depth=2)
        elif tile.rows > 32:
            tile = tile._replace(rows=tile.rows // 2, warps=4)
        else:
            return tile._replace(rows=16, keys=16)
    return tile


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
    out = _new_output(q, v_cache.shape[3], sequences, room)
    queries = Queries(*_front_and_back(q), out, sequences, scale, out_factor, window, sinks)
    paged = Cache.of(k_cache, v_cache, table)
    if window or sequences.max_new < LEAST_GATHERED or not sequences.extents:
        return _launch_all(queries, paged)

    page_size, num_kv_heads = k_cache.shape[1:3]
    most_gathered = _MOST_GATHERED_BYTES // (num_kv_heads * (paged.key_width + paged.value_width) * q.element_size())
    _launch_short(queries, paged)
    long = enumerate(sequences.extents, sequences.num_single)
    for gathers, run in groupby(long, lambda one: one[1].num_new >= LEAST_GATHERED and one[1].length <= most_gathered):
        extents = dict(run)
        if not gathers:
            max_new = max(extent.num_new for extent in extents.values())
            _launch(queries, paged, Work(min(extents), len(extents), max_new))
            continue
        for index, extent in extents.items():
            pages = table[index, : triton.cdiv(extent.length, page_size)]
            keys, values = (part.index_select(0, pages).to(q.dtype).flatten(0, 1)[None] for part in (k_cache, v_cache))
            _launch(queries, Cache.of(keys, values, None), Work(index, 1, extent.num_new))
    return out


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
    sequences = Sequences(padded.starts, padded.lengths, num_single=0, max_new=len(q))
    out = _new_output(q, v_cache.shape[3], sequences)
    queries = Queries(*_front_and_back(q), out, sequences, scale, out_factor, window, sinks)
    cache = Cache.of(k_cache, v_cache, table)
    num_kv_heads = k_cache.shape[2]
    num_rows = len(q) * q.shape[1] // num_kv_heads
    tile = choose_tile(num_rows, queries, cache, short=False)
    work = Work(0, len(padded.lengths), len(q), table_rows=padded.table_rows)
    _run(queries, cache, work, tile, grid=(num_kv_heads, num_rows // tile.rows + work.num_sequences))
    return out


def latent_attention(
    q_latent: Tensor,
    q_rotary: Tensor,
    cache: Tensor,
    table: Tensor,
    sequences: Sequences,
    scale: float,
    out_factor: float = 1.0,
) -> Tensor:
    front = q_latent.shape[2]
    queries = Queries(q_latent, q_rotary, _new_output(q_latent, front, sequences), sequences, scale, out_factor)
    return _launch_all(queries, Cache(cache[..., :front], cache[..., front:], None, table))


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
    front = keys.shape[3]
    out = _new_output(q, values.shape[3], sequences, room)
    queries = Queries(q[..., :front], q[..., front:], out, sequences, scale, out_factor)
    cache = Cache(keys, shared_keys.expand(-1, -1, q.shape[1], -1), values, table=None)
    _launch(queries, cache, Work(0, len(sequences.lengths), sequences.max_new))
    return out


def _front_and_back(x: Tensor) -> tuple[Tensor, Tensor]:
    """The front is as many channels as a power of two can be."""
    front = 1 << (x.shape[-1].bit_length() - 1)
    return x[..., :front], x[..., front:]


def _new_output(q: Tensor, width: int, sequences: Sequences, room: Tensor | None = None) -> Tensor:
    shape = *q.shape[:2], width
    if room is not None and room.shape == shape:
        return room
    return q.new_zeros(shape) if sequences.has_spare_rows else q.new_empty(shape)


def _launch_all(queries: Queries, cache: Cache) -> Tensor:
    sequences = queries.sequences
    _launch_short(queries, cache)
    if num_long := len(sequences.lengths) - sequences.num_single:
        _launch(queries, cache, Work(sequences.num_single, num_long, sequences.max_new))
    return queries.out


def _launch_short(queries: Queries, cache: Cache) -> None:
    if count := min(queries.sequences.num_single, len(queries.out)):
        _launch(queries, cache, Work(0, count, queries.sequences.max_short, short=True))


def _launch(queries: Queries, cache: Cache, work: Work) -> None:
    out = queries.out
    count = work.num_sequences
    num_kv_heads = cache.k_front.shape[2]
    num_rows = out.shape[1] // num_kv_heads * work.max_new
    tile = choose_tile(num_rows, queries, cache, short=work.short)
    row_programs = triton.cdiv(num_rows, tile.rows) * num_kv_heads

    num_wanted = min(tile.occupancy * this_card().num_processors // row_programs, MAX_SPLITS)
    most_keys = queries.window or cache.max_keys
    if most_keys <= tile.min_keys or num_wanted <= (1 if work.short else 2 * count):
        return _run(queries, cache, work, tile, grid=(row_programs, count))
    num_items = min(num_wanted + count, count * triton.cdiv(most_keys, tile.min_keys))
    parts = new_parts(out, num_items, count, work.max_new)
    _run(queries, cache, work._replace(parts=parts, num_wanted=num_wanted), tile, grid=(row_programs, num_items))
    merge(parts, out, _starts(queries, work), work.first)


def _run(queries: Queries, cache: Cache, work: Work, tile: Tile, grid: tuple[int, int]) -> None:
    front, back, out, sequences = queries[:4]
    table = cache.table
    page_size, num_kv_heads = cache.k_front.shape[1:3]
    has_back = back.shape[2] > 0
    cached = [_as_read(part) for part in (cache.k_front, cache.k_back if has_back else None, cache.values)]
    strides = [stride for part in cached for stride in ((0, 0) if part is None else part.stride()[1:3])]
    is_searched = work.parts is not None or work.table_rows is not None  # each program looks for its sequence
    attend[grid](
        front, *front.stride()[:2], back if has_back else None, *back.stride()[:2], *cached, *strides,
        table, page_size if table is None else table.stride(0), work.table_rows, _starts(queries, work),
        sequences.lengths, work.first, work.num_sequences, work.num_wanted, queries.sinks, out,
        *(work.parts or (None, None, None)), work.max_new, queries.scale * LOG2_E.value, float(queries.out_factor),
        KV_HEADS=num_kv_heads, GROUP=out.shape[1] // num_kv_heads, PAGE=0 if table is None else page_size,
        WINDOW=queries.window or 0, FRONT=front.shape[2], BACK=back.shape[2], VALUE=out.shape[2], ROWS=tile.rows,
        KEYS=tile.keys, MIN_KEYS=tile.min_keys,
        SEQUENCES=max(triton.next_power_of_2(work.num_sequences), 256) if is_searched else 0,
        MASK_ALL=work.short or bool(queries.window), CAUSAL=sequences.is_causal, num_warps=tile.warps,
        FETCHED=_FETCHED_KEYS if work.short and can_overlap() else 0,
        num_stages=tile.depth if table is None else 2 * tile.depth - 1,  # the page table takes half of the stages
        launch_pdl=can_overlap(),
    )  # fmt: skip


def _starts(queries: Queries, work: Work) -> Tensor | None:
    return None if work.short and work.max_new == 1 else queries.sequences.starts


def _as_read(part: Tensor | None) -> Tensor | None:
    return part.view(torch.int16) if part is not None and part.dtype == torch.float8_e4m3fn else part
