"""Piecewise CUDA graphs, for steps that hold a prefill.

What works on each token alone is replayed, padded to the next captured size, and so is attention in a short window.
What looks further depends on the step's sequences, and runs eagerly between the pieces, on the real tokens alone: see
`Batch.across_tokens`.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from llm_service.engine.running import graphs
from llm_service.engine.running.batches import PageTables, Rows, Run, count_rows
from llm_service.engine.running.transfer import stage, upload
from llm_service.models.layers.batch import Batch, TokenMixing

T = TypeVar("T")

# Beyond the last, the device takes longer over a layer than the host takes to launch it.
_SIZES = (32, 64, 128, 192, 256, 384, *range(512, 4096 + 1, 256))


def captured_sizes(most: int) -> list[int]:
    """For steps of up to `most` tokens. Each size keeps an output of its own."""
    largest = min(most, _SIZES[-1])
    return [size for size in _SIZES if size < largest] + [largest]


class _Gap(NamedTuple):
    """The eager call between two pieces."""

    function: TokenMixing
    inputs: list[Tensor]
    output: Tensor

    def run(self, batch: Batch, count: int) -> None:
        batch.gap_output = room = self.output[:count]
        result = self.function(batch, *(x[:count] for x in self.inputs))
        batch.gap_output = None
        if result is not room:
            room.copy_(result)


@dataclass
class _Recording(Generic[T]):
    """All of one size. The first graph embeds the tokens, so that a splice can follow it."""

    rows: Rows
    batch: Batch
    embed: graphs.Replay
    pieces: list[graphs.Replay] = field(default_factory=list)
    gaps: list[_Gap] = field(default_factory=list)
    output: T = field(init=False)


class PiecewiseGraphs(Generic[T]):
    """The GPU waits for all that the host does before the first layer, so that is one upload and one graph."""

    def __init__(
        self,
        most: int,
        tables: PageTables,
        padding: Callable[[int], tuple[Tensor, Batch]],
        embed: Callable[[Rows], Tensor],
        forward: Callable[[Tensor, Batch, Rows], T],
    ) -> None:
        """`padding(size)` makes the stream and the batch of a step that holds no request."""
        self._sizes = captured_sizes(most)
        self.most = self._sizes[-1]
        self._tables = tables
        self._embed = embed
        self._forward = forward
        self._recorder = graphs.Recorder()
        self._recordings: dict[int, _Recording[T]] = {}
        self._buffers: dict[tuple, Tensor] = {}  # for the gaps' outputs; all layers and sizes share them
        with self._recorder.session():
            self._stream, batch = padding(self.most)
            self._deepstack = batch.deepstack
            for size in reversed(self._sizes):  # the largest first, so that the others fit in its memory
                rows = tables.padded_rows(upload(tables.pack_padded([], size), np.int32, self._stream.device))
                self._capture(rows, self._warm_up(*padding(size), rows))

    def begin(self, runs: list[Run]) -> Tensor:
        """The stream that enters the layers, which the caller may change before `finish`."""
        count = count_rows(runs)
        recording = self._fit(count)
        packed = self._tables.pack_padded(runs, recording.rows.num_rows)
        recording.rows.packed.copy_(stage(packed, np.int32, self._stream.device), non_blocking=True)
        recording.embed()
        return self._stream[:count]

    def finish(self, runs: list[Run], deepstack: Tensor | None) -> T:
        """The output has padding rows too, and is valid until the next step."""
        count = count_rows(runs)
        recording = self._fit(count)
        if self._deepstack is not None:
            self._deepstack[: recording.rows.num_rows].zero_()
            if deepstack is not None:
                self._deepstack[:count] = deepstack
        first, *others = recording.pieces
        first()
        # Only now, so that the GPU has work meanwhile.
        batch = self._tables.unpadded(recording.batch, runs)
        for gap, piece in zip(recording.gaps, others, strict=True):
            gap.run(batch, count)
            piece()
        return recording.output

    def _fit(self, count: int) -> _Recording[T]:
        return self._recordings[self._sizes[bisect_left(self._sizes, count)]]

    def _warm_up(self, stream: Tensor, batch: Batch, rows: Rows) -> list[Tensor]:
        """Compiles the kernels. Returns the buffer for each gap's output."""
        outputs = []

        def run_gap(function: TokenMixing, inputs: tuple[Tensor, ...]) -> Tensor:
            output = function(batch, *inputs)
            outputs.append(self._buffer(output))
            return output

        self._embed(rows)
        batch.run_gap = run_gap
        batch.padded = self._tables.padded_batch(rows).padded
        self._forward(stream, batch, rows)
        return outputs

    def _capture(self, rows: Rows, gap_outputs: list[Tensor]) -> None:
        size = rows.num_rows
        stream = self._stream[:size]
        self._recorder.begin()
        stream.copy_(self._embed(rows))
        padded = self._tables.padded_batch(rows)
        recording = self._recordings[size] = _Recording(rows, padded, embed=self._recorder.end())
        outputs: Iterator[Tensor] = iter(gap_outputs)

        def leave_gap(function: TokenMixing, inputs: tuple[Tensor, ...]) -> Tensor:
            held = [self._recorder.borrow(x) for x in inputs]
            recording.pieces.append(self._recorder.end())
            recording.gaps.append(_Gap(function, held, next(outputs)))
            self._recorder.begin()
            return recording.gaps[-1].output

        batch = padded.first_rows(size)
        batch.deepstack = None if self._deepstack is None else self._deepstack[:size]
        batch.padded = padded.padded
        batch.run_gap = leave_gap
        self._recorder.begin()
        recording.output = self._forward(stream, batch, rows)
        recording.pieces.append(self._recorder.end())

    def _buffer(self, like: Tensor) -> Tensor:
        key = like.shape[1:], like.dtype
        if key not in self._buffers:
            self._buffers[key] = like.new_zeros(self.most, *like.shape[1:])
        return self._buffers[key][: len(like)]
