"""A step under data-parallel attention: this rank's batches, eager or padded for a graph, whole or in two halves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llm_service.engine.running.batches import PageTables, Rows, Run, count_rows
from llm_service.engine.running.transfer import upload
from llm_service.models.layers.batch import Batch
from llm_service.parallel.group import Group
from llm_service.parallel.lanes import PaddedLanes
from llm_service.parallel.layout import ParallelLayout
from llm_service.parallel.overlap import give_way, take_turns

# Takes a batch and tensors with a row for each of its tokens on all ranks, and returns more of those.
Forward = Callable[..., list[Tensor]]

_LEAST_ROOM = 256  # runs that a lane's largest graph holds, if a step may have that many


class _Placed(NamedTuple):
    run: Run
    first_row: int  # in the step

    @property
    def rows(self) -> range:
        return range(self.first_row, self.first_row + len(self.run.values))


@dataclass(frozen=True)
class LaneStep:
    batches: list[Batch]  # one, or one for each half
    half_rows: Sequence[Tensor] = ()  # the step's rows in each half
    order: Tensor | None = None  # where each of the step's rows is, when the halves stand end to end

    def run(self, forward: Forward, *inputs: Tensor) -> list[Tensor]:
        if self.order is None:
            return forward(self.batches[0], *inputs)
        halves = [
            partial(forward, batch, *(x.index_select(0, rows) for x in inputs))
            for batch, rows in zip(self.batches, self.half_rows, strict=True)
        ]
        return [torch.cat(parts).index_select(0, self.order) for parts in zip(*take_turns(halves), strict=True)]


def eager_step(runs: list[Run], tables: PageTables, group: Group, layout: ParallelLayout) -> LaneStep:
    is_decode = all(run.is_short for run in runs)
    threshold = layout.dbo_decode_token_threshold if is_decode else layout.dbo_prefill_token_threshold
    if layout.enable_dbo and count_rows(runs) >= threshold * group.size:
        by_lane = [_halve_rows(lane) for lane in _by_lane(runs, group.size)]
        halves = [[placed for lane in half for placed in lane] for half in zip(*by_lane, strict=True)]
        if all(halves):
            batches = [tables.lane_batch([placed.run for placed in half], group, give_way) for half in halves]
            first, second = ([row for placed in half for row in placed.rows] for half in halves)
            listed = np.array(first + second)
            rows, order = upload(np.stack((listed, np.argsort(listed))), np.int32, batches[0].positions.device)
            return LaneStep(batches, rows.split([len(first), len(second)]), order)
    return LaneStep([tables.lane_batch(runs, group)])


class PaddedSteps:
    """Packs a decode step for a graph, in which each lane has room for `size` runs of `width` rows.

    The upload holds the whole step's rows, and then each half: this rank's rows, the `PaddedLanes`, and the step's rows
    that it holds. A step that is not halved counts as one half. Last comes `LaneStep.order`.
    """

    def __init__(self, tables: PageTables, group: Group, most: int, width: int, halved_from: int | None = None) -> None:
        """A step has at most `most` runs. It is halved if the lanes have room for `halved_from` rows on average."""
        self._tables = tables
        self._group = group
        self._most = most
        self._width = width
        self._halved_from = halved_from
        # Room for every run in every lane would grow with the square of the ranks.
        self.largest = min(most, max(_LEAST_ROOM, 2 * most // group.size))

    def holds(self, runs: list[Run]) -> bool:
        return self.size_needed(runs) <= self.largest

    def size_needed(self, runs: list[Run]) -> int:
        return max(map(len, _by_lane(runs, self._group.size)))

    def num_runs(self, size: int) -> int:
        """Of the whole step, padding included."""
        return min(self._most, size * self._group.size)

    def pack(self, runs: list[Run], size: int) -> list[int]:
        num_halves = self._num_halves(size)
        half_size = -(-size // num_halves)
        lanes = _by_lane(runs, self._group.size)
        packed = self._pack_runs(runs, self.num_runs(size))
        order = [0] * (self.num_runs(size) * self._width)
        for half in range(num_halves):
            halves = [lane[half::num_halves] for lane in lanes]
            packed += self._pack_runs([placed.run for placed in halves[self._group.rank]], half_size)
            step_rows, lane_indices = self._index(halves, half_size)
            packed += lane_indices + _padded(step_rows, self.num_runs(half_size) * self._width)
            for place, row in enumerate(step_rows, half * self.num_runs(half_size) * self._width):
                order[row] = place
        return packed + order

    def unpack(self, packed: Tensor, size: int) -> tuple[Rows, LaneStep]:
        """The whole step's rows, and this rank's batches."""
        num_halves = self._num_halves(size)
        half_size = -(-size // num_halves)
        num_runs = self.num_runs(size)
        num_half_rows = self.num_runs(half_size) * self._width
        num_sources = self._group.size * half_size * self._width
        half_lengths = [len(self._pack_runs([], half_size)), num_sources, num_half_rows, num_half_rows]
        lengths = [len(self._pack_runs([], num_runs)), sum(half_lengths) * num_halves, num_runs * self._width]
        whole, halves, order = packed.split(lengths)

        batches = []
        half_rows = []
        for half in halves.chunk(num_halves):
            own, sources, places, step_rows = half.split(half_lengths)
            batch = self._tables.batch(self._tables.decode_rows(own, half_size, self._width))
            batch.lanes = PaddedLanes(self._group, sources, places, give_way if num_halves > 1 else None)
            batches.append(batch)
            half_rows.append(step_rows)
        rows = self._tables.decode_rows(whole, num_runs, self._width)
        return rows, LaneStep(batches, half_rows, order) if num_halves > 1 else LaneStep(batches)

    def _num_halves(self, size: int) -> int:
        if self._halved_from is None or size == 1:
            return 1
        return 2 if self.num_runs(size) * self._width >= self._halved_from * self._group.size else 1

    def _pack_runs(self, runs: list[Run], size: int) -> list[int]:
        return self._tables.pack(runs, num_padding=size - len(runs), num_rows=size * self._width)

    def _index(self, lanes: list[list[_Placed]], size: int) -> tuple[list[int], list[int]]:
        """The step's rows that `lanes` hold, and the `sources` and `places` of their `PaddedLanes`."""
        step_rows: list[int] = []
        sources: list[int] = []
        places: list[int] = []
        for lane in lanes:
            rows = [row for placed in lane for row in placed.rows]
            places += range(len(sources), len(sources) + len(rows))
            sources += range(len(step_rows), len(step_rows) + len(rows))
            sources += [0] * (size * self._width - len(rows))
            step_rows += rows
        return step_rows, sources + _padded(places, self.num_runs(size) * self._width)


def _padded(indices: list[int], length: int) -> list[int]:
    """With copies of the first."""
    return indices + (indices[:1] or [0]) * (length - len(indices))


def _by_lane(runs: list[Run], num_lanes: int) -> list[list[_Placed]]:
    lanes: list[list[_Placed]] = [[] for _ in range(num_lanes)]
    for run, first_row in zip(runs, accumulate((len(run.values) for run in runs), initial=0), strict=False):
        lanes[run.lane].append(_Placed(run, first_row))
    return lanes


def _halve_rows(lane: list[_Placed]) -> tuple[list[_Placed], list[_Placed]]:
    """A prefill may be cut: in each layer, the first half has cached its tokens before the second attends."""
    room = -(-sum(len(placed.rows) for placed in lane) // 2)
    for index, (run, first_row) in enumerate(lane):
        if room <= 0:
            return lane[:index], lane[index:]
        if not run.is_short and 1 < room < len(run.values) - 1:  # a single row would count as a decode
            front, back = run.cut(room)
            return [*lane[:index], _Placed(front, first_row)], [_Placed(back, first_row + room), *lane[index + 1 :]]
        room -= len(run.values)
    return lane, []
