"""A DFlash draft: a few Qwen3 layers that fill in a whole block of masked tokens in one pass.

The block is the latest token, then a mask for each draft token. It attends to itself in both directions, and to keys
and values that each layer makes straight from the main model's features of all earlier positions.
"""

import pickle
from dataclasses import replace

import torch
from torch import Tensor

from llm_service.models.decoder import Decoder, per_layer, require
from llm_service.models.drafts.base import DraftModel, open_draft
from llm_service.models.drafts.rotary import read_rotary
from llm_service.models.layers.attention import Attention, Heads, QueryKeyNorm, read_out, read_qkv
from llm_service.models.layers.batch import Batch
from llm_service.models.layers.feed_forward import Mlp
from llm_service.models.layers.state import Window
from llm_service.parallel.layout import ParallelLayout
from llm_service.parallel.shard import Shard, Sizes
from modeling.kernels.paged import rotate_and_store
from modeling.linear import Linear
from modeling.loading.checkpoint import Checkpoint, Config
from modeling.loading.quantised import Scheme
from modeling.loading.weights import Weights
from modeling.norms import RmsNorm
from protocol.errors import SetupError

_ARCHITECTURE = "DFlashDraftModel"
_FOLDER = "dflash/"  # where Xiaomi keeps the draft, inside its main model
_MASK_FILE = "mask_embedding.pt"
_KNOWN_KEYS = (  # of dflash_config; the last two concern only training
    "target_layer_ids mask_token_id block_size causal use_swa swa_window_size attention_sink_bias "
    "attention_value_scale backbone_rotary_base use_aux_hidden_state num_anchors loss_decay_gamma"
)


class DFlashLayer:
    def __init__(
        self, weights: Weights, config: Config, shard: Shard, heads: Heads, index: int, rotary: Tensor
    ) -> None:
        hidden = config["hidden_size"]
        eps = config["rms_norm_eps"]
        self.tp = shard.tp
        self.first_norm = RmsNorm(weights / "input_layernorm", hidden, eps)
        self.second_norm = RmsNorm(weights / "post_attention_layernorm", hidden, eps)
        self.mlp = Mlp(weights / "mlp", shard, hidden, config["intermediate_size"])

        source = weights / "self_attn"
        sinks = None
        if config.get("attention_sink_bias", config.get("add_swa_attention_sink_bias")):
            own = shard.tp.part(heads.num_queries)
            sinks = source.read("attention_sink_bias", [heads.num_queries], own, dtype=torch.float32)
        norm = QueryKeyNorm.read(source, shard, heads, eps)
        self.attention = Attention(
            shard,
            heads,
            read_qkv(source, shard, heads, hidden),
            read_out(source, shard, heads, hidden),
            rotary,
            window=_window(config, index),
            sinks=sinks,
            value_factor=config.get("attention_value_scale", 1.0),
            norm=norm,
        )
        self.is_causal = bool(config.get("is_causal", config.get("causal", _is_listed_as_sliding(config, index))))
        self.project_context = Linear(self.attention.qkv.matrix[self.attention.widths[0] :])
        self.key_norm = replace(norm, gains=norm.gains[shard.tp.share(heads.num_queries) :])

    def cache_context(self, features: Tensor, batch: Batch) -> None:
        attention = self.attention
        projected = self.project_context(features)
        self.key_norm(projected)
        k, v = projected.unflatten(1, (2, *attention.shapes[1])).unbind(1)
        no_queries = k[:, :0]
        turns = batch.turns(attention.frequencies)
        slots = batch.slots[attention.state.window]
        k_cache, v_cache = attention.state.tensors
        rotate_and_store(no_queries, k, v, turns, k_cache, v_cache, slots, v_factor=attention.value_factor)

    def __call__(self, x: Tensor | None, residual: Tensor, batch: Batch) -> Tensor:
        batch = replace(batch, sequences=replace(batch.sequences, is_causal=self.is_causal))
        x = self.first_norm(residual) if x is None else self.first_norm.add(x, residual)
        x = self.tp.sum(self.attention(x, batch))
        return self.tp.sum(self.mlp(self.second_norm.add(x, residual)))


class DFlash(DraftModel):
    def __init__(self, weights: Weights, config: Config, model: Decoder, num_guesses: int, mask: Tensor) -> None:
        """`mask` is the embedding of a token that is yet to be drafted."""
        self.num_guesses = num_guesses
        self.width = hidden = config["hidden_size"]
        self.embedding = model.embedding
        self.head = model.head
        self.mask = mask

        # The ids name layers' outputs. As in transformers, the last layer's is taken after the final norm.
        self.depths = [index + 1 for index in _target_layers(config, model.sizes.num_layers)]
        model.boundaries = self.boundaries = tuple(sorted(set(self.depths) - {model.sizes.num_layers}))

        count = config["num_attention_heads"]
        width = config.get("head_dim") or hidden // count
        require(config, v_head_dim=width)
        heads = Heads(count, config.get("num_key_value_heads") or count, width, width)
        shard = Shard(model.shard.tp, Scheme.of(config))
        sizes = Sizes(
            num_layers=config["num_hidden_layers"],
            hidden=hidden,
            vocab=model.sizes.vocab,
            context=model.sizes.context,
            heads=(count,),
            kv_heads=(heads.num_kv,),
            widths=(config["intermediate_size"],),
        )
        sizes.check(ParallelLayout(shard.tp.size), shard.scheme)

        self.join = Linear(shard.whole(weights / "fc", hidden, len(self.depths) * hidden, packed=False))
        self.context_norm = RmsNorm(weights / "hidden_norm", hidden, config["rms_norm_eps"])
        self.norm = RmsNorm(weights / "norm", hidden, config["rms_norm_eps"])
        frequencies, gain = read_rotary(config, width, weights.device, theta=config.get("backbone_rotary_base"))
        self.layers = [
            DFlashLayer(weights / "layers" / index, config, shard, heads, index, frequencies)
            for index in range(sizes.num_layers)
        ]
        for layer in self.layers:
            layer.attention.scale *= gain
        self.states = [layer.attention.state for layer in self.layers]

    @property
    def lookahead(self) -> int:
        return 0

    @property
    def margin(self) -> int:
        return 1 + self.num_guesses

    def features(self, hidden: Tensor, captured: list[Tensor]) -> Tensor:
        streams = dict(zip(self.boundaries, captured, strict=True))
        return self.context_norm(self.join(torch.cat([streams.get(depth, hidden) for depth in self.depths], -1)))

    def cache_context(self, features: Tensor, batch: Batch) -> None:
        for layer in self.layers:
            layer.cache_context(features, batch)

    def __call__(self, embeddings: Tensor, batch: Batch) -> Tensor:
        """[blocks, draft tokens, hidden], from the embedding of each block's first token."""
        masks = self.mask.expand(len(embeddings), self.num_guesses, -1)
        residual = torch.cat((embeddings[:, None], masks), 1).flatten(0, 1)
        x = None
        for layer in self.layers:
            x = layer(x, residual, batch)
        assert x is not None
        return self.norm.add(x, residual).unflatten(0, (len(embeddings), -1))[:, 1:]

    def choose(self, output: Tensor) -> Tensor:
        return self.head.logits(output).argmax(-1)


