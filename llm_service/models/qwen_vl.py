"""Qwen2.5-VL and Qwen3-VL: grouped-query attention under M-RoPE, with a dense MLP or routed experts."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from llm_service.models.decoder import Block, Decoder, require, rope_settings
from llm_service.models.layers.attention import Attention, Heads, QueryKeyNorm, read_out, read_qkv
from llm_service.models.layers.feed_forward import Experts, Mlp, Routing
from llm_service.parallel.shard import Shard, Sizes
from modeling.linear import Linear
from modeling.loading.checkpoint import Config
from modeling.loading.weights import Weights
from modeling.rotary import by_axis, frequencies, yarn
from protocol.errors import SetupError


class QwenDecoder(Decoder):
    """What Qwen's architectures share."""

    num_rotary_axes = 3
    interleaves_axes = True

    @staticmethod
    def read_sizes(config: Config) -> Sizes:
        text = config["text_config"]
        require(text, use_sliding_window=False)
        kinds = {_has_experts(text, index) for index in range(text["num_hidden_layers"])}
        return Sizes(
            num_layers=text["num_hidden_layers"],
            hidden=text["hidden_size"],
            vocab=text["vocab_size"],
            context=_context(text),
            heads=(text["num_attention_heads"],),
            kv_heads=(text["num_key_value_heads"],),
            widths=(text["intermediate_size"],) if False in kinds else (),
            num_experts=text["num_experts"] if True in kinds else 0,
            expert_width=text["moe_intermediate_size"] if True in kinds else 0,
        )

    @cached_property
    def heads(self) -> Heads:
        (count, *_) = self.sizes.heads
        (num_kv,) = self.sizes.kv_heads
        width = self.config.get("head_dim") or self.sizes.hidden // count
        return Heads(count, num_kv, width, width)

    @cached_property
    def frequencies(self) -> Tensor:
        rope = _rope(self.config)
        require(rope, mrope_interleaved=self.interleaves_axes)
        width = int(self.heads.key_width * rope.get("partial_rotary_factor", 1))
        sections = rope["mrope_section"]
        if len(sections) != self.num_rotary_axes or 2 * sum(sections) != width:
            raise SetupError(f"The config's mrope_section must be three numbers that total {width // 2}: {sections}.")
        if rope["type"] == "yarn":
            return by_axis(yarn(width, rope, self.device), sections, interleaved=self.interleaves_axes)
        return by_axis(frequencies(width, rope["rope_theta"], self.device), sections, interleaved=self.interleaves_axes)

    @property
    def rotary_gain(self) -> float:
        """What YaRN multiplies the rotated channels of queries and keys by."""
        rope = _rope(self.config)
        if rope["type"] != "yarn":
            return 1.0
        return rope.get("attention_factor") or 1 + 0.1 * math.log(rope["factor"])

    def read_feed_forward(self, weights: Weights, index: int, shared: Mlp | None = None) -> Callable[[Tensor], Tensor]:
        config = self.config
        if not _has_experts(config, index):
            return Mlp(weights, self.shard, self.sizes.hidden, config["intermediate_size"])
        require(config, norm_topk_prob=True)
        routing = Routing(config["num_experts_per_tok"], softmax=True, bias=None)
        return Experts(weights, self.shard, self.sizes, routing, shared=shared)

    def read_attention(self, weights: Weights, norm: QueryKeyNorm | None = None) -> Attention:
        qkv = read_qkv(weights, self.shard, self.heads, self.sizes.hidden)
        out = read_out(weights, self.shard, self.heads, self.sizes.hidden)
        return Attention(self.shard, self.heads, qkv, out, self.frequencies, norm=norm)


def _rope(text: Config) -> Config:
    """The publisher's recipes for YaRN add `rope_scaling` to a config that may have `rope_parameters`."""
    added = text.get("rope_scaling") or {}
    kinds = {added.get("type"), added.get("rope_type")}
    merged = text.get("rope_parameters", {}) | added | ({"rope_type": "yarn"} if "yarn" in kinds else {})
    rope = rope_settings(text | {"rope_parameters": merged}, "mrope", "yarn")
    require(rope, mscale=0, mscale_all_dim=0, truncate=True)
    return {"original_max_position_embeddings": text["max_position_embeddings"]} | rope


def _context(text: Config) -> int:
    rope = _rope(text)
    stretched = rope["original_max_position_embeddings"] * rope["factor"] if rope["type"] == "yarn" else 0
    return max(text["max_position_embeddings"], int(stretched))


def _has_experts(text: Config, index: int) -> bool:
    is_sparse = index not in text.get("mlp_only_layers", ()) and (index + 1) % text.get("decoder_sparse_step", 1) == 0
    return bool(text.get("num_experts")) and is_sparse


class Qwen25VlDecoder(QwenDecoder):
    owns = r"(?!visual\.)"
    interleaves_axes = False

    def read_block(self, weights: Weights, index: int) -> Block:
        attention = self.read_attention(weights / "self_attn")
        biases = [
            weights.read(f"self_attn.{name}.bias", [count * width], self.shard.tp.part(count, width))
            for name, (count, width) in self.heads.parts.items()
        ]
        attention.qkv = Linear(attention.qkv.matrix, torch.cat(biases))
        require(_rope(self.config), partial_rotary_factor=1)
        attention.scale *= self.rotary_gain**2
        return Block(weights, self, attention, self.read_feed_forward(weights / "mlp", index))


class Qwen3VlDecoder(QwenDecoder):
    owns = r"(?!(model\.visual|mtp)\.)"

    def __init__(self, weights: Weights, config: Config, shard: Shard) -> None:
        self.num_deepstack_levels = len(config.get("vision_config", {}).get("deepstack_visual_indexes") or ())
        super().__init__(weights, config, shard)

    def locate(self, weights: Weights) -> tuple[Weights, Weights, Weights]:
        body = weights / "model.language_model"
        return body, body / "layers", weights / "lm_head"

    def read_block(self, weights: Weights, index: int) -> Block:
        attention = self.read_attention(weights / "self_attn", self.read_head_norms(weights / "self_attn"))
        return Block(weights, self, attention, self.read_feed_forward(weights / "mlp", index))

    def read_head_norms(self, weights: Weights, offset: float = 0.0) -> QueryKeyNorm:
        """They multiply by `offset` plus their weights."""
        norm = QueryKeyNorm.read(weights, self.shard, self.heads, self.config["rms_norm_eps"])
        norm.gains.add_(offset)
        norm.gains[:, : 2 * self.frequencies.shape[1]] *= self.rotary_gain
        return norm
