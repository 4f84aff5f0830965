"""MiMo's query, key and value weights, which were saved from tensor-parallel ranks.

Each of those ranks held one chunk, [its queries | its keys | its values], and quantised it alone. So FP8 blocks restart
with every chunk, and may straddle keys and values. V2.5 and Pro store the chunks end to end in `qkv_proj`; Flash cuts
them apart again into three matrices. A scale for every row makes any rank's slice exact.
"""

import torch
from torch import Tensor

from llm_service.models.layers.attention import Heads, read_qkv
from llm_service.parallel.shard import Shard
from modeling.loading.checkpoint import Config
from modeling.loading.quantised import FP8, usable
from modeling.loading.weights import Weights
from modeling.matrix import Matrix, join_rows


def read_mimo_qkv(weights: Weights, shard: Shard, heads: Heads, config: Config) -> Matrix:
    hidden = config["hidden_size"]
    num_chunks = config["num_key_value_heads"]
    scheme = shard.scheme
    rows = {name: count * width // num_chunks for name, (count, width) in heads.parts.items()}  # in one chunk
    chunk_rows = sum(rows.values())
    fused = weights.has("qkv_proj.weight", published=config.get("attention_projection_layout") == "fused_qkv")
    grids = _read_grids(weights, shard, {"qkv_proj": chunk_rows} if fused else rows, num_chunks, hidden)
    if grids is None and not fused:
        return read_qkv(weights, shard, heads, hidden)

    pieces = []
    base = 0
    for name, count in rows.items():
        own = shard.tp.part(*heads.parts[name])
        source, stride, shift = ("qkv_proj", chunk_rows, base) if fused else (name, count, 0)
        for chunk in range(own.start // count, -(-own.stop // count)):
            start, stop = max(0, own.start - chunk * count), min(count, own.stop - chunk * count)
            taken = slice(chunk * stride + shift + start, chunk * stride + shift + stop)
            shape = num_chunks * stride, hidden
            if grids is None:
                pieces.append(scheme.read(weights / source, shape, taken, published=True))
            else:
                data = weights.read(f"{source}.weight", shape, taken, stored=FP8)
                blocks = torch.arange(base + start, base + stop, device=weights.device) // scheme.block_rows
                pieces.append(Matrix("fp8", data, grids[chunk][blocks], group=scheme.group))
        base += count
    return join_rows(pieces) if grids is None else usable(join_rows(pieces), weights)


def _read_grids(weights: Weights, shard: Shard, rows: dict[str, int], num_chunks: int, hidden: int) -> Tensor | None:
    """[chunks, blocks of one chunk, input blocks]. None if unquantised, or quantised anew on ordinary grids."""
    scheme = shard.scheme
    blocks = {name: num_chunks * -(-count // scheme.block_rows) for name, count in rows.items()}
    is_by_block = scheme.format == "fp8" and scheme.block_rows > 1
    if not is_by_block or not all(weights.has(f"{name}.weight_scale_inv", published=True) for name in rows):
        return None
    found = {name: weights.shape(f"{name}.weight_scale_inv", published=(n,))[0] for name, n in blocks.items()}
    if found != blocks and "qkv_proj" not in rows:
        return None
    grids = [scheme.read_grid(weights / name, count, hidden) for name, count in blocks.items()]
    return torch.cat([grid.unflatten(0, (num_chunks, -1)) for grid in grids], 1)
