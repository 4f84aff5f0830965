"""Grouped-query attention over paged K and V."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from llm_service.models.layers.batch import Batch, PaddedStep
from llm_service.models.layers.state import PagedState, Window
from llm_service.parallel.shard import Shard
from modeling.kernels.head_norm import norm_heads
from modeling.kernels.paged import padded_window_attention, paged_attention, rotate_and_store
from modeling.linear import Linear
from modeling.loading.weights import Weights
from modeling.matrix import Matrix, join_rows

_LONGEST_REPLAYED = 512  # of windows; a decode shares the keys of a longer one among programs, which takes a gap


@dataclass(frozen=True)
class Heads:
    """Of the whole layer, before it is cut between ranks."""

    num_queries: int
    num_kv: int
    key_width: int
    value_width: int

    @property
    def parts(self) -> dict[str, tuple[int, int]]:
        """Each projection's number of heads and their width."""
        return {
            "q_proj": (self.num_queries, self.key_width),
            "k_proj": (self.num_kv, self.key_width),
            "v_proj": (self.num_kv, self.value_width),
        }


@dataclass(frozen=True)
class QueryKeyNorm:
    """Normalises each query head and key head of a projection, in place."""

    gains: Tensor  # float32 [heads, width]
    eps: float

    @classmethod
    def read(cls, weights: Weights, shard: Shard, heads: Heads, eps: float) -> "QueryKeyNorm":
        counts = {"q_norm.weight": heads.num_queries, "k_norm.weight": heads.num_kv}
        rows = [
            weights.read(name, [heads.key_width], dtype=torch.float32).expand(shard.tp.share(count), -1)
            for name, count in counts.items()
        ]
        return cls(torch.cat(rows), eps)

    def __call__(self, qkv: Tensor) -> None:
        norm_heads(qkv[:, : self.gains.numel()].unflatten(1, self.gains.shape), self.gains, self.eps)


def read_qkv(weights: Weights, shard: Shard, heads: Heads, hidden: int) -> Matrix:
    """This rank's queries, keys and values, from three separate matrices."""
    return join_rows([shard.outputs(weights / name, *part, hidden, packed=True) for name, part in heads.parts.items()])


def read_out(weights: Weights, shard: Shard, heads: Heads, hidden: int, *, packed: bool = True) -> Matrix:
    return shard.inputs(weights / "o_proj", hidden, heads.num_queries * heads.value_width, packed=packed)


class Attention:
    """Returns this rank's term of the output."""

    leaves_own_gap = True

    def __init__(
        self,
        shard: Shard,
        heads: Heads,
        qkv: Matrix,
        out: Matrix,
        frequencies: Tensor,
        *,
        window: Window = None,
        sinks: Tensor | None = None,
        value_factor: float = 1.0,
        norm: Callable[[Tensor], None] | None = None,
    ) -> None:
        self.qkv = Linear(qkv)
        self.out = Linear(out)
        self.norm = norm
        self.shapes = [(shard.tp.share(count), width) for count, width in heads.parts.values()]
        self.widths = [count * width for count, width in self.shapes]
        self.frequencies = frequencies
        self.sinks = sinks
        self.value_factor = value_factor
        self.scale = heads.key_width**-0.5
        self.state = PagedState(window, shard.tp.part(heads.num_kv), heads.num_kv, (heads.key_width, heads.value_width))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.out(self.attend(self.qkv(x), batch))

    def attend(self, qkv: Tensor, batch: Batch) -> Tensor:
        """[tokens, heads * value width], from the projection, which is overwritten."""
        if self.norm:
            self.norm(qkv)
        parts = qkv.split(self.widths, -1)
        q, k, v = (part.unflatten(1, shape) for part, shape in zip(parts, self.shapes, strict=True))
        keys, values = self.state.tensors
        k_scale, v_scale = self.state.scales
        turns = batch.turns(self.frequencies)
        slots = batch.slots[self.state.window]
        rotate_and_store(q, k, v, turns, keys, values, slots, 1 / k_scale, self.value_factor / v_scale)
        window = self.state.window
        if batch.padded and window and window <= _LONGEST_REPLAYED:
            return self._read_window(batch.padded, q, window).flatten(1)
        return batch.across_tokens(self._read_cache, q).flatten(1)

    def _read_window(self, step: PaddedStep, q: Tensor, window: int) -> Tensor:
        keys, values = self.state.tensors
        k_scale, v_scale = self.state.scales
        table = step.tables[window]
        return padded_window_attention(
            q, keys, values, table, step.sequences, self.scale * k_scale, window, self.sinks, v_scale
        )

    def _read_cache(self, batch: Batch, q: Tensor) -> Tensor:
        keys, values = self.state.tensors
        k_scale, v_scale = self.state.scales
        window = self.state.window
        table = batch.tables[window]
        room = batch.room(q, values.shape[3])
        return paged_attention(
            q, keys, values, table, batch.sequences, self.scale * k_scale, window, self.sinks, v_scale, room
        )
