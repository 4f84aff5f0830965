"""Kimi K2.5's language model: latent attention (MLA), routed experts beside a shared one."""

import math
from functools import cached_property

import torch
from torch import Tensor

from llm_service.models.decoder import Block, Decoder, require, rope_settings
from llm_service.models.layers.batch import Batch
from llm_service.models.layers.feed_forward import Experts, Mlp, Routing
from llm_service.models.layers.state import PagedState
from llm_service.parallel.shard import Shard, Sizes
from modeling.kernels.paged import Sequences, latent_attention, paged_attention, rotate_and_store_latent
from modeling.linear import Linear
from modeling.loading.checkpoint import Config
from modeling.loading.weights import Weights
from modeling.matrix import join_rows
from modeling.norms import RmsNorm
from modeling.rotary import frequencies, yarn

_LATENT_EPS = 1e-6  # the publisher's code ignores rms_norm_eps for the two inner norms
_MOST_EXPANDED = 4  # cached positions for each new token of a prefill; this bounds the memory of keys and values


class LatentAttention:
    """Only [latent | rotated key] is cached, the same on every rank."""

    leaves_own_gap = True

    def __init__(self, weights: Weights, shard: Shard, config: Config, frequencies: Tensor, gain: float) -> None:
        hidden, num_heads = config["hidden_size"], config["num_attention_heads"]
        query_rank, rank = config["q_lora_rank"], config["kv_lora_rank"]
        plain, rotary, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
        self.ranks, self.query_widths = [query_rank, rank + rotary], [plain, rotary]
        self.frequencies, self.scale = frequencies, gain * (plain + rotary) ** -0.5
        names = ("q_a_proj", "kv_a_proj_with_mqa")
        downs = [
            shard.whole(weights / name, n, hidden, packed=False) for name, n in zip(names, self.ranks, strict=True)
        ]
        self.down = Linear(join_rows(downs))
        self.query_norm = RmsNorm(weights / "q_a_layernorm", query_rank, _LATENT_EPS)
        self.latent_norm = weights.read("kv_a_layernorm.weight", [rank])
        self.query = Linear(shard.outputs(weights / "q_b_proj", num_heads, plain + rotary, query_rank, packed=False))
        up = shard.outputs(weights / "kv_b_proj", num_heads, plain + value, rank, packed=False).dense(weights.dtype)
        self.key_up, self.value_up = up.view(-1, plain + value, rank).split([plain, value], 1)
        self.out = Linear(shard.inputs(weights / "o_proj", hidden, num_heads * value, packed=False))
        self.state = PagedState(None, slice(0, 1), 1, (rank + rotary,))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        (cache,), (scale, _), turns = self.state.tensors, self.state.scales, batch.turns(self.frequencies)
        query, latent = self.down(x).split(self.ranks, -1)
        query = self.query(self.query_norm(query)).view(len(x), len(self.key_up), -1)
        rotary = query[..., self.query_widths[0] :]
        rotate_and_store_latent(
            rotary, latent, self.latent_norm, _LATENT_EPS, turns, cache, batch.slots[None], 1 / scale
        )
        return self.out(batch.across_tokens(self._read_cache, query).flatten(1))

    def _read_cache(self, batch: Batch, query: Tensor) -> Tensor:
        table, sequences, count = batch.tables[None], batch.sequences, batch.sequences.num_single
        num_short = sequences.extents[0].first_token if sequences.extents else count
        if not 0 < table[count:].numel() * self.state.tensors[0].shape[1] <= _MOST_EXPANDED * (len(query) - num_short):
            return self._absorbed(query, table, sequences)
        single, longer = sequences.split()
        mixed = self._expanded(query, table[count:], longer)
        if count:
            mixed[:num_short] = self._absorbed(query[:num_short], table[:count], single)
        return mixed

    def _absorbed(self, query: Tensor, table: Tensor, sequences: Sequences) -> Tensor:
        """Takes the queries into the latent space, so that all heads read the cache as it is."""
        (cache,), (scale, _), (plain, rotary) = (
            self.state.tensors,
            self.state.scales,
            query.split(self.query_widths, -1),
        )
        absorbed = _per_head(plain, self.key_up)
        mixed = latent_attention(absorbed, rotary, cache, table, sequences, self.scale * scale, scale)
        return _per_head(mixed, self.value_up.mT)

    def _expanded(self, query: Tensor, table: Tensor, sequences: Sequences) -> Tensor:
        """Makes every head's keys and values, with which attention takes under a third of the arithmetic."""
        (cache,), (scale, _), (plain, rotary) = self.state.tensors, self.state.scales, self.query_widths
        rows = cache.index_select(0, table.flatten()).flatten(0, 1).to(query.dtype).expand(-1, query.shape[1], -1)
        latent, keys = rows[..., :-rotary], query.new_empty(len(rows), *query.shape[1:])
        _per_head(latent, self.key_up.mT, keys[..., :plain])
        keys[..., plain:] = rows[..., -rotary:]
        keys, values = (part.unflatten(0, (table.numel(), -1)) for part in (keys, _per_head(latent, self.value_up.mT)))
        in_order = torch.arange(table.numel(), dtype=table.dtype, device=table.device).view_as(table)
        return paged_attention(query, keys, values, in_order, sequences, self.scale * scale, out_factor=scale)


def _per_head(x: Tensor, matrices: Tensor, out: Tensor | None = None) -> Tensor:
    """[tokens, heads, in] times [heads, in, out], written straight into token order."""
    out = x.new_empty(*x.shape[:2], matrices.shape[2]) if out is None else out
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
    return out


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
        rope, width = rope_settings(self.config, "yarn"), self.config["qk_rope_head_dim"]
        if rope["type"] == "default":
            return frequencies(width, rope["rope_theta"], self.device), 1.0
        require(rope, mscale=rope.get("mscale_all_dim"))
        return yarn(width, rope, self.device), (1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])) ** 2

    def read_block(self, weights: Weights, index: int) -> Block:
        config, shard, hidden, mlp = self.config, self.shard, self.sizes.hidden, weights / "mlp"
        attention = LatentAttention(weights / "self_attn", shard, config, *self.rotary)
        packed = shard.scheme.format != "int4"  # the INT4 release packs the routed experts alone
        if index < config["first_k_dense_replace"]:
            return Block(weights, self, attention, Mlp(mlp, shard, hidden, config["intermediate_size"], packed=packed))
        width, shared = config["moe_intermediate_size"], None
        if config.get("n_shared_experts"):
            shared = Mlp(mlp / "shared_experts", shard, hidden, width * config["n_shared_experts"], packed=packed)
        routing = Routing(
            config["num_experts_per_tok"],
            normalise=config["norm_topk_prob"],
            factor=config["routed_scaling_factor"],
        )
        return Block(weights, self, attention, Experts(mlp, shard, self.sizes, routing, shared=shared))
