"""The gated delta net: a short convolution, then a state of fixed size that each token corrects."""

from dataclasses import dataclass

import torch
from torch import Tensor

from llm_service.models.layers.batch import Batch
from llm_service.models.layers.state import Part, RecurrentState
from llm_service.parallel.shard import Shard
from modeling.kernels.delta import DeltaMemory, convolve, delta_rule
from modeling.kernels.head_norm import norm_heads
from modeling.linear import Linear
from modeling.loading.weights import Weights
from modeling.matrix import join_rows


@dataclass(frozen=True)
class DeltaSizes:
    """Of the whole layer, before it is cut between ranks."""

    num_key_heads: int
    num_value_heads: int
    key_width: int
    value_width: int
    num_taps: int

    @property
    def num_sharing(self) -> int:
        """Value heads that read one key head."""
        return self.num_value_heads // self.num_key_heads

    @property
    def widths(self) -> tuple[int, int, int]:
        """One key head's query, key and values."""
        return self.key_width, self.key_width, self.num_sharing * self.value_width


@dataclass(kw_only=True)
class DeltaState(RecurrentState):
    """By key head: the convolution's latest inputs, then the tensors of a `DeltaMemory`."""

    sizes: DeltaSizes
    dtype: torch.dtype

    can_undo = True

    @property
    def parts(self) -> tuple[Part, ...]:
        sizes = self.sizes
        ring = Part((sizes.num_taps - 1 + self.num_draft_tokens, sum(sizes.widths)), self.dtype)
        states = Part((sizes.num_sharing, sizes.key_width, sizes.value_width))
        if not self.num_draft_tokens:
            return ring, states
        logs = Part((sizes.num_sharing, self.num_draft_tokens, sizes.key_width + sizes.value_width + 1))
        return ring, states, logs, Part((sizes.num_sharing,), torch.int32)


class GatedDeltaNet:
    """Returns this rank's term of the output. Ranks divide the key heads, each with its value heads."""

    leaves_own_gap = True

    def __init__(self, weights: Weights, shard: Shard, sizes: DeltaSizes, hidden: int, eps: float) -> None:
        self.sizes = sizes
        self.eps = eps
        self.num_key_heads = shard.tp.share(sizes.num_key_heads)
        count = sizes.num_value_heads
        own = shard.tp.part(sizes.num_value_heads)
        self.state = DeltaState(
            shard.tp.part(sizes.num_key_heads), sizes.num_key_heads, sizes.key_width, sizes=sizes, dtype=weights.dtype
        )

        num_channels = sizes.num_key_heads * sum(sizes.widths)
        pieces, order = self._find_channels(weights.device)
        source = weights / "in_proj_qkv"
        shape = (num_channels, hidden)
        matrices = [
            join_rows([shard.scheme.read(source, shape, rows, published=True) for rows in pieces])[order],
            shard.outputs(weights / "in_proj_z", count, sizes.value_width, hidden, packed=True),
            shard.outputs(weights / "in_proj_b", count, 1, hidden, packed=False),
            shard.outputs(weights / "in_proj_a", count, 1, hidden, packed=False),
        ]
        # One product where they are stored alike. Quantised checkpoints mostly leave the last two plain.
        if matrices[0].format == matrices[2].format:
            self.project = Linear(join_rows(matrices))
            self.project_gates = None
        else:
            self.project = Linear(join_rows(matrices[:2]))
            self.project_gates = Linear(join_rows(matrices[2:]))
        self.widths = [matrix.num_outputs for matrix in matrices[:2]]
        self.out = Linear(shard.inputs(weights / "out_proj", hidden, count * sizes.value_width, packed=True))

        taps = weights.read("conv1d.weight", [num_channels, 1, sizes.num_taps], dtype=torch.float32)
        taps = torch.cat([taps[rows, 0] for rows in pieces])[order]
        self.taps = taps.T.unflatten(1, (self.num_key_heads, -1)).contiguous()
        log_rates, biases = (weights.read(name, [count], own, dtype=torch.float32) for name in ("A_log", "dt_bias"))
        self.decay = torch.stack((log_rates.exp(), biases))
        self.gains = weights.read("norm.weight", [sizes.value_width], dtype=torch.float32).repeat(len(biases), 1)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        projected = self.project(x)
        qkv, z, gates = projected.tensor_split([self.widths[0], sum(self.widths)], 1)
        if self.project_gates:
            gates = self.project_gates(x)
        mixed = batch.across_tokens(self._recur, qkv, gates)
        norm_heads(mixed, self.gains, self.eps, z.unflatten(1, mixed.shape[1:]))
        return self.out(mixed.flatten(1))

    def _recur(self, batch: Batch, qkv: Tensor, gates: Tensor) -> Tensor:
        rings, *by_key_head = self.state.tensors
        memory = DeltaMemory(*(tensor.flatten(1, 2) for tensor in by_key_head))
        qkv = qkv.unflatten(1, (self.num_key_heads, -1))
        qkv = convolve(qkv, self.taps, rings, batch.state_slots, batch.sequences, self.sizes.key_width)
        return delta_rule(qkv, gates, self.decay, memory, batch.state_slots, batch.sequences)

    def _find_channels(self, device: torch.device) -> tuple[list[slice], Tensor]:
        """This rank's rows of [all queries | all keys | all values], and the order that groups them by key head."""
        pieces = []
        first = 0
        heads = self.state.heads
        for width in self.sizes.widths:
            pieces.append(slice(first + heads.start * width, first + heads.stop * width))
            first += self.sizes.num_key_heads * width
        counts = [self.num_key_heads * width for width in self.sizes.widths]
        parts = torch.arange(sum(counts)).split(counts)
        return pieces, torch.cat([part.view(self.num_key_heads, -1) for part in parts], 1).flatten().to(device)
