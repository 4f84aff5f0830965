"""Qwen3.5's multi-token prediction: one full-attention layer, which shares the main embedding and head."""

import torch
from torch import Tensor

from llm_service.models.decoder import Block, require
from llm_service.models.drafts.base import Draft
from llm_service.models.layers.batch import Batch
from llm_service.models.qwen3_5 import Qwen35Decoder
from modeling.linear import Linear
from modeling.loading.checkpoint import Checkpoint
from modeling.loading.weights import Weights, open_weights
from protocol.errors import SetupError


class QwenMtp(Draft):
    chained = True

    def __init__(self, weights: Weights, model: Qwen35Decoder, num_guesses: int) -> None:
        self.num_guesses = num_guesses
        self.width = model.sizes.hidden
        self.embedding = model.embedding
        self.head = model.head
        self.token_norm = model.norm_at(weights / "pre_fc_norm_embedding")
        self.state_norm = model.norm_at(weights / "pre_fc_norm_hidden")
        self.join = Linear(model.shard.whole(weights / "fc", self.width, 2 * self.width, packed=False))
        layer = weights / "layers.0"
        attention = model.read_gated_attention(layer / "self_attn")
        self.block = Block(layer, model, attention, model.read_mlp(layer / "mlp"))
        self.norm = model.norm_at(weights / "norm")
        self.states = [attention.state]

    def features(self, hidden: Tensor, captured: list[Tensor]) -> Tensor:
        return hidden

    def __call__(self, guess: int, embeddings: Tensor, features: Tensor, batch: Batch) -> Tensor:
        residual = self.join(torch.cat((self.token_norm(embeddings), self.state_norm(features)), -1))
        return self.norm.add(self.block(None, residual, batch), residual)

    def choose(self, output: Tensor) -> Tensor:
        return self.head.logits(output).argmax(-1)


def has_qwen_mtp(checkpoint: Checkpoint, model: Qwen35Decoder) -> bool:
    with open_weights(checkpoint, model.device, model.embedding.rows.dtype, owns="$^") as weights:
        return weights.has("mtp.norm.weight", published=bool(model.config.get("mtp_num_hidden_layers")))


def load_qwen_mtp(checkpoint: Checkpoint, model: Qwen35Decoder, num_guesses: int) -> QwenMtp:
    if not has_qwen_mtp(checkpoint, model):
        raise SetupError(f"{checkpoint.name} has no MTP layer: fine-tuning and quantising often drop it.")
    require(model.config, mtp_num_hidden_layers=1, mtp_use_dedicated_embeddings=False)
    with open_weights(checkpoint, model.device, model.embedding.rows.dtype, owns=r"mtp\.") as weights:
        return QwenMtp(weights / "mtp", model, num_guesses)
