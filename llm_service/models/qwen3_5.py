"""Qwen3.5, 3.6 and 3.8: a gated delta net in most layers, gated attention in the rest, and norms that add 1."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from llm_service.models.decoder import Block, Mixer, per_layer, require
from llm_service.models.layers.attention import Attention, read_out
from llm_service.models.layers.batch import Batch
from llm_service.models.layers.delta_net import DeltaSizes, GatedDeltaNet
from llm_service.models.layers.feed_forward import Mlp
from llm_service.models.qwen_vl import Qwen3VlDecoder
from llm_service.parallel.shard import Shard, Sizes
from modeling.linear import Linear
from modeling.loading.checkpoint import Config
from modeling.loading.weights import Weights
from modeling.matrix import join_rows
from modeling.norms import RmsNorm
from protocol.errors import SetupError


class GatedAttention(Attention):
    """Its projection is [queries | keys | values | gates]."""

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        qkv, gates = self.qkv(x).tensor_split([sum(self.widths)], 1)
        return self.out(self.attend(qkv, batch) * gates.sigmoid())


class SharedExpert(Mlp):
    """An MLP that every token takes, as far as a gate of its own lets it."""

    def __init__(self, weights: Weights, shard: Shard, hidden: int, width: int) -> None:
        super().__init__(weights / "shared_expert", shard, hidden, width)
        self.gate = Linear(shard.whole(weights / "shared_expert_gate", 1, hidden, packed=False))

    def __call__(self, x: Tensor) -> Tensor:
        return super().__call__(x).mul_(self.gate(x).sigmoid())


def _delta_sizes(text: Config) -> DeltaSizes:
    sizes = DeltaSizes(
        num_key_heads=text["linear_num_key_heads"],
        num_value_heads=text["linear_num_value_heads"],
        key_width=text["linear_key_head_dim"],
        value_width=text["linear_value_head_dim"],
        num_taps=text["linear_conv_kernel_dim"],
    )
    if sizes.num_value_heads % sizes.num_key_heads:
        raise SetupError("The config's linear_num_value_heads must be a multiple of its linear_num_key_heads.")
    return sizes


class Qwen35Decoder(Qwen3VlDecoder):
    @staticmethod
    def read_sizes(config: Config) -> Sizes:
        text = config["text_config"]
        require(text, attn_output_gate=True, mlp_only_layers=[], decoder_sparse_step=1)
        if text.get("output_gate_type") != "silu":
            require(text, output_gate_type="swish")
        sizes = Qwen3VlDecoder.read_sizes(config)
        widths = (text["shared_expert_intermediate_size"],) if sizes.num_experts else sizes.widths
        return replace(sizes, heads=(*sizes.heads, _delta_sizes(text).num_key_heads), widths=widths)

    def norm_at(self, weights: Weights) -> RmsNorm:
        norm = super().norm_at(weights)
        norm.weight += 1
        return norm

    def read_block(self, weights: Weights, index: int) -> Block:
        config = self.config
        mixer: Mixer
        if self._has_full_attention(index):
            mixer = self.read_gated_attention(weights / "self_attn")
        else:
            sizes = _delta_sizes(config)
            mixer = GatedDeltaNet(weights / "linear_attn", self.shard, sizes, self.sizes.hidden, config["rms_norm_eps"])
        return Block(weights, self, mixer, self.read_mlp(weights / "mlp"))

    def read_mlp(self, weights: Weights) -> Callable[[Tensor], Tensor]:
        shared = None
        if self.sizes.num_experts:
            shared = SharedExpert(weights, self.shard, self.sizes.hidden, *self.sizes.widths)
        return self.read_feed_forward(weights, 0, shared)

    def read_gated_attention(self, weights: Weights) -> GatedAttention:
        """`q_proj` is stored head by head: its query, then its gate."""
        shard = self.shard
        heads = self.heads
        hidden = self.sizes.hidden
        both = shard.outputs(weights / "q_proj", heads.num_queries, 2 * heads.key_width, hidden, packed=True)
        rows = torch.arange(both.num_outputs, device=weights.device).view(-1, 2, heads.key_width)
        queries, gates = (both[half.flatten()] for half in rows.unbind(1))
        keys, values = (
            shard.outputs(weights / name, *heads.parts[name], hidden, packed=True) for name in ("k_proj", "v_proj")
        )
        projection = join_rows([queries, keys, values, gates])
        out = read_out(weights, shard, heads, hidden)
        norm = self.read_head_norms(weights, offset=1.0)
        return GatedAttention(shard, heads, projection, out, self.frequencies, norm=norm)

    def _has_full_attention(self, index: int) -> bool:
        if "layer_types" not in self.config:
            return (index + 1) % self.config["full_attention_interval"] == 0
        kind = per_layer(self.config, "layer_types", index)
        if kind not in ("full_attention", "linear_attention"):
            raise SetupError(f"The config's layer_types has {kind!r}, which is not supported for this model.")
        return kind == "full_attention"
