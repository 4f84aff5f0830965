"""Kimi K2.5's language model: latent attention (MLA), routed experts beside a shared one."""

import math
from functools import cached_property

import torch
from torch import Tensor

from llm_service.models.decoder import Block, Decoder, require, rope_settings
from llm_service.models.layers.feed_forward import Experts, Mlp, Routing
from llm_service.models.layers.latent_attention import LatentAttention
from llm_service.parallel.shard import Sizes
from modeling.loading.checkpoint import Config
from modeling.loading.weights import Weights
from modeling.rotary import frequencies, yarn


class KimiDecoder(Decoder):
    owns = r"(?!(vision_tower|mm_projector)\.)"

    @staticmethod
    def read_sizes(config: Config) -> Sizes:
        text = config["text_config"]
        require(text, n_group=1, moe_layer_freq=1, scoring_func="sigmoid", rope_interleave=True)
        return Sizes(
            num_layers=text["num_hidden_layers"],
            hidden=text["hidden_size"],
            vocab=text["vocab_size"],
            context=text["max_position_embeddings"],
            heads=(text["num_attention_heads"],),
            kv_heads=(),
            widths=(text["intermediate_size"], text["moe_intermediate_size"] * (text.get("n_shared_experts") or 0)),
            num_experts=text["n_routed_experts"],
            expert_width=text["moe_intermediate_size"],
        )

    def locate(self, weights: Weights) -> tuple[Weights, Weights, Weights]:
        root = weights / "language_model"
        return root / "model", root / "model" / "layers", root / "lm_head"

    @cached_property
    def rotary(self) -> tuple[Tensor, float]:
        """The frequencies, and the factor on attention scores that goes with them."""
        rope = rope_settings(self.config, "yarn")
        width = self.config["qk_rope_head_dim"]
        if rope["type"] == "default":
            return frequencies(width, rope["rope_theta"], self.device), 1.0
        require(rope, mscale=rope.get("mscale_all_dim"))
        return yarn(width, rope, self.device), (1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])) ** 2

    def read_block(self, weights: Weights, index: int) -> Block:
        config = self.config
        shard = self.shard
        hidden = self.sizes.hidden
        mlp = weights / "mlp"
        attention = LatentAttention(weights / "self_attn", shard, config, *self.rotary)
        packed = shard.scheme.format != "int4"  # the INT4 release packs the routed experts alone
        if index < config["first_k_dense_replace"]:
            return Block(weights, self, attention, Mlp(mlp, shard, hidden, config["intermediate_size"], packed=packed))
        width = config["moe_intermediate_size"]
        shared = None
        if config.get("n_shared_experts"):
            shared = Mlp(mlp / "shared_experts", shard, hidden, width * config["n_shared_experts"], packed=packed)
        routing = Routing(
            config["num_experts_per_tok"],
            normalise=config["norm_topk_prob"],
            factor=config["routed_scaling_factor"],
            gate_dtype=torch.bfloat16,
        )
        return Block(weights, self, attention, Experts(mlp, shard, self.sizes, routing, shared=shared))
