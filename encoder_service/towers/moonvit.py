"""Kimi K2.5's MoonViT and its projector. A unit is an image, or a chunk of a few frames."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from encoder_service.towers.block import Attention, Block, Mlp
from encoder_service.towers.dense import gelu_tanh
from encoder_service.towers.graphs import Stack
from encoder_service.towers.patches import Patcher, read_projection, upload
from modeling.kernels.tower_attention import Packing
from modeling.linear import Linear
from modeling.loading.checkpoint import Checkpoint, Config
from modeling.loading.kimi_dialects import media_settings
from modeling.loading.weights import Weights, open_weights
from modeling.matrix import Matrix
from modeling.norms import LayerNorm
from modeling.rotary import frequencies, turns
from processors.inputs import Pixels

_EPS = 1e-5
_THETA = 10000.0


class MoonVit:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        config = checkpoint.config["vision_config"]
        settings = media_settings(checkpoint)
        width = config["vt_hidden_size"]
        size = config["patch_size"]
        cell = config["merge_kernel_size"][0]
        max_frames = settings["temporal_merge_kernel_size"]
        # Padding to whole cells can take a thin frame well past its budget.
        self.max_cost = max(settings["in_patch_limit"], max_frames * settings["in_patch_limit_each_frame"]) * 4 // 3
        self.frequencies = frequencies(width // config["vt_num_attention_heads"] // 2, _THETA, device)
        cos, sin = turns(torch.arange(max_frames, device=device), frequencies(width, _THETA, device)).chunk(2, 1)
        self.times = torch.cat((sin, cos), 1)
        with open_weights(checkpoint, device, dtype, owns=r"(vision_tower|mm_projector)\.") as weights:
            tower = weights / "vision_tower"
            projector = weights / "mm_projector"
            self.patcher = Patcher(weights, settings, size, cell)
            self.embed = read_projection(tower / "patch_embed.proj", width, size)
            shape = config["init_pos_emb_height"], config["init_pos_emb_width"], width
            self.table = tower.read("patch_embed.pos_emb.weight", shape, dtype=torch.float32)
            self.identities = [torch.eye(side, device=device)[None, None] for side in shape[:2]]
            depth = config["vt_num_hidden_layers"]
            self.stack = Stack([_block(tower / "encoder.blocks" / i, config) for i in range(depth)], device)
            self.norm = LayerNorm(tower / "encoder.final_layernorm", width, _EPS)
            self.pre_norm = LayerNorm(projector / "pre_norm", width, config.get("projector_ln_eps", _EPS))
            merged = width * cell**2
            self.projector = Mlp.read_projector(
                projector / "proj", merged, merged, config["text_hidden_size"], bias=True
            )

    def blank(self, cost: int) -> Pixels:
        return self.patcher.blank(cost)

    def __call__(self, batch: Sequence[Pixels]) -> Sequence[Tensor]:
        grids = [self.patcher.grid(pixels) for pixels in batch]
        merged = self.patcher.cell**2
        lengths = [frames * rows * columns for frames, rows, columns in grids]
        x = self.embed(self.patcher(batch))
        for unit, (frames, rows, columns) in zip(x.split(lengths), grids, strict=True):
            positions = self._positions(rows, columns)
            unit.view(frames, *positions.shape).add_(positions + self.times[:frames, None] if frames > 1 else positions)

        coordinates = np.concatenate([np.tile(self.patcher.coordinates(*grid[1:]), (grid[0], 1)) for grid in grids])
        # Pairs of channels turn by the column and by the row alternately.
        angles = (upload(coordinates[:, ::-1], x.device)[:, None] * self.frequencies[:, None]).flatten(1)
        x = self.stack(x, Packing.of(lengths, x.device), torch.cat((angles.cos(), angles.sin()), 1))

        x = self.norm(x)
        if any(frames > 1 for frames, _, _ in grids):
            units = zip(x.split(lengths), grids, strict=True)
            x = torch.cat([unit.unflatten(0, (grid[0], -1)).mean(0) for unit, grid in units])
        x = self.pre_norm(x)
        counts = [rows * columns // merged for _, rows, columns in grids]
        return self.projector(x.view(len(x) // merged, -1)).split(counts)

    def _positions(self, rows: int, columns: int) -> Tensor:
        """The table resized bicubically, as one product an axis: torch's own resize is slow over so many channels."""
        down, across = (
            F.interpolate(identity, (new, identity.shape[-1]), mode="bicubic")[0, 0]
            for identity, new in zip(self.identities, (rows, columns), strict=True)
        )
        return self.patcher.by_cell(across @ torch.tensordot(down, self.table, 1))


def _block(weights: Weights, config: Config) -> Block:
    width = config["vt_hidden_size"]
    num_heads = config["vt_num_attention_heads"]
    # Stored for a rotary that turns neighbours. Listing each head's even channels first, in queries and keys alike,
    # gives the same scores with the rotary that turns halves.
    rows = torch.arange(2 * width).view(2 * num_heads, -1, 2).mT.flatten()
    rows = torch.cat((rows, torch.arange(2 * width, 3 * width))).to(weights.device)
    matrix = Matrix("plain", weights.read("wqkv.weight", [3 * width, width])[rows])
    qkv = Linear(matrix, weights.read("wqkv.bias", [3 * width])[rows])
    return Block(
        LayerNorm(weights / "norm0", width, _EPS),
        Attention(qkv, Linear.read(weights / "wo", width, width, bias=True), num_heads),
        LayerNorm(weights / "norm1", width, _EPS),
        Mlp.read(weights / "mlp", width, config["vt_intermediate_size"], gelu_tanh, ("fc0", "fc1")),
    )
