"""MiniMax-M2: full attention with one norm over all query heads and one over all key heads, and routed experts."""

from functools import cached_property

from torch import Tensor

from llm_service.models.decoder import Block, Decoder, require, rope_settings
from llm_service.models.layers.attention import Attention, Heads, read_out, read_qkv
from llm_service.models.layers.feed_forward import Experts, Routing
from llm_service.models.layers.split_norm import SplitNorm
from llm_service.parallel.shard import Sizes
from modeling.loading.checkpoint import Config
from modeling.loading.weights import Weights
from modeling.rotary import frequencies
from protocol.errors import SetupError

EXPERT_NAMES = ("w1", "w3", "w2")  # gate, up, down


class MiniMaxDecoder(Decoder):
    """What MiniMax's two architectures share."""

    @staticmethod
    def read_sizes(config: Config) -> Sizes:
        require(config, sliding_window=0, num_local_experts=_count(config))
        return Sizes(
            num_layers=config["num_hidden_layers"],
            hidden=config["hidden_size"],
            vocab=config["vocab_size"],
            context=config["max_position_embeddings"],
            heads=(config["num_attention_heads"],),
            kv_heads=(config["num_key_value_heads"],),
            widths=tuple(sorted(set(shared_widths(config)) - {0})),
            num_experts=config["num_local_experts"],
            expert_width=config["intermediate_size"],
        )

    @cached_property
    def heads(self) -> Heads:
        (count,) = self.sizes.heads
        (num_kv,) = self.sizes.kv_heads
        width = self.config.get("head_dim") or self.sizes.hidden // count
        return Heads(count, num_kv, width, width)

    @cached_property
    def frequencies(self) -> Tensor:
        rope = self.config | rope_settings(self.config)
        width = rope.get("rotary_dim") or int(self.heads.key_width * rope.get("partial_rotary_factor", 1))
        return frequencies(width, rope["rope_theta"], self.device)

    def read_attention(self, weights: Weights, norm: SplitNorm | None = None) -> Attention:
        shard = self.shard
        heads = self.heads
        hidden = self.sizes.hidden
        qkv = read_qkv(weights, shard, heads, hidden)
        out = read_out(weights, shard, heads, hidden)
        return Attention(shard, heads, qkv, out, self.frequencies, norm=norm)

    def read_experts(self, weights: Weights, *, softmax: bool, bias: str | None) -> Experts:
        routing = Routing(self.config["num_experts_per_tok"], softmax=softmax, bias=bias)
        return Experts(weights / "block_sparse_moe", self.shard, self.sizes, routing, names=EXPERT_NAMES)


def shared_widths(config: Config) -> list[int]:
    """Of each layer's shared MLP, and 0 where there is none. The config has one number, or one for each layer."""
    num_layers = config["num_hidden_layers"]
    given = config.get("shared_intermediate_size") or 0
    widths = given if isinstance(given, list) else [given] * num_layers
    if not any(widths):
        return [0] * num_layers
    if len(widths) != num_layers or not all(isinstance(width, int) and width >= 0 for width in widths):
        raise SetupError(f"The config's shared_intermediate_size must be a width, or list one for {num_layers} layers.")
    return widths


def _count(config: Config) -> int:
    """The one number of experts that is supported: the first, if the config lists one for each layer."""
    count = config["num_local_experts"]
    return count[0] if isinstance(count, list) else count


class MiniMaxM2Decoder(MiniMaxDecoder):
    def locate(self, weights: Weights) -> tuple[Weights, Weights, Weights]:
        # The config announces draft layers after the last, which no release has filled.
        for index in range(self.config.get("num_mtp_modules") or 0):
            weights.skip(rf"model\.layers\.{self.sizes.num_layers + index}\.")
        return super().locate(weights)

    def read_block(self, weights: Weights, index: int) -> Block:
        config = self.config
        tp = self.shard.tp
        attention = weights / "self_attn"
        require(config, qk_norm_type="per_layer", scoring_func="sigmoid")
        require({"shared_intermediate_size": shared_widths(config)[index]}, shared_intermediate_size=0)
        norm = None
        if config.get("use_qk_norm", True):
            parts = {"q_norm.weight": self.heads.parts["q_proj"], "k_norm.weight": self.heads.parts["k_proj"]}
            slices = [
                attention.read(name, [count * width], tp.part(count, width)) for name, (count, width) in parts.items()
            ]
            norm = SplitNorm(tp, slices, config["rms_norm_eps"])
        bias = "e_score_correction_bias" if config.get("use_routing_bias", True) else None
        experts = self.read_experts(weights, softmax=False, bias=bias)
        return Block(weights, self, self.read_attention(attention, norm), experts)
