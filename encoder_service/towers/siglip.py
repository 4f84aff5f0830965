"""SmolVLM2's SigLIP tower and its connector. A unit is one square tile."""

from collections.abc import Sequence

import torch
from torch import Tensor

from encoder_service.towers.block import Attention, Block, Mlp, read_qkv
from encoder_service.towers.dense import gelu_tanh
from encoder_service.towers.graphs import Stack
from encoder_service.towers.patches import Patcher, read_projection
from modeling.kernels.tower_attention import Packing
from modeling.linear import Linear
from modeling.loading.checkpoint import Checkpoint, Config
from modeling.loading.weights import Weights, open_weights
from modeling.norms import LayerNorm
from processors.inputs import Pixels
from protocol.errors import SetupError

# A published config leaves out whatever equals these.
_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}


class Siglip:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        config = _DEFAULTS | checkpoint.config["vision_config"]
        if config["hidden_act"] != "gelu_pytorch_tanh":
            raise SetupError(
                f"vision_config.hidden_act is {config['hidden_act']}; only gelu_pytorch_tanh is supported."
            )
        width = config["hidden_size"]
        size = config["patch_size"]
        cell = checkpoint.config.get("scale_factor", 2)
        side = config["image_size"] // size
        self.max_cost = side * side
        with open_weights(checkpoint, device, dtype, owns=r"model\.(vision_model|connector)\.") as weights:
            tower = weights / "model.vision_model"
            self.patcher = Patcher(weights, checkpoint.json("preprocessor_config.json"), size, cell)
            self.embed = read_projection(tower / "embeddings.patch_embedding", width, size)
            table = tower.read("embeddings.position_embedding.weight", [side * side, width])
            self.positions = table[self.patcher.coordinates(side, side) @ (side, 1)]
            depth = config["num_hidden_layers"]
            self.stack = Stack([_block(tower / "encoder.layers" / i, config) for i in range(depth)], device)
            self.norm = LayerNorm(tower / "post_layernorm", width, config["layer_norm_eps"])
            hidden = checkpoint.config["text_config"].get("hidden_size", 4096)
            self.connector = Linear.read(weights / "model.connector.modality_projection.proj", hidden, width * cell**2)

    def blank(self, cost: int) -> Pixels:
        return self.patcher.blank(self.max_cost)

    def __call__(self, batch: Sequence[Pixels]) -> Sequence[Tensor]:
        x = self.embed(self.patcher(batch))
        x.view(len(batch), *self.positions.shape).add_(self.positions)
        x = self.norm(self.stack(x, Packing.of([self.max_cost] * len(batch), x.device)))
        return self.connector(x.view(-1, self.connector.matrix.num_inputs)).chunk(len(batch))


def _block(weights: Weights, config: Config) -> Block:
    width = config["hidden_size"]
    eps = config["layer_norm_eps"]
    qkv = read_qkv(weights / "self_attn", width, width)
    out = Linear.read(weights / "self_attn.out_proj", width, width, bias=True)
    return Block(
        LayerNorm(weights / "layer_norm1", width, eps),
        Attention(qkv, out, config["num_attention_heads"]),
        LayerNorm(weights / "layer_norm2", width, eps),
        Mlp.read(weights / "mlp", width, config["intermediate_size"], gelu_tanh),
    )
