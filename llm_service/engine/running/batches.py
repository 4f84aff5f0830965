"""The page tables on the device, and the batches that are made from them and a step's integers."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llm_service.engine.running.memory import zeros
from llm_service.engine.running.transfer import upload
from llm_service.engine.scheduling.cache import CacheShape
from llm_service.engine.scheduling.step import Chunk, PageWrite
from llm_service.models.layers.batch import Batch, PaddedStep
from llm_service.models.layers.state import Window
from llm_service.parallel.group import Group, Meanwhile
from llm_service.parallel.lanes import Lanes
from modeling.kernels.paged import Extent, PaddedSequences, Sequences, find_slots


class Run(NamedTuple):
    """Consecutive rows of one request, which attention treats as one sequence."""

    seat: int
    start: int
    values: list[int]  # one for each row: for the main model, its token
    is_decode: bool = False
    max_shift: int = 0  # how much later than `start` it may really begin
    rotary_offsets: bytes = b""
    lane: int = 0

    @property
    def is_short(self) -> bool:
        return self.is_decode or len(self.values) == 1

    def cut(self, count: int) -> tuple["Run", "Run"]:
        """Its first `count` rows, and the others."""
        num_bytes = len(self.rotary_offsets) // len(self.values) * count
        front = self._replace(values=self.values[:count], rotary_offsets=self.rotary_offsets[:num_bytes])
        back = self._replace(values=self.values[count:], rotary_offsets=self.rotary_offsets[num_bytes:])
        return front, back._replace(start=self.start + count)


class RowTensors(NamedTuple):
    """int32. The first three have an entry for each row, and the others for each run."""

    values: Tensor
    positions: Tensor  # before any shift
    row_seats: Tensor
    seats: Tensor
    lengths: Tensor
    starts: Tensor  # and one more, where the last run ends


@dataclass(frozen=True)
class Rows:
    """A forward pass's rows, packed into one upload. The other fields are all that the host knows of them."""

    packed: Tensor
    num_runs: int
    num_single: int  # short runs, which come first
    max_new: int = 1
    longest: int | None = None
    max_short: int = 1
    extents: tuple[Extent, ...] = ()
    num_axes: int = 0  # under M-RoPE, each row's rotary offsets end the upload

    @property
    def num_rows(self) -> int:
        return (len(self.packed) - 1 - 3 * self.num_runs) // (3 + self.num_axes)

    @property
    def rotary_offsets(self) -> Tensor | None:
        if not self.num_axes:
            return None
        return self.packed[-self.num_rows * self.num_axes :].view(-1, self.num_axes)

    def sequences(self, starts: Tensor, lengths: Tensor) -> Sequences:
        return Sequences(starts, lengths, self.num_single, self.max_new, self.max_short, self.extents)

    def split(self) -> RowTensors:
        sizes = [self.num_rows] * 3 + [self.num_runs] * 2 + [self.num_runs + 1]
        return RowTensors(*self.packed[: sum(sizes)].split(sizes))


def runs_of(chunk: Chunk, start: int, values: list[int]) -> list[Run]:
    """The chunk's rows from position `start`, which is before its own for a draft model that redoes some."""
    rotary_offsets = chunk.rotary_offsets
    if rotary_offsets:
        row_bytes = len(rotary_offsets) // (chunk.num_redone + len(chunk.token_ids))
        rotary_offsets = rotary_offsets[-len(values) * row_bytes :]
    return [Run(chunk.seat, start, values, not chunk.is_long, chunk.max_shift, rotary_offsets, chunk.lane)]


def count_rows(runs: list[Run]) -> int:
    return sum(len(run.values) for run in runs)


