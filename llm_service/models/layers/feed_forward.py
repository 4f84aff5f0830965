"""Gated MLPs, dense and routed. Each returns this rank's term of its output."""

from dataclasses import dataclass

import torch
from torch import Tensor

from llm_service.parallel.dispatch import RoutedLayer
from llm_service.parallel.shard import Shard, Sizes
from modeling.kernels.activation import silu_gate
from modeling.kernels.experts import route, run_experts, takes_fp8_activations
from modeling.linear import Linear
from modeling.loading.weights import Weights
from modeling.matrix import Matrix, join_rows, noting_blocks, stack_made
from modeling.streams import Pending

Names = tuple[str, str, str]
NAMES = ("gate_proj", "up_proj", "down_proj")
_LEAST_ROUNDED = 16  # tokens an expert; with fewer, reading the weights takes all the time, and FP8 gains nothing
_MOST_BESIDE_ROUTING = 256  # tokens; more fill the GPU, and the shared expert would hold the routing up


def _gate_up(weights: Weights, shard: Shard, hidden: int, width: int, names: Names, packed: bool) -> Matrix:
    return join_rows([shard.outputs(weights / name, width, 1, hidden, packed=packed) for name in names[:2]])


class Mlp:
    def __init__(self, weights: Weights, shard: Shard, hidden: int, width: int, *, packed: bool = True) -> None:
        shard = shard.dense
        self.gate_up = Linear(_gate_up(weights, shard, hidden, width, NAMES, packed))
        self.down = Linear(shard.inputs(weights / "down_proj", hidden, width, packed=packed))

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(silu_gate(self.gate_up(x)))


@dataclass(frozen=True)
class Routing:
    top_k: int
    softmax: bool = False
    normalise: bool = True
    factor: float = 1.0
    bias: str | None = "gate.e_score_correction_bias"
    gate_dtype: torch.dtype = torch.float32  # as published


class Experts(RoutedLayer):
    def __init__(
        self,
        weights: Weights,
        shard: Shard,
        sizes: Sizes,
        routing: Routing,
        *,
        names: Names = NAMES,
        shared: Mlp | None = None,
    ) -> None:
        self.routing = routing
        self.shared = shared
        self.num_experts = count = sizes.num_experts
        hidden = sizes.hidden
        width = sizes.expert_width
        experts = weights / "experts"
        is_narrow = weights.stored_dtype("gate.weight", published=routing.gate_dtype) == weights.dtype
        self.gate = weights.read("gate.weight", [count, hidden], dtype=weights.dtype if is_narrow else torch.float32)
        self.bias = weights.read(routing.bias, [count], dtype=torch.float32) if routing.bias else None
        own, part = shard.experts(count)
        if len(own) < count:
            experts.skip(rf"(?!({'|'.join(map(str, own))})\.)")
        self.placement = shard.place_experts(count, weights.device)
        held = [experts / index for index in self.placement.own_experts]
        gate_up = stack_made(len(held), lambda e: _gate_up(held[e], part, hidden, width, names, packed=True))
        down = stack_made(len(held), lambda e: part.inputs(held[e] / names[2], hidden, width, packed=True))
        self.gate_up = noting_blocks(gate_up)
        self.down = noting_blocks(down)
        self._rounds_activations = False

    def round_activations(self) -> bool:
        """Asks for FP8 activations in large steps. Returns whether the weights allow it."""
        self._rounds_activations = takes_fp8_activations(self.gate_up) and takes_fp8_activations(self.down)
        return self._rounds_activations

    def __call__(self, x: Tensor) -> Tensor:
        base = None if self.shared is None else Pending(self.shared, x)
        if base and len(x) <= _MOST_BESIDE_ROUTING:
            base.start()
        self.chosen, shares = self.choose(x)
        return self.run(x, self.placement.slots(self.chosen), shares, len(x), base)

    def choose(self, x: Tensor) -> tuple[Tensor, Tensor]:
        how = self.routing
        return route(
            x, self.gate, self.bias, how.top_k, softmax=how.softmax, normalise=how.normalise, factor=how.factor
        )

    def run(self, x: Tensor, slots: Tensor, shares: Tensor, num_tokens: int, base: Pending | None = None) -> Tensor:
        num_pairs = num_tokens * self.routing.top_k
        return run_experts(
            x,
            self.gate_up,
            self.down,
            slots,
            shares,
            self.placement.first_own,
            num_experts=max(1, self.num_experts * len(x) // num_tokens),  # so that it expects the right tokens for each
            base=base,
            fp8_activations=self._rounds_activations and num_pairs >= _LEAST_ROUNDED * self.num_experts,
        )

    def expert_tensors(self) -> list[Tensor]:
        parts = [part for matrix in (self.gate_up, self.down) for part in vars(matrix).values()]
        return [part for part in parts if isinstance(part, Tensor)]
