"""The pre-norm transformer block that every tower stacks, over the packed rows of a whole batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch.nn.functional as F
from torch import Tensor

from encoder_service.towers.dense import Activation, Fp8Norm, Rows, dense, in_fp8
from modeling.kernels.activation import silu_gate
from modeling.kernels.tower_attention import Packing, tower_attention
from modeling.kernels.tower_rotary import rotate
from modeling.linear import Linear
from modeling.loading.weights import Weights
from modeling.norms import LayerNorm, RmsNorm

Norm = LayerNorm | RmsNorm


@dataclass(frozen=True)
class Mlp:
    up: Linear
    activation: Activation
    down: Linear

    @classmethod
    def read(
        cls,
        weights: Weights,
        width: int,
        inner: int,
        activation: Activation,
        names: tuple[str, str] = ("fc1", "fc2"),
    ) -> "Mlp":
        up = Linear.read(weights / names[0], inner, width, bias=True)
        return cls(up, activation, Linear.read(weights / names[1], width, inner, bias=True))

    @classmethod
    def read_gated(cls, weights: Weights, width: int, inner: int, *, bias: bool) -> "Mlp":
        up = Linear.join([Linear.read(weights / name, inner, width, bias=bias) for name in ("gate_proj", "up_proj")])
        return cls(up, silu_gate, Linear.read(weights / "down_proj", width, inner, bias=bias))

    @classmethod
    def read_projector(cls, weights: Weights, width: int, inner: int, num_outputs: int, *, bias: bool) -> "Mlp":
        """The step from a tower's width to the language model's."""
        up = Linear.read(weights / 0, inner, width, bias=bias)
        return cls(up, F.gelu, Linear.read(weights / 2, num_outputs, inner, bias=bias))

    def __call__(self, x: Rows) -> Tensor:
        return dense(dense(x, self.up, self.activation), self.down)


@dataclass(frozen=True)
class Attention:
    qkv: Linear
    out: Linear
    num_heads: int
    before: int | None = None  # how far a row sees in each direction; None is to the end of its unit
    after: int | None = None
    sinks: Tensor | None = None
    reordered: bool = False  # whether those distances are counted in the packing's other order
    windowed: bool = False  # whether it stays within the packing's windows

    def __call__(self, x: Rows, packing: Packing, turns: Tensor | None) -> Tensor:
        heads = dense(x, self.qkv).unflatten(1, (-1, self.out.matrix.num_inputs // self.num_heads))
        num_kv_heads = (heads.shape[1] - self.num_heads) // 2
        if turns is not None:
            rotate(heads[:, :-num_kv_heads], turns)
        q, k, v = heads.split([self.num_heads, num_kv_heads, num_kv_heads], 1)
        if self.windowed and packing.windows:
            packing = packing.windows
        mixed = tower_attention(q, k, v, packing, self.before, self.after, self.sinks, self.reordered)
        return dense(mixed.flatten(1), self.out)


def read_qkv(weights: Weights, num_outputs: int, width: int, *, key_bias: bool = True) -> Linear:
    biases = {"q_proj": True, "k_proj": key_bias, "v_proj": True}
    return Linear.join([Linear.read(weights / name, num_outputs, width, bias=bias) for name, bias in biases.items()])


@dataclass(frozen=True)
class Block:
    norm1: Norm | Fp8Norm
    attention: Attention
    norm2: Norm | Fp8Norm
    mlp: Mlp

    def in_fp8(self) -> "Block":
        def before(layer: Linear, norm: Norm | Fp8Norm) -> Norm | Fp8Norm:
            return Fp8Norm(norm) if layer.matrix.format == "fp8" and isinstance(norm, RmsNorm) else norm

        attention = replace(self.attention, qkv=in_fp8(self.attention.qkv), out=in_fp8(self.attention.out))
        mlp = replace(self.mlp, up=in_fp8(self.mlp.up), down=in_fp8(self.mlp.down))
        return Block(before(attention.qkv, self.norm1), attention, before(mlp.up, self.norm2), mlp)


def run_blocks(blocks: Sequence[Block], x: Tensor, packing: Packing, turns: Tensor | None = None) -> Tensor:
    """Updates the residual stream `x` in place, and returns it. Each addition is fused with the norm after it."""
    pending = None
    for block in blocks:
        normed = block.norm1(x) if pending is None else block.norm1.add(pending, x)
        pending = block.mlp(block.norm2.add(block.attention(normed, packing, turns), x))
    return x if pending is None else x.add_(pending)