class PageTables:
    def __init__(
        self, shape: CacheShape, num_seats: int, max_len: int, device: torch.device, num_rotary_axes: int = 1
    ) -> None:
        self._shape = shape
        self._device = device
        self._num_axes = num_rotary_axes if num_rotary_axes > 1 else 0
        self.padding_seat = num_seats  # its table stays 0, the page that padding writes to
        width = -(-(max_len + 2 * shape.margin) // shape.page_size)
        self._tables = zeros((len(shape.num_pages) + 1, num_seats + 1, width), torch.int32, device)
        # By slot, with a draft model: how much later than the host planned it this step's chunk begins.
        self.shifts: Tensor | None = None

    def write(self, writes: Iterable[PageWrite]) -> None:
        _, num_seats, width = self._tables.shape
        places: list[int] = []
        pages: list[int] = []
        for write in writes:
            first = (write.pool * num_seats + write.seat) * width + write.first
            places += range(first, first + len(write.pages))
            pages += write.pages
        if pages:
            both = upload([places, pages], np.int64, self._device)
            self._tables.view(-1)[both[0]] = both[1].int()

    def pack(self, runs: list[Run], num_padding: int = 0, num_rows: int | None = None) -> list[int]:
        """`pack_array`, for a caller that adds to it."""
        packed: list[int] = self.pack_array(runs, num_padding, num_rows).tolist()
        return packed

    def pack_array(self, runs: list[Run], num_padding: int = 0, num_rows: int | None = None) -> np.ndarray:
        """`Rows.packed`, with `num_padding` empty runs of one row each, and then rows of no run up to `num_rows`."""
        counts = [len(run.values) for run in runs]
        starts = list(accumulate(counts + [1] * num_padding, initial=0))
        num_live = starts[len(runs)]
        num_rows = starts[-1] if num_rows is None else num_rows
        seats = [run.seat for run in runs] + [self.padding_seat] * num_padding
        lengths = [run.start + len(run.values) for run in runs] + [0] * num_padding
        offsets = [run.start - start for run, start in zip(runs, starts, strict=False)]

        by_row = np.zeros((3, num_rows), np.int32)
        values, positions, row_seats = by_row
        values[:num_live] = np.fromiter(chain.from_iterable(run.values for run in runs), np.int32, num_live)
        positions[:num_live] = np.arange(num_live) + np.repeat(offsets, counts)
        row_seats[:num_live] = np.repeat(seats[: len(runs)], counts)
        row_seats[num_live:] = self.padding_seat
        rotary_offsets = np.zeros((num_rows, self._num_axes), np.int32)
        for run, start in zip(runs, starts, strict=False):
            if run.rotary_offsets and self._num_axes:
                own = np.frombuffer(run.rotary_offsets, np.int32).reshape(-1, self._num_axes)
                rotary_offsets[start : start + len(own)] = own
        return np.concatenate((by_row, seats + lengths + starts, rotary_offsets), axis=None, dtype=np.int32)

    def rows(self, runs: list[Run]) -> Rows:
        """With no runs, one row of padding."""
        if not runs:
            packed = upload(self.pack_array([], num_padding=1), np.int32, self._device)
            return Rows(packed, num_runs=1, num_single=1, longest=1, num_axes=self._num_axes)
        return self._describe(runs, upload(self.pack_array(runs), np.int32, self._device))

    def decode_rows(self, packed: Tensor, num_runs: int, width: int) -> Rows:
        """Of a step that is padded to `num_runs` short runs and `width` rows for each."""
        return Rows(packed, num_runs, num_runs, max_new=width, max_short=width, num_axes=self._num_axes)

    def pack_padded(self, runs: list[Run], num_rows: int) -> np.ndarray:
        """For `padded_rows`. The first run of padding has all the rows that are left, and the others have none."""
        num_runs = self.padding_seat + 1
        packed = self.pack_array(runs, num_runs - len(runs), num_rows)
        end = len(packed) - num_rows * self._num_axes  # of the starts, which only the rotary offsets follow
        packed[end - num_runs + len(runs) : end] = num_rows
        return packed

    def padded_rows(self, packed: Tensor) -> Rows:
        """Of any step that is padded to a piecewise graph. It has a run for every slot, and one more."""
        return Rows(packed, self.padding_seat + 1, num_single=0, longest=1, num_axes=self._num_axes)

    def padded_batch(self, rows: Rows) -> Batch:
        batch = self.batch(rows)
        sequences = PaddedSequences(batch.sequences.starts, batch.sequences.lengths, rows.split().seats)
        batch.padded = PaddedStep(sequences, dict(zip(self._shape.num_pages, self._tables[:-1], strict=True)))
        return batch

    def unpadded(self, padded: Batch, runs: list[Run]) -> Batch:
        """The batch of `runs`, mostly as views of their `padded_batch`."""
        assert padded.padded
        starts, lengths, seats = padded.padded.sequences
        count = len(runs)
        rows = self._describe(runs, packed=starts)  # only the host's fields are read
        batch = padded.first_rows(count_rows(runs))
        batch.sequences = rows.sequences(starts[: count + 1], lengths[:count])
        batch.tables = self._tables_of(seats[:count], rows.longest)
        batch.state_slots = padded.state_slots[:count]
        return batch

    def positions(self, rows: Rows) -> Tensor:
        parts = rows.split()
        return self._shifted(parts.positions, parts.row_seats)

    def batch(self, rows: Rows) -> Batch:
        parts = rows.split()
        lengths = self._shifted(parts.lengths, parts.seats)
        sequences = rows.sequences(parts.starts, lengths)
        positions = self.positions(rows)
        return self.batch_at(positions, parts.row_seats, parts.seats, sequences, rows.longest, rows.rotary_offsets)

    def lane_batch(self, runs: list[Run], group: Group, meanwhile: Meanwhile = None) -> Batch:
        """Under data-parallel attention: the batch of this rank's own runs, with the others' numbers of rows."""
        counts = [0] * group.size
        for run in runs:
            counts[run.lane] += len(run.values)
        batch = self.batch(self.rows([run for run in runs if run.lane == group.rank]))
        batch.lanes = Lanes(group, counts, meanwhile)
        return batch

    def batch_at(
        self,
        positions: Tensor,
        row_seats: Tensor,
        seats: Tensor,
        sequences: Sequences,
        longest: int | None = None,
        rotary_offsets: Tensor | None = None,
    ) -> Batch:
        slots = find_slots(self._tables[:-1], row_seats, positions, self._shape.page_size)
        return Batch(
            positions,
            sequences,
            tables=self._tables_of(seats, longest),
            slots=dict(zip(self._shape.num_pages, slots, strict=True)),
            state_slots=self._tables[-1, :, 0].index_select(0, seats),
            rotary_positions=None if rotary_offsets is None else positions[:, None] + rotary_offsets,
        )

    def _describe(self, runs: list[Run], packed: Tensor) -> Rows:
        counts = [len(run.values) for run in runs]
        num_short = sum(run.is_short for run in runs)
        firsts = accumulate(counts, initial=0)
        extents = [
            Extent(first, count, run.start + count) for run, count, first in zip(runs, counts, firsts, strict=False)
        ]
        return Rows(
            packed,
            num_runs=len(runs),
            num_single=num_short,
            max_new=max(counts),
            longest=max(run.start + run.max_shift + len(run.values) for run in runs),
            max_short=max(counts[:num_short], default=1),
            extents=tuple(extents[num_short:]),
            num_axes=self._num_axes,
        )

    def _tables_of(self, seats: Tensor, longest: int | None) -> dict[Window, Tensor]:
        num_pages = longest and -(-longest // self._shape.page_size)
        tables = self._tables[:-1, :, :num_pages].index_select(1, seats)
        return dict(zip(self._shape.num_pages, tables, strict=True))

    def _shifted(self, positions: Tensor, seats: Tensor) -> Tensor:
        return positions if self.shifts is None else positions + self.shifts.index_select(0, seats)
