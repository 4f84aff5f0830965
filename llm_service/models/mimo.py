"""MiMo-V2: sliding and full attention with sinks, keys wider than values, routed experts."""

from functools import cached_property

import torch
from torch import Tensor

from llm_service.models.decoder import Block, Decoder, per_layer, require, rope_settings
from llm_service.models.layers.attention import Attention, Heads, read_out
from llm_service.models.layers.feed_forward import Experts, Mlp, Routing
from llm_service.models.layers.mimo_qkv import read_mimo_qkv
from llm_service.parallel.shard import Sizes
from modeling.loading.checkpoint import Config
from modeling.loading.weights import Weights
from modeling.rotary import frequencies


def _heads(config: Config, sliding: bool) -> Heads:
    keys = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
    return Heads(*((sliding and config.get(f"swa_{key}")) or config[key] for key in keys))


class MimoDecoder(Decoder):
    owns = r"(?!(visual|audio_encoder|speech_embeddings|model\.mtp)\.)"
    eps_key = "layernorm_epsilon"

    @staticmethod
    def read_sizes(config: Config) -> Sizes:
        require(config, n_group=1, n_shared_experts=0, scoring_func="sigmoid")
        kinds = [_heads(config, sliding) for sliding in (False, True)]
        return Sizes(
            num_layers=config["num_hidden_layers"],
            hidden=config["hidden_size"],
            vocab=config["vocab_size"],
            context=config.get("context_len") or config["max_position_embeddings"],
            heads=tuple(kind.num_queries for kind in kinds),
            kv_heads=tuple(kind.num_kv for kind in kinds),
            widths=(config["intermediate_size"],),
            num_experts=config["n_routed_experts"],
            expert_width=config["moe_intermediate_size"],
        )

    @cached_property
    def frequencies(self) -> dict[bool, Tensor]:
        config = self.config
        rope = rope_settings(self.config)
        thetas = {False: rope["rope_theta"], True: config["swa_rope_theta"]}
        widths = {kind: int(_heads(config, kind).key_width * rope["partial_rotary_factor"]) for kind in thetas}
        return {kind: frequencies(widths[kind], theta, self.device) for kind, theta in thetas.items()}

    def read_block(self, weights: Weights, index: int) -> Block:
        config = self.config
        shard = self.shard
        hidden = self.sizes.hidden
        sliding = bool(per_layer(config, "hybrid_layer_pattern", index))
        attention = self.read_attention(weights / "self_attn", sliding=sliding)
        if not per_layer(config, "moe_layer_freq", index):
            return Block(weights, self, attention, Mlp(weights / "mlp", shard, hidden, config["intermediate_size"]))
        routing = Routing(
            config["num_experts_per_tok"],
            normalise=config["norm_topk_prob"],
            factor=config.get("routed_scaling_factor") or 1.0,
        )
        return Block(weights, self, attention, Experts(weights / "mlp", shard, self.sizes, routing))

    def read_attention(self, weights: Weights, *, sliding: bool) -> Attention:
        config = self.config
        shard = self.shard
        hidden = self.sizes.hidden
        heads = _heads(config, sliding)
        sinks = None
        if config.get("add_swa_attention_sink_bias" if sliding else "add_full_attention_sink_bias"):
            own = shard.tp.part(heads.num_queries)
            sinks = weights.read("attention_sink_bias", [heads.num_queries], own, dtype=torch.float32)
        return Attention(
            shard,
            heads,
            read_mimo_qkv(weights, shard, heads, config),
            read_out(weights, shard, heads, hidden, packed=False),
            self.frequencies[sliding],
            window=(config.get("sliding_window_size") or config["sliding_window"]) if sliding else None,
            sinks=sinks,
            value_factor=config.get("attention_value_scale") or 1.0,
        )