def load_dflash(checkpoint: Checkpoint, model: Decoder, num_guesses: int | None) -> DFlash:
    """None takes as many draft tokens as it was trained for."""
    is_nested = "dflash_config" not in checkpoint.config and checkpoint.has(f"{_FOLDER}config.json")
    folder = _FOLDER if is_nested else ""
    config = _flatten(checkpoint.json(f"{folder}config.json"), checkpoint.name)
    with open_draft(checkpoint, model, folder) as weights:
        _check_pairing(config, model)
        most = config["block_size"] - 1
        num_guesses = num_guesses or most
        if not 0 < num_guesses <= most:
            raise SetupError(f"This draft's block_size of {most + 1} allows --num-speculative-tokens {most} at most.")
        mask = _read_mask(checkpoint, folder + _MASK_FILE, config["mask_token_id"], model)
        return DFlash(weights, config, model, num_guesses, mask)


def _flatten(config: Config, name: str) -> Config:
    """With the keys of `dflash_config` at the top, and no nulls. Other variants would draft badly, and are refused."""
    own = config.get("dflash_config")
    if not isinstance(own, dict) or _ARCHITECTURE not in config.get("architectures", ()):
        raise SetupError(f"{name} is not a DFlash draft: its config must name {_ARCHITECTURE} and have dflash_config.")
    for key, value in own.items():
        if value is not None and key not in _KNOWN_KEYS.split():
            raise SetupError(f"The draft model sets dflash_config.{key}, which is not supported.")
    config = {key: value for part in (config, own) for key, value in part.items() if value is not None}
    require(config, hidden_act="silu", attention_bias=False, mlp_bias=False)
    require(config, use_aux_hidden_state=True, is_neox_style=True)
    return config


def _check_pairing(config: Config, model: Decoder) -> None:
    sizes = model.sizes
    for key, size in (("hidden_size", sizes.hidden), ("num_target_layers", sizes.num_layers)):
        if config.get(key, size) != size:
            raise SetupError(f"The draft is another model's: its {key} is {config[key]!r}, and this one needs {size}.")
    if config["mask_token_id"] not in range(sizes.vocab):
        raise SetupError(f"The draft model's mask_token_id is not among the main model's {sizes.vocab} tokens.")


def _target_layers(config: Config, num_layers: int) -> list[int]:
    """Unless they are listed: one for each of its own layers, spread from the second to the third last."""
    count = config["num_hidden_layers"]
    spread = [num_layers // 2] if count == 1 else [round(1 + k * (num_layers - 4) / (count - 1)) for k in range(count)]
    found = config.get("target_layer_ids", spread)
    if not isinstance(found, list) or not found or not all(index in range(num_layers) for index in found):
        raise SetupError(f"The draft model's target_layer_ids {found} do not fit a model of {num_layers} layers.")
    return found


def _is_listed_as_sliding(config: Config, index: int) -> bool:
    kind = per_layer(config, "layer_types", index) if "layer_types" in config else "full_attention"
    if kind not in ("full_attention", "sliding_attention"):
        raise SetupError(f"The draft model's layer_types has {kind!r}, which is not supported.")
    return kind == "sliding_attention"


def _window(config: Config, index: int) -> Window:
    all_slide = config.get("use_swa") and "sliding_attention" not in config.get("layer_types", ())
    if all_slide or _is_listed_as_sliding(config, index):
        return config.get("swa_window_size") or config["sliding_window"]
    return None


def _read_mask(checkpoint: Checkpoint, name: str, token_id: int, model: Decoder) -> Tensor:
    """The main model's embedding of that token, unless the draft brings its own."""
    like = model.embedding.rows
    path = checkpoint.find(name)
    if path is None:
        return model.embedding.embed(torch.tensor([token_id], device=like.device))[0]
    try:
        found = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError):
        raise SetupError(f"{name} of {checkpoint.name} is damaged, or holds more than tensors.") from None
    if isinstance(found, dict):
        found = found.get("embedding")
    if not isinstance(found, Tensor) or found.numel() != like.shape[1]:
        raise SetupError(f"{name} of {checkpoint.name} must hold one embedding of {like.shape[1]} numbers.")
    return found.flatten().to(like)
