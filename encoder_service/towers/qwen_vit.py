"""The vision transformers of Qwen2.5-VL, and of Qwen3-VL and Qwen3.5. A unit is a pair of frames, or a still image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from math import isqrt

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from encoder_service.towers.block import Attention, Block, Mlp, Norm
from encoder_service.towers.dense import gelu_tanh
from encoder_service.towers.graphs import Stack
from encoder_service.towers.patches import Patcher, upload
from modeling.kernels.activation import silu_gate
from modeling.kernels.tower_attention import Packing
from modeling.linear import Linear
from modeling.loading.checkpoint import Checkpoint
from modeling.loading.qwen_dialects import read_media_settings
from modeling.loading.weights import Weights, open_weights
from modeling.matrix import Matrix
from modeling.norms import LayerNorm, RmsNorm
from modeling.rotary import frequencies
from processors.inputs import Pixels
from protocol.errors import SetupError

_EPS = 1e-6
_THETA = 10000.0
_ALIGNMENT = 64  # Qwen2.5-VL's MLP is 3420 wide, and fast products need rows of whole 16 bytes


class QwenVit:
    """What the towers share: patches of two frames, and a rotary embedding by row and column."""

    def __init__(self, checkpoint: Checkpoint, tower: Weights, *, activation: str, bias: bool) -> None:
        self.config = config = checkpoint.config["vision_config"]
        if config.get("hidden_act", activation) != activation:
            raise SetupError(f"vision_config.hidden_act is {config['hidden_act']!r}, but must be {activation!r}.")
        self.width: int = config["hidden_size"]
        size = config["patch_size"]
        depth = config["temporal_patch_size"]
        image, _ = read_media_settings(checkpoint)
        self.max_cost: int = image["max_pixels"] // size**2
        self.patcher = Patcher(tower, image, size, config["spatial_merge_size"], depth=depth)
        self.num_merged = self.patcher.cell**2  # patches that make a token
        self.frequencies = frequencies(self.width // config["num_heads"] // 2, _THETA, tower.device)
        kernel = tower.read("patch_embed.proj.weight", [self.width, 3, depth, size, size])
        self.embed = Linear(
            Matrix("plain", kernel.transpose(1, 2).flatten(1)),
            tower.read("patch_embed.proj.bias", [self.width]) if bias else None,
        )

    def blank(self, cost: int) -> Pixels:
        return self.patcher.blank(cost, self.patcher.depth)

    def _read_attention(self, block: Weights, *, windowed: bool = False) -> Attention:
        qkv = Linear.read(block / "attn.qkv", 3 * self.width, self.width, bias=True)
        out = Linear.read(block / "attn.proj", self.width, self.width, bias=True)
        return Attention(qkv, out, self.config["num_heads"], windowed=windowed)

    def _turns(self, coordinates: Tensor) -> Tensor:
        angles = (coordinates[:, :, None] * self.frequencies).flatten(1)
        return torch.cat((angles.cos(), angles.sin()), 1)


@dataclass(frozen=True)
class Merger:
    """Joins neighbouring patches into a token. Its norm is as wide as one patch, or as all of them."""

    norm: Norm
    mlp: Mlp

    def __call__(self, x: Tensor) -> Tensor:
        normed = self.norm(x.view(-1, len(self.norm.weight)))
        return self.mlp(normed.view(-1, self.mlp.up.matrix.num_inputs))


class Qwen25Vit(QwenVit):
    """Most blocks attend within square windows, so the rows are kept window by window."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        with open_weights(checkpoint, device, dtype, owns=r"visual\.") as weights:
            tower = weights / "visual"
            super().__init__(checkpoint, tower, activation="silu", bias=False)
            self.window: int = self.config["window_size"] // self.patcher.size // self.patcher.cell  # in tokens
            self.stack = Stack([self._read_block(tower, index) for index in range(self.config["depth"])], device)
            merged = self.width * self.num_merged
            mlp = Mlp.read_projector(tower / "merger.mlp", merged, merged, self.config["out_hidden_size"], bias=True)
            self.merger = Merger(RmsNorm(tower / "merger.ln_q", self.width, _EPS), mlp)

    def __call__(self, batch: Sequence[Pixels]) -> Sequence[Tensor]:
        grids = [self.patcher.grid(pixels)[1:] for pixels in batch]
        lengths = [rows * columns for rows, columns in grids]
        windows = self._number_windows(grids)
        token_order = np.argsort(windows, kind="stable")
        order = (token_order[:, None] * self.num_merged + np.arange(self.num_merged)).ravel()
        coordinates = np.concatenate([self.patcher.coordinates(*grid) for grid in grids])[order]

        device = self.patcher.device
        x = self.embed(self.patcher(batch))[upload(order, device)]
        by_window = Packing.of((np.bincount(windows) * self.num_merged).tolist(), device)
        packing = replace(Packing.of(lengths, device), windows=by_window)
        x = self.stack(x, packing, self._turns(upload(coordinates, device)))
        tokens = self.merger(x)[upload(np.argsort(token_order), device)]
        return tokens.split([length // self.num_merged for length in lengths])

    def _number_windows(self, grids: Sequence[tuple[int, int]]) -> np.ndarray:
        """Each token's window, counted through the batch. Those at the right and lower edges may be smaller."""
        numbers = []
        first = 0
        for grid in grids:
            rows, columns = np.indices([length // self.patcher.cell for length in grid]) // self.window
            numbers.append(first + (rows * (columns.max() + 1) + columns).ravel())
            first = numbers[-1][-1] + 1
        return np.concatenate(numbers)

    def _read_block(self, tower: Weights, index: int) -> Block:
        block = tower / "blocks" / index
        attention = self._read_attention(block, windowed=index not in self.config["fullatt_block_indexes"])
        mlp = _aligned(Mlp.read_gated(block / "mlp", self.width, self.config["intermediate_size"], bias=True))
        norm1, norm2 = (RmsNorm(block / name, self.width, _EPS) for name in ("norm1", "norm2"))
        return Block(norm1, attention, norm2, mlp)


class Qwen3Vit(QwenVit):
    """A token's row is its embedding, then one more for each DeepStack tap, which Qwen3.5 has none of."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        with open_weights(checkpoint, device, dtype, owns=r"model\.visual\.") as weights:
            tower = weights / "model.visual"
            super().__init__(checkpoint, tower, activation="gelu_pytorch_tanh", bias=True)
            side = isqrt(self.config["num_position_embeddings"])
            table = tower.read("pos_embed.weight", [side**2, self.width], dtype=torch.float32)
            self.table = table.unflatten(0, (side, side))
            self.identity = torch.eye(side, device=device)[None]

            taps = self.config.get("deepstack_visual_indexes") or []
            depth = self.config["depth"]
            if taps != sorted(set(taps) & set(range(depth))):
                raise SetupError(f"vision_config.deepstack_visual_indexes must ascend and be below {depth}: {taps}.")
            blocks = [self._read_block(tower / "blocks" / index) for index in range(depth)]
            pool = cache(torch.cuda.graph_pool_handle)
            edges = pairwise([0, *(tap + 1 for tap in taps), depth])
            self.stacks = [Stack(blocks[start:stop], device, pool) for start, stop in edges]
            self.mergers = [
                self._read_merger(tower / "deepstack_merger_list" / level, self.width * self.num_merged)
                for level in range(len(taps))
            ]
            self.mergers.append(self._read_merger(tower / "merger", self.width))

    def __call__(self, batch: Sequence[Pixels]) -> Sequence[Tensor]:
        grids = [self.patcher.grid(pixels)[1:] for pixels in batch]
        lengths = [rows * columns for rows, columns in grids]
        x = self.embed(self.patcher(batch))
        positions = {grid: self._positions(*grid) for grid in set(grids)}
        for unit, grid in zip(x.split(lengths), grids, strict=True):
            unit.add_(positions[grid])

        turns = self._turns(upload(np.concatenate([self.patcher.coordinates(*grid) for grid in grids]), x.device))
        packing = Packing.of(lengths, x.device)
        *levels, embedding = (
            merger(stack(x, packing, turns)) for stack, merger in zip(self.stacks, self.mergers, strict=True)
        )
        return torch.cat((embedding, *levels), 1).split([length // self.num_merged for length in lengths])

    def _positions(self, rows: int, columns: int) -> Tensor:
        """The table resized bilinearly with aligned corners, as one product an axis."""
        down, across = (
            F.interpolate(self.identity, length, mode="linear", align_corners=True)[0].T for length in (rows, columns)
        )
        return self.patcher.by_cell(across @ torch.tensordot(down, self.table, 1))

    def _read_block(self, block: Weights) -> Block:
        inner = self.config["intermediate_size"]
        mlp = Mlp.read(block / "mlp", self.width, inner, gelu_tanh, ("linear_fc1", "linear_fc2"))
        norm1, norm2 = (LayerNorm(block / name, self.width, _EPS) for name in ("norm1", "norm2"))
        return Block(norm1, self._read_attention(block), norm2, mlp)

    def _read_merger(self, weights: Weights, norm_width: int) -> Merger:
        merged = self.width * self.num_merged
        up = Linear.read(weights / "linear_fc1", merged, merged, bias=True)
        down = Linear.read(weights / "linear_fc2", self.config["out_hidden_size"], merged, bias=True)
        return Merger(LayerNorm(weights / "norm", norm_width, _EPS), Mlp(up, F.gelu, down))


def _aligned(mlp: Mlp) -> Mlp:
    """The same gated MLP, with channels of zeros added to its inner width."""
    assert mlp.up.bias is not None
    extra = -mlp.down.matrix.num_inputs % _ALIGNMENT
    up = F.pad(mlp.up.matrix.data.unflatten(0, (2, -1)), (0, 0, 0, extra)).flatten(0, 1)
    up_bias = F.pad(mlp.up.bias.view(2, -1), (0, extra)).flatten()
    down = F.pad(mlp.down.matrix.data, (0, extra))
    return Mlp(Linear(Matrix("plain", up), up_bias), silu_gate, Linear(Matrix("plain", down), mlp.down.bias))
