"""Turns a step's integers into the tensors that layers take."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llm_service.engine.running.memory import zeros
from llm_service.engine.running.transfer import upload
from llm_service.engine.scheduling.cache import CacheShape
from llm_service.engine.scheduling.step import Chunk, PageWrite
from llm_service.models.layers.batch import Batch
from modeling.kernels.paged import Sequences


class Run(NamedTuple):
    """Consecutive rows of one request, which attention treats as one sequence."""

    seat: int
    start: int
    values: list[int]  # one for each row: for the main model, its token


@dataclass(frozen=True)
class Rows:
    """A forward pass's rows, packed into one upload. The other fields are all that the host knows of them."""

    packed: Tensor
    num_runs: int
    num_single: int
    max_new: int = 1
    longest: int | None = None

    def split(self) -> tuple[Tensor, ...]:
        """Each row's value, position and seat; then each run's seat and length, and where each begins."""
        num_rows = (len(self.packed) - 1) // 3 - self.num_runs
        return self.packed.split([num_rows] * 3 + [self.num_runs] * 2 + [self.num_runs + 1])


def runs_of(chunk: Chunk, start: int, values: list[int]) -> list[Run]:
    """Guesses become single rows: each attends to those before it all the same, and decode kernels serve them."""
    if chunk.is_long or len(values) == 1:
        return [Run(chunk.seat, start, values)]
    return [Run(chunk.seat, position, [value]) for position, value in enumerate(values, start)]


class PageTables:
    def __init__(self, shape: CacheShape, num_seats: int, max_len: int, device: torch.device) -> None:
        self._shape, self._device = shape, device
        self.padding_seat = num_seats  # its table stays 0, the page that padding writes to
        width = -(-(max_len + 2 * shape.margin) // shape.page_size)
        self._tables = zeros((len(shape.num_pages) + 1, num_seats + 1, width), torch.int32, device)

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

    def pack(self, runs: list[Run], num_padding: int = 0) -> list[int]:
        values: list[int] = []
        positions: list[int] = []
        row_seats: list[int] = []
        seats, lengths, starts = [], [], [0]
        for seat, start, own in runs:
            values += own
            positions += range(start, start + len(own))
            row_seats += [seat] * len(own)
            seats.append(seat)
            lengths.append(start + len(own))
            starts.append(len(values))
        nothing, nowhere = [0] * num_padding, [self.padding_seat] * num_padding
        starts += range(len(values) + 1, len(values) + 1 + num_padding)
        parts = values, nothing, positions, nothing, row_seats, nowhere, seats, nowhere, lengths, nothing, starts
        return [number for part in parts for number in part]

    def rows(self, runs: list[Run]) -> Rows:
        """With no runs, one row of padding."""
        counts = [len(run.values) for run in runs] or [1]
        packed = upload(self.pack(runs, num_padding=not runs), np.int32, self._device)
        longest = max((run.start + len(run.values) for run in runs), default=1)
        return Rows(packed, len(counts), counts.count(1), max(counts), longest)

    def batch(self, rows: Rows) -> Batch:
        _, positions, row_seats, seats, lengths, starts = rows.split()
        sequences = Sequences(starts, lengths, rows.num_single, rows.max_new)
        return self.batch_at(positions, row_seats, seats, sequences, rows.longest)

    def batch_at(
        self, positions: Tensor, row_seats: Tensor, seats: Tensor, sequences: Sequences, longest: int | None = None
    ) -> Batch:
        size, windows = self._shape.page_size, self._shape.num_pages
        slots = self._tables[:-1, row_seats, positions // size] * size + positions % size
        tables = self._tables[:-1, :, : longest and -(-longest // size)].index_select(1, seats)
        return Batch(
            positions,
            sequences,
            dict(zip(windows, tables, strict=True)),
            dict(zip(windows, slots.contiguous(), strict=True)),
            self._tables[-1, :, 0].index_select(0, seats),
        )
