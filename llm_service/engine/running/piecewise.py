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
from llm_service.engine.running.batches import PageTables, Run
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
class _Recording:
    pieces: list[graphs.Replay] = field(default_factory=list)
    gaps: list[_Gap] = field(default_factory=list)


class PiecewiseGraphs(Generic[T]):
    def __init__(
        self,
        most: int,
        tables: PageTables,
        padding: Callable[[int], tuple[Tensor, Batch]],
        forward: Callable[[Tensor, Batch], T],
    ) -> None:
        """`padding(size)` makes the stream and the batch of a step that holds no request; `forward` runs them."""
        self._sizes = captured_sizes(most)
        self.most = self._sizes[-1]
        self._tables = tables
        self._forward = forward
        self._recorder = graphs.Recorder()
        self._recordings: dict[int, _Recording] = {}
        self._outputs: dict[int, T] = {}
        self._buffers: dict[tuple, Tensor] = {}  # for the gaps' outputs; all layers and sizes share them
        with self._recorder.session():
            self._stream, self._batch = padding(self.most)
            self._sequences = upload(tables.pack_sequences([], 0), np.int32, self._stream.device)
            for size in reversed(self._sizes):  # the largest first, so that the others fit in its memory
                self._write_sequences([], size)
                self._capture(size, self._warm_up(*padding(size)))

    def replay(self, stream: Tensor, batch: Batch, runs: list[Run]) -> T:
        """The output has padding rows too, and is valid until the next replay."""
        count = len(stream)
        size = self._sizes[bisect_left(self._sizes, count)]
        _fill(self._stream[:size], stream)
        for name, held in self._batch.row_tensors().items():
            _fill(held[:size], batch.row_tensors().get(name))
        self._write_sequences(runs, size)
        recording = self._recordings[size]
        for piece, gap in zip(recording.pieces, recording.gaps, strict=False):
            piece()
            gap.run(batch, count)
        recording.pieces[-1]()
        return self._outputs[size]

    def _write_sequences(self, runs: list[Run], size: int) -> None:
        staged = stage(self._tables.pack_sequences(runs, size), np.int32, self._sequences.device)
        self._sequences.copy_(staged, non_blocking=True)

    def _warm_up(self, stream: Tensor, batch: Batch) -> list[Tensor]:
        """Compiles the kernels. Returns the buffer for each gap's output."""
        outputs = []

        def run_gap(function: TokenMixing, inputs: tuple[Tensor, ...]) -> Tensor:
            output = function(batch, *inputs)
            outputs.append(self._buffer(output))
            return output

        batch.run_gap = run_gap
        batch.padded = self._tables.padded_step(self._sequences)
        self._forward(stream, batch)
        return outputs

    def _capture(self, size: int, gap_outputs: list[Tensor]) -> None:
        recording = self._recordings[size] = _Recording()
        outputs: Iterator[Tensor] = iter(gap_outputs)

        def leave_gap(function: TokenMixing, inputs: tuple[Tensor, ...]) -> Tensor:
            held = [self._recorder.borrow(x) for x in inputs]
            recording.pieces.append(self._recorder.end())
            recording.gaps.append(_Gap(function, held, next(outputs)))
            self._recorder.begin()
            return recording.gaps[-1].output

        batch = self._batch.first_rows(size)
        batch.run_gap = leave_gap
        self._recorder.begin()
        batch.padded = self._tables.padded_step(self._sequences)
        self._outputs[size] = self._forward(self._stream[:size], batch)
        recording.pieces.append(self._recorder.end())

    def _buffer(self, like: Tensor) -> Tensor:
        key = like.shape[1:], like.dtype
        if key not in self._buffers:
            self._buffers[key] = like.new_zeros(self.most, *like.shape[1:])
        return self._buffers[key][: len(like)]


def _fill(padded: Tensor, rows: Tensor | None) -> None:
    """Padding rows are zeros. As a slot of the cache, that is in the page that nothing reads."""
    count = 0 if rows is None else len(rows)
    if rows is not None:
        padded[:count] = rows
    if count < len(padded):
        padded[count:].zero_()
