"""An EAGLE3 draft: one Llama layer, fed with the main model's stream at three depths, over a smaller vocabulary."""

from dataclasses import replace

import torch
from torch import Tensor

from llm_service.models.decoder import Decoder, Vocabulary, require
from llm_service.models.drafts.base import Draft, open_draft
from llm_service.models.drafts.rotary import read_rotary
from llm_service.models.layers.attention import Attention, Heads, read_out, read_qkv
from llm_service.models.layers.batch import Batch
from llm_service.models.layers.feed_forward import Mlp
from llm_service.parallel.layout import ParallelLayout
from llm_service.parallel.shard import Shard, Sizes
from modeling.linear import Linear
from modeling.loading.checkpoint import Checkpoint, Config
from modeling.loading.quantised import Scheme
from modeling.loading.weights import Weights
from modeling.norms import RmsNorm
from protocol.errors import SetupError

_IDS = "eagle_aux_hidden_state_layer_ids"


class Eagle3(Draft):
    chained = True

    def __init__(self, weights: Weights, config: Config, model: Decoder, num_guesses: int) -> None:
        config = config.get("eagle_config", {}) | config.get("transformer_layer_config", {}) | config
        require(config, num_hidden_layers=1, hidden_act="silu", attention_bias=False, mlp_bias=False)
        require(config, norm_before_fc=False, fc_norm=False, norm_output=False, use_aux_hidden_state=True)
        self.num_guesses = num_guesses
        self.width = config["hidden_size"]
        self.tp = model.shard.tp
        model.boundaries = _boundaries(config, model.sizes.num_layers)
        shard = Shard(self.tp, Scheme.of(config))
        hidden = self.width
        target = model.sizes
        count = config["num_attention_heads"]
        vocab = config.get("draft_vocab_size") or target.vocab
        width = config.get("head_dim") or hidden // count
        heads = Heads(count, config.get("num_key_value_heads") or count, width, width)
        sizes = Sizes(1, hidden, vocab, target.context, (count,), (heads.num_kv,), (config["intermediate_size"],))
        sizes.check(ParallelLayout(self.tp.size), shard.scheme)

        layer = weights / ("midlayer" if weights.has("midlayer.hidden_norm.weight", published=True) else "layers.0")
        self.join = Linear(shard.whole(weights / "fc", hidden, len(model.boundaries) * target.hidden, packed=False))
        self.token_norm, self.state_norm, self.second_norm, self.norm = (
            RmsNorm(place, hidden, config["rms_norm_eps"])
            for place in (
                layer / "input_layernorm",
                layer / "hidden_norm",
                layer / "post_attention_layernorm",
                weights / "norm",
            )
        )
        self.norm_before_residual = config.get("norm_before_residual", False)
        qkv = read_qkv(layer / "self_attn", shard, heads, 2 * hidden)
        out = read_out(layer / "self_attn", shard, heads, hidden)
        frequencies, gain = read_rotary(config, width, weights.device)
        self.attention = Attention(shard, heads, qkv, out, frequencies)
        self.attention.scale *= gain
        self.mlp = Mlp(layer / "mlp", shard, hidden, config["intermediate_size"])
        self.states = [self.attention.state]
        self.head = Vocabulary(weights / "lm_head", self.tp, sizes)
        self.embedding = model.embedding
        if weights.has("embed_tokens.weight", published=False) or hidden != target.hidden:
            self.embedding = Vocabulary(weights / "embed_tokens", self.tp, replace(target, hidden=hidden))
        self.target_ids = torch.arange(vocab, device=weights.device)
        weights.discard("t2d")
        if weights.has("d2t", published=False) or (vocab != target.vocab and weights.has("fc.weight", published=False)):
            self.target_ids += weights.read("d2t", [vocab], stored=weights.stored_dtype("d2t", published=torch.int64))
        if not 0 <= self.target_ids.min() <= self.target_ids.max() < target.vocab:
            raise SetupError(f"The draft model's d2t names tokens outside the main model's {target.vocab}.")

    def features(self, hidden: Tensor, captured: list[Tensor]) -> Tensor:
        return self.join(torch.cat(captured, -1))

    def __call__(self, guess: int, embeddings: Tensor, features: Tensor, batch: Batch) -> Tensor:
        normed = self.state_norm(features)
        residual = normed if self.norm_before_residual else features.clone()
        x = self.tp.sum(self.attention(torch.cat((self.token_norm(embeddings), normed), -1), batch))
        x = self.tp.sum(self.mlp(self.second_norm.add(x, residual)))
        return residual.add_(x)

    def choose(self, output: Tensor) -> Tensor:
        return self.target_ids[self.head.logits(self.norm(output)).argmax(-1)]


def load_eagle3(checkpoint: Checkpoint, model: Decoder, num_guesses: int) -> Eagle3:
    if not any("eagle3" in name.lower() for name in checkpoint.config.get("architectures") or ()):
        raise SetupError(f"{checkpoint.name} is not an EAGLE3 draft, such as LlamaForCausalLMEagle3.")
    with open_draft(checkpoint, model) as weights:
        return Eagle3(weights, checkpoint.config, model, num_guesses)


def _boundaries(config: Config, num_layers: int) -> tuple[int, ...]:
    """Under `eagle_config` the ids name layers' outputs; at the top level, their inputs."""
    outputs = config.get("eagle_config", {}).get(_IDS)
    found = [index + 1 for index in outputs] if outputs else config.get(_IDS) or [2, num_layers // 2, num_layers - 3]
    if len(set(found)) < len(found) or not 0 <= min(found) <= max(found) <= num_layers:
        raise SetupError(f"The draft model reads layers {found}, which do not fit a model of {num_layers}. Set {_IDS}.")
    return tuple(sorted(found))
