"""Resizes, normalises and cuts in one pass over the bytes. A program writes one patch of one frame."""

import triton
import triton.language as tl
from torch import Tensor

_SIZES = ["frame_stride", "row_stride", "column_stride", "channel_stride", "out_stride", "rows", "columns", "across"]


@triton.jit
def _neighbours(index: tl.tensor, scale: tl.tensor, count: tl.tensor) -> tuple:
    """The two source indices that an output index lies between, and the second one's share."""
    place = tl.maximum((index + 0.5) * scale - 0.5, 0.0)
    low = tl.minimum(place.to(tl.int32), count - 1)
    return low, tl.minimum(low + 1, count - 1), place - low


@triton.jit
def _read(frames: tl.tensor, offsets: tl.tensor, valid: tl.tensor) -> tl.tensor:
    return tl.load(frames + offsets, valid, other=0).to(tl.float32)


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["frames", "out"])
def _patchify(
    frames: tl.tensor, out: tl.tensor, mean_std: tl.tensor, frame_stride: tl.tensor, row_stride: tl.tensor,
    column_stride: tl.tensor, channel_stride: tl.tensor, out_stride: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    across: tl.tensor, scale_y: tl.tensor, scale_x: tl.tensor, PATCH: tl.constexpr, SIZE: tl.constexpr,
    CELL: tl.constexpr, RESIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    patch = tl.program_id(0)
    frame = tl.program_id(1).to(tl.int64)
    cell = patch // (CELL * CELL)
    inside = patch % (CELL * CELL)
    index = tl.arange(0, BLOCK)
    valid = index < 3 * SIZE * SIZE
    channel = index // (SIZE * SIZE)
    y = (cell // across * CELL + inside // CELL) * SIZE + index // SIZE % SIZE
    x = (cell % across * CELL + inside % CELL) * SIZE + index % SIZE
    frames += frame * frame_stride
    if RESIZE:
        top, bottom, down = _neighbours(y, scale_y, rows)
        left, right, along = _neighbours(x, scale_x, columns)
        top = top * row_stride + channel * channel_stride
        bottom = bottom * row_stride + channel * channel_stride
        left = left * column_stride
        right = right * column_stride
        upper = _read(frames, top + left, valid) * (1 - along) + _read(frames, top + right, valid) * along
        lower = _read(frames, bottom + left, valid) * (1 - along) + _read(frames, bottom + right, valid) * along
        value = upper * (1 - down) + lower * down
    else:
        offsets = y * row_stride + x * column_stride + channel * channel_stride
        value = _read(frames, offsets, valid & (y < rows) & (x < columns))
    mean = tl.load(mean_std + channel, valid, other=0.0)
    std = tl.load(mean_std + 3 + channel, valid, other=1.0)
    tl.store(out + frame * out_stride + patch.to(tl.int64) * PATCH + index, (value / 255 - mean) / std, valid)


def patchify(
    frames: Tensor, out: Tensor, mean_std: Tensor, height: int, width: int, size: int, cell: int, resize: bool
) -> None:
    num_frames, rows, columns, _ = frames.shape
    _patchify[out.shape[1], num_frames](
        frames, out, mean_std, *frames.stride(), out.stride(0), rows, columns, width // (size * cell),
        rows / height, columns / width, out.stride(1), size, cell, resize, triton.next_power_of_2(3 * size * size),
    )  # fmt: skip
