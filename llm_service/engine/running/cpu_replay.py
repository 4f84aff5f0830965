"""A CPU's counterpart of decode graphs: a dense model's layers as one call into compiled loops, with no Python."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from llm_service.models.decoder import Decoder
from llm_service.models.layers.attention import Attention
from llm_service.models.layers.batch import Batch
from modeling.kernels.cpu.threads import Recording
from modeling.kernels.matmul import packed_matmul


@dataclass(frozen=True)
class _Recorded:
    recording: Recording
    stream: Tensor
    batch: Batch
    output: Tensor


class CpuReplay:
    """Called as the model is. A model that needs torch for any part of a step is simply run."""

    def __init__(self, model: Decoder) -> None:
        self._model = model
        layers = [block.attention for block in model.blocks if isinstance(block.attention, Attention)]
        self._frequencies = list({id(layer.frequencies): layer.frequencies for layer in layers}.values())
        self._is_possible = len(layers) == len(model.blocks) and model.shard.tp.size == 1 and not model.boundaries
        self._recorded: dict[int, _Recorded] = {}  # by the number of requests

    def __call__(self, stream: Tensor, batch: Batch) -> Tensor:
        if not (self._is_possible and packed_matmul.is_compiled_for(stream)):
            return self._model(stream, batch)
        if len(stream) != len(batch.sequences.lengths) or batch.deepstack is not None:
            return self._model(stream, batch)
        recorded = self._recorded.get(len(stream))
        if recorded is None or _num_pages(recorded.batch) < _num_pages(batch):
            return self._record(stream, batch)
        recorded.stream.copy_(stream)
        for kept, given in zip(self._inputs(recorded.batch), self._inputs(batch), strict=True):
            kept[..., : given.shape[-1]] = given
        recorded.recording.replay()
        return recorded.output.clone()

    def _record(self, stream: Tensor, batch: Batch) -> Tensor:
        """Runs the step on copies of its inputs, whose page tables have room to grow."""
        room = (0, _num_pages(batch))
        sequences = batch.sequences
        stream = stream.clone()
        batch = replace(
            batch,
            sequences=replace(sequences, starts=_copy(sequences.starts), lengths=_copy(sequences.lengths)),
            tables={window: _copy(F.pad(table, room)) for window, table in batch.tables.items()},
            slots={window: _copy(slots) for window, slots in batch.slots.items()},
        )
        self._inputs(batch)  # makes the rotary turns, which take torch
        with Recording() as recording:
            output = self._model(stream, batch)
        self._is_possible = recording.is_whole
        self._recorded[len(stream)] = _Recorded(recording, stream, batch, output)
        return output.clone()

    def _inputs(self, batch: Batch) -> list[Tensor]:
        """All that the loops read of a batch."""
        turns = [batch.turns(frequencies) for frequencies in self._frequencies]
        return [batch.sequences.starts, batch.sequences.lengths, *batch.tables.values(), *batch.slots.values(), *turns]


def _num_pages(batch: Batch) -> int:
    return max(table.shape[1] for table in batch.tables.values())


def _copy(indices: Tensor) -> Tensor:
    return indices.to(torch.int32, copy=True).contiguous()
