"""Shares each sequence's keys among programs by its length, and merges what they find.

Only the device knows the lengths of a replayed step, so every program works the plan out for itself. A program's work
item is one split of one sequence. Softmax runs in base 2.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.overlap import await_inputs, can_overlap

MAX_SPLITS = 512  # of one sequence
NOTHING = tl.constexpr(-1e30)  # the peak score of no keys; finite, so that differences are never NaN


class Parts(NamedTuple):
    """What the work items leave for `merge`. A sequence with one split writes its output itself."""

    values: Tensor  # float32 [items, new tokens * heads, width]
    log_sums: Tensor  # float32 [items, new tokens * heads]
    spans: Tensor  # int32 [sequences, first item | splits]


def new_parts(out: Tensor, num_items: int, num_sequences: int, max_new: int) -> Parts:
    _, num_heads, width = out.shape
    return Parts(
        values=out.new_empty(num_items, max_new * num_heads, width, dtype=torch.float32),
        log_sums=out.new_empty(num_items, max_new * num_heads, dtype=torch.float32),
        spans=out.new_empty(num_sequences, 2, dtype=torch.int32),
    )


def merge(parts: Parts, out: Tensor, starts: Tensor | None, first_sequence: int) -> None:
    _, num_rows, width = parts.values.shape
    block = min(triton.next_power_of_2(width), 128)
    _merge[num_rows, triton.cdiv(width, block), len(parts.spans)](
        *parts, out, starts, first_sequence, HEADS=out.shape[1], WIDTH=width, SPLITS=16, BLOCK=block,
        MAX_SPLITS=MAX_SPLITS, num_warps=2, launch_pdl=can_overlap(),
    )  # fmt: skip


@triton.jit
def find_split(
    item: tl.tensor, lengths: tl.tensor, num_sequences: tl.tensor, num_wanted: tl.tensor,
    WINDOW: tl.constexpr, MIN_KEYS: tl.constexpr, SEQUENCES: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The item's sequence, that sequence's first item, and its number of splits: 0 for an item that is left over.

    There are at most `num_wanted` items, and one more for each sequence that is too short to earn one.
    """
    every = tl.arange(0, SEQUENCES)
    sizes = tl.load(lengths + every, every < num_sequences, 0)
    if WINDOW:
        sizes = tl.minimum(sizes, WINDOW)
    share = tl.maximum(tl.sum(sizes).to(tl.float32) / num_wanted, MIN_KEYS)
    counts = tl.where(every < num_sequences, tl.maximum((sizes / share + 1e-3).to(tl.int32), 1), 0)
    ends = tl.cumsum(counts, 0)
    # One reduction finds all three, as fields of one number.
    fields = every.to(tl.int64) << 40 | (ends - counts).to(tl.int64) << 20 | counts
    found = tl.sum(tl.where((ends - counts <= item) & (item < ends), fields, 0))
    return (found >> 40).to(tl.int32), (found >> 20 & 0xFFFFF).to(tl.int32), (found & 0xFFFFF).to(tl.int32)


@triton.jit(do_not_specialize=["starts", "first_sequence"])
def _merge(
    values: tl.tensor, log_sums: tl.tensor, spans: tl.tensor, out: tl.tensor, starts: tl.tensor,
    first_sequence: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """Averages one head's splits by their softmax mass."""
    await_inputs()
    row = tl.program_id(0)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    first_item = tl.load(spans + 2 * tl.program_id(2))
    splits = tl.load(spans + 2 * tl.program_id(2) + 1)
    first_token, num_new = new_tokens(starts, first_sequence + tl.program_id(2))
    if (splits == 1) | (row >= num_new * HEADS):
        return
    first_place = first_item.to(tl.int64) * tl.num_programs(0) + row
    every = tl.arange(0, MAX_SPLITS)
    logs = tl.load(log_sums + first_place + every * tl.num_programs(0), every < splits, -float("inf"))
    peak = tl.max(logs)
    total = tl.zeros((SPLITS, BLOCK), tl.float32)
    for start in tl.range(0, splits, SPLITS, num_stages=4):
        some = start + tl.arange(0, SPLITS)[:, None]
        places = first_place + some * tl.num_programs(0)
        found = tl.load(values + places * WIDTH + channels[None, :], (some < splits) & (channels < WIDTH)[None, :], 0.0)
        total += tl.exp2(tl.load(log_sums + places, some < splits, -float("inf")) - peak) * found
    target = out + (first_token.to(tl.int64) * HEADS + row) * WIDTH
    tl.store(target + channels, tl.sum(total, 0) / tl.sum(tl.exp2(logs - peak)), channels < WIDTH)


@triton.jit
def new_tokens(starts: tl.tensor, sequence: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first, and how many. Without `starts`, sequence s has the single token s."""
    if starts is None:
        return sequence, 1
    else:
        first = tl.load(starts + sequence)
        return first, tl.load(starts + sequence + 1) - first
