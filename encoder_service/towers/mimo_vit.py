"""MiMo-V2.5's vision transformer. A unit is a pair of frames, or a still image."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from encoder_service.towers.block import Attention, Block, Mlp, Norm
from encoder_service.towers.graphs import Stack
from encoder_service.towers.patches import Patcher, upload
from modeling.kernels.tower_attention import Packing
from modeling.linear import Linear
from modeling.loading.checkpoint import Checkpoint, Config
from modeling.loading.weights import Weights, open_weights
from modeling.matrix import Matrix
from modeling.norms import LayerNorm, RmsNorm
from modeling.rotary import frequencies
from processors.inputs import Pixels
from protocol.errors import SetupError

_EPS = 1e-6
_THETA = 10000.0
_COLUMN_ORDER = 1  # in `vit_window_attn_types`


class MimoVit:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        config = {"qk_channels": 64} | checkpoint.config["vision_config"]
        width = config["hidden_size"]
        size = config["patch_size"]
        depth = config["temporal_patch_size"]
        cell = config["spatial_merge_size"]
        limits = checkpoint.config["processor_config"]
        self.max_cost = max(limits["image_max_pixels"], limits["video_max_pixels"]) // size**2
        self.frequencies = frequencies(config["qk_channels"] // 2, _THETA, device)
        with open_weights(checkpoint, device, dtype, owns=r"visual\.") as weights:
            tower = weights / "visual"
            settings = checkpoint.json("preprocessor_config.json")
            self.patcher = Patcher(weights, settings, size, cell, depth=depth, resize=True)
            kernel = tower.read("patch_embed.proj.weight", [width, 3, depth, size, size])
            self.embed = Linear(Matrix("plain", kernel.transpose(1, 2).flatten(1)))
            blocks = (_block(tower / "blocks" / i, config, i) for i in range(config["depth"]))
            self.stack = Stack([block.in_fp8() if checkpoint.options.vision_fp8 else block for block in blocks], device)
            self.norm = _merger_norm(tower / "merger.ln_q", config)
            merged = width * cell**2
            self.merger = Mlp.read_projector(
                tower / "merger.mlp", merged, merged, config["out_hidden_size"], bias=False
            )

    def blank(self, cost: int) -> Pixels:
        return self.patcher.blank(cost, self.patcher.depth)

    def __call__(self, batch: Sequence[Pixels]) -> Sequence[Tensor]:
        grids = [self.patcher.grid(pixels)[1:] for pixels in batch]
        lengths = [rows * columns for rows, columns in grids]
        cell = self.patcher.cell
        x = self.embed(self.patcher(batch))

        coordinates = np.concatenate([self.patcher.coordinates(*grid) for grid in grids])
        angles = (upload(coordinates, x.device)[:, :, None] * self.frequencies).flatten(1)
        # Column order transposes the cells, but not the patches inside one.
        order = [
            np.arange(end - rows * columns, end, dtype=np.int32).reshape(rows // cell, -1, cell**2).swapaxes(0, 1)
            for (rows, columns), end in zip(grids, accumulate(lengths), strict=True)
        ]
        packing = Packing.of(lengths, x.device, upload(np.concatenate(order, axis=None), x.device))

        x = self.norm(self.stack(x, packing, torch.cat((angles.cos(), angles.sin()), 1)))
        return self.merger(x.view(len(x) // cell**2, -1)).split([length // cell**2 for length in lengths])


def _block(weights: Weights, config: Config, index: int) -> Block:
    width = config["hidden_size"]
    num_heads = config["num_heads"]
    head_size = config["qk_channels"]
    qkv = Linear.read(
        weights / "attn.qkv", (num_heads + 2 * config["num_key_value_heads"]) * head_size, width, bias=True
    )
    out = Linear.read(weights / "attn.proj", width, num_heads * head_size, bias=True)
    if index in config["fullatt_block_indexes"]:
        attention = Attention(qkv, out, num_heads)
    else:
        window = config["visual_token_window_size"]
        reordered = config["vit_window_attn_types"][index] == _COLUMN_ORDER
        sinks = weights.read("attn.sinks", [num_heads], dtype=torch.float32) if config.get("use_sink") else None
        attention = Attention(qkv, out, num_heads, window, window, sinks, reordered)
    mlp = Mlp.read_gated(weights / "mlp", width, config["intermediate_size"], bias=True)
    return Block(RmsNorm(weights / "norm1", width, _EPS), attention, RmsNorm(weights / "norm2", width, _EPS), mlp)


def _merger_norm(weights: Weights, config: Config) -> Norm:
    """Public implementations disagree, and the weights fit both. The publisher's is the default."""
    kind = config.get("merger_norm", "layer_norm")
    if kind == "layer_norm":
        return LayerNorm(weights, config["hidden_size"], _EPS, bias=False)
    if kind == "rms_norm":
        return RmsNorm(weights, config["hidden_size"], _EPS)
    raise SetupError(f"vision_config.merger_norm must be layer_norm or rms_norm, not {kind!r}.")
