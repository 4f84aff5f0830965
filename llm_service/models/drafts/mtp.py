"""MiMo's multi-token prediction: sliding layers with a dense MLP, which share the main embedding and head."""

from itertools import count

import torch
from torch import Tensor

from llm_service.models.decoder import Block, Decoder
from llm_service.models.drafts.base import Draft
from llm_service.models.drafts.qwen_mtp import load_qwen_mtp
from llm_service.models.layers.batch import Batch
from llm_service.models.layers.feed_forward import Mlp
from llm_service.models.mimo import MimoDecoder
from llm_service.models.qwen3_5 import Qwen35Decoder
from modeling.linear import Linear
from modeling.loading.checkpoint import Checkpoint
from modeling.loading.weights import Weights, open_weights
from protocol.errors import SetupError

_PUBLISHED_LAYERS = 3


class MtpLayer:
    def __init__(self, weights: Weights, model: MimoDecoder) -> None:
        hidden = model.sizes.hidden
        self.token_norm = model.norm_at(weights / "enorm")
        self.state_norm = model.norm_at(weights / "hnorm")
        self.join = Linear(model.shard.whole(weights / "eh_proj", hidden, 2 * hidden, packed=False))
        attention = model.read_attention(weights / "self_attn", sliding=True)
        mlp = Mlp(weights / "mlp", model.shard, hidden, model.config["intermediate_size"])
        self.block = Block(weights, model, attention, mlp, "pre_mlp_layernorm")
        self.norm = model.norm_at(weights / "final_layernorm")

    def __call__(self, embeddings: Tensor, features: Tensor, batch: Batch) -> Tensor:
        residual = self.join(torch.cat((self.token_norm(embeddings), self.state_norm(features)), -1))
        return self.norm.add(self.block(None, residual, batch), residual)


class Mtp(Draft):
    chained = False

    def __init__(
        self, weights: Weights, model: MimoDecoder, num_guesses: int | None, *, before_norm: bool = False
    ) -> None:
        layers = weights / "model" / "mtp" / "layers"
        found = next(k for k in count() if not layers.has(f"{k}.enorm.weight", published=k < _PUBLISHED_LAYERS))
        num_guesses = found if num_guesses is None else num_guesses
        if num_guesses > found:
            raise SetupError(f"This checkpoint has {found} MTP layers, too few for {num_guesses} speculative tokens.")
        for unused in range(num_guesses, found):
            (layers / unused).skip("")
        self.layers = [MtpLayer(layers / index, model) for index in range(num_guesses)]
        self.num_guesses = num_guesses
        self.width = model.sizes.hidden
        self.embedding = model.embedding
        self.head = model.head
        self.states = [layer.block.attention.state for layer in self.layers]
        model.boundaries = (model.sizes.num_layers,) if before_norm else ()

    def features(self, hidden: Tensor, captured: list[Tensor]) -> Tensor:
        return captured[0] if captured else hidden

    def __call__(self, guess: int, embeddings: Tensor, features: Tensor, batch: Batch) -> Tensor:
        return self.layers[guess](embeddings, features, batch)

    def choose(self, output: Tensor) -> Tensor:
        return self.head.logits(output).argmax(-1)


def load_mtp(checkpoint: Checkpoint, model: Decoder, num_guesses: int | None, *, before_norm: bool = False) -> Draft:
    """MiMo has a layer for each draft token, and None takes them all. Qwen3.5's one layer makes any number."""
    if isinstance(model, Qwen35Decoder):
        if before_norm:
            raise SetupError("--mtp-state before_norm is only for MiMo.")
        return load_qwen_mtp(checkpoint, model, num_guesses or 1)
    if not isinstance(model, MimoDecoder):
        raise SetupError("--speculative mtp needs a MiMo model, or Qwen3.5. Others need a --draft-model.")
    dtype = model.embedding.rows.dtype
    file = "model_mtp.safetensors"
    with open_weights(checkpoint, model.device, dtype, owns=r"model\.mtp\.", unlisted=file) as weights:
        return Mtp(weights, model, num_guesses, before_norm=before_norm)
