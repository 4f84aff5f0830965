"""Gated MLPs, dense and routed. Each returns this rank's term of its output."""

from dataclasses import dataclass

import torch
from torch import Tensor

from llm_service.parallel.shard import Shard, Sizes
from modeling.kernels.activation import silu_gate
from modeling.kernels.experts import route, run_experts
from modeling.linear import Linear
from modeling.loading.weights import Weights
from modeling.matrix import Matrix, join_rows, stack_made

Names = tuple[str, str, str]
NAMES = ("gate_proj", "up_proj", "down_proj")


def _gate_up(weights: Weights, shard: Shard, hidden: int, width: int, names: Names, packed: bool) -> Matrix:
    return join_rows([shard.outputs(weights / name, width, 1, hidden, packed=packed) for name in names[:2]])


class Mlp:
    def __init__(self, weights: Weights, shard: Shard, hidden: int, width: int, *, packed: bool = True) -> None:
        shard = shard.wide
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


class Experts:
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
        self.routing, self.shared = routing, shared
        count, hidden, width, experts = sizes.num_experts, sizes.hidden, sizes.expert_width, weights / "experts"
        self.gate = weights.read("gate.weight", [count, hidden], dtype=torch.float32)
        self.bias = weights.read(routing.bias, [count], dtype=torch.float32) if routing.bias else None
        own, part = shard.experts(count)
        if len(own) < count:
            experts.skip(rf"(?!({'|'.join(map(str, own))})\.)")
        self.first, held = own.start, [experts / index for index in own]
        self.gate_up = stack_made(len(own), lambda e: _gate_up(held[e], part, hidden, width, names, packed=True))
        self.down = stack_made(len(own), lambda e: part.inputs(held[e] / names[2], hidden, width, packed=True))
        self.chosen: Tensor  # [tokens, top_k] of the latest call

    def __call__(self, x: Tensor) -> Tensor:
        how = self.routing
        chosen, shares = route(
            x, self.gate, self.bias, how.top_k, softmax=how.softmax, normalise=how.normalise, factor=how.factor
        )
        self.chosen = chosen
        out = run_experts(x, self.gate_up, self.down, chosen, shares, self.first)
        return out if self.shared is None else out.add_(self.shared(x))
