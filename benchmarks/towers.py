"""The towers against their floors: `python -m benchmarks.towers gpu [mimo] [kimi] [audio]`, or `... cpu`.

gpu: published sizes, random weights, bfloat16, from pixels or samples on the GPU to embeddings. The floor is the
blocks' linear layers through cuBLAS plus their unwindowed attention through cuDNN, each timed alone.
cpu: one SmolVLM2 tile. The floor is its arithmetic at the rate of torch's large matrix product in that dtype.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import sizes
from encoder_service.towers.base import warm_up
from encoder_service.towers.block import Block
from modeling.device import choose_dtype, dtype_name
from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from processors.inputs import Pixels, Samples
from protocol.units import TowerName
from tests.paths import SMOLVLM

BATCH_COST = 16384  # the encoder's default
_WIDE = [(16, 16), (16, 24), (20, 28), (24, 32), (26, 40), (30, 40), (32, 56), (40, 54)]
GRIDS = {  # each image's patches, down and across
    "1,024 patches": [(32, 32)],
    "4,096 patches": [(64, 64)],
    "16,384 patches": [(128, 128)],
    "16 mixed images": _WIDE + [grid[::-1] for grid in _WIDE],
}
Case = tuple[str, Callable[[], object], Callable[[], float]]  # a name, the work, and its floor in ms


def load(
    model: str, name: TowerName, dtype: torch.dtype = torch.bfloat16, batch_cost: int = BATCH_COST, **options: Any
) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Checkpoint(ModelOptions(str(sizes.MODELS[model](Path(folder), 1)), load_format="dummy", **options))
        tower = checkpoint.family.tower_class(name)(checkpoint, torch.device("cuda"), dtype)
    warm_up(tower, batch_cost)
    return tower


def pictures(grids: Sequence[tuple[int, int]], size: int) -> list[Pixels]:
    shapes = [(1, rows * size, columns * size, 3) for rows, columns in grids]
    frames: list[Any] = [torch.randint(256, shape, dtype=torch.uint8, device="cuda") for shape in shapes]
    return [Pixels(frame, *frame.shape[1:3]) for frame in frames]


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def gpu_ms(run: Callable[[], object], repeat_ms: int = 150) -> float:
    from triton.testing import do_bench

    return do_bench(run, warmup=30, rep=repeat_ms, return_mode="median")


def wall_ms(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000


@cache
def linear_ms(num_rows: int, num_outputs: int, num_inputs: int) -> float:
    return gpu_ms(partial(F.linear, random(num_rows, num_inputs), random(num_outputs, num_inputs)), 50)


@cache
def attention_ms(lengths: tuple[int, ...], num_heads: int, size: int, causal: bool) -> float:
    """From a graph, so that Python's time between the images of a batch does not raise the floor."""
    inputs = [random(1, num_heads, length, size) for length in lengths]

    def attend() -> list[Tensor]:
        return [F.scaled_dot_product_attention(x, x, x, is_causal=causal) for x in inputs]

    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        attend()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            attend()
    return gpu_ms(graph.replay, 50)


def shapes(block: Block) -> list[torch.Size]:
    layers = block.attention.qkv, block.attention.out, block.mlp.up, block.mlp.down
    return [layer.matrix.data.shape for layer in layers]


def floor_ms(blocks: Sequence[Block], lengths: tuple[int, ...], *, attend: bool = True) -> float:
    total = sum(linear_ms(sum(lengths), *shape) for block in blocks for shape in shapes(block))
    for attention in (block.attention for block in blocks if attend and block.attention.before is None):
        size = attention.out.matrix.num_inputs // attention.num_heads
        total += attention_ms(lengths, attention.num_heads, size, attention.after == 0)
    return total


def vision(name: str, tower: Any, works: Sequence[str] = tuple(GRIDS)) -> Iterator[Case]:
    for work in works:
        lengths = tuple(rows * columns for rows, columns in GRIDS[work])
        batch = pictures(GRIDS[work], tower.patcher.size)
        yield f"{name}, {work}", partial(tower, batch), partial(floor_ms, tower.stack.blocks, lengths)


def mimo() -> Iterator[Case]:
    exact = load("mimo", "vision")
    fast = load("mimo", "vision", vision_fp8=True)
    yield from vision("MiMo ViT", exact)
    batch = pictures(GRIDS["4,096 patches"], exact.patcher.size)
    cosines = F.cosine_similarity(exact(batch)[0].float(), fast(batch)[0].float())
    print(f"FP8 rows' cosine to bfloat16: mean {cosines.mean():.4f}, least {cosines.min():.4f}")
    yield from vision("MiMo ViT in FP8", fast, ["4,096 patches", "16,384 patches"])


def kimi() -> Iterator[Case]:
    from transformers.models.kimi_k25.modeling_kimi_k25 import Kimi_K25VisionConfig, Kimi_K25VisionModel

    with torch.device("cuda"):
        peer = Kimi_K25VisionModel(Kimi_K25VisionConfig(attn_implementation="sdpa")).bfloat16()
    for (name, run, floor), grids in zip(vision("MoonViT", load("kimi", "vision")), GRIDS.values(), strict=True):
        yield name, run, floor
        patches = random(sum(rows * columns for rows, columns in grids), 3, 14, 14)
        yield "  transformers", partial(peer, patches, torch.tensor([(1, *grid) for grid in grids]).cuda()), floor


def audio() -> Iterator[Case]:
    tower = load("mimo", "audio")
    noise: Any = torch.rand(len(tower.blank(tower.max_cost).values), device="cuda") - 0.5
    tokenizer = tower.tokenizer
    length = tower.max_cost

    def floor() -> float:
        local = floor_ms(tower.encoder.blocks, (length // tokenizer.pool,), attend=False)
        return floor_ms([*tokenizer.early.blocks, *tokenizer.late.blocks], (length,)) + local

    yield "MiMo audio, 60 s", partial(tower, [Samples(noise)]), floor


def report(name: str, run: Callable[[], object], floor: Callable[[], float]) -> None:
    """`alone` starts on an idle GPU, so it also holds the time that Python takes to get the work going."""
    taken = gpu_ms(run, 300)
    alone = statistics.median(wall_ms(run) for _ in range(3))
    print(f"{name:34}{taken:8.2f}{floor():8.2f}{taken / floor():8.2f}{alone:8.2f}", flush=True)


def on_cpu(dtype: torch.dtype) -> None:
    checkpoint = Checkpoint(ModelOptions(SMOLVLM))
    tower = checkpoint.family.tower_class("vision")(checkpoint, torch.device("cpu"), dtype)
    shape = tower.blank(0).frames.shape
    length = tower.max_cost
    tile = Pixels(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8), *shape[1:3])
    flops = 2 * length * tower.embed.matrix.data.numel()
    flops += 2 * len(tower([tile])[0]) * tower.connector.matrix.data.numel()
    for block in tower.stack.blocks:
        flops += 2 * length * (sum(shape.numel() for shape in shapes(block)) + 2 * length * shapes(block)[1][1])
    square, out = torch.randn(2, 2048, 2048).to(dtype)
    product = partial(torch.mm, square, square, out=out)
    # In turns, and the best of each, so that a busy moment counts against neither.
    runs = [(wall_ms(partial(tower, [tile])), min(wall_ms(product) for _ in range(2))) for _ in range(5)]
    taken, product_ms = map(min, zip(*runs, strict=True))
    rate = 2 * len(square) ** 3 / product_ms
    print(f"{dtype_name(dtype):10}{taken:8.0f}{flops / rate:8.0f}{taken * rate / flops:8.2f}{rate / 1e6:10.0f}")


@torch.inference_mode()
def main() -> None:
    groups = {group.__name__: group for group in (mimo, kimi, audio)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("device", choices=["gpu", "cpu"])
    parser.add_argument("names", nargs="*", help=f"for gpu, any of {', '.join(groups)}; all by default")
    arguments = parser.parse_args()
    if arguments.device == "cpu":
        auto = dtype_name(choose_dtype("auto", torch.device("cpu")))
        print(f"{torch.get_num_threads()} threads; auto is {auto}\n{'':10}      ms   floor   ratio   GFLOP/s")
        for dtype in torch.float32, torch.bfloat16:
            on_cpu(dtype)
        return
    if unknown := set(arguments.names) - set(groups):
        parser.error(f"there is no benchmark named {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    print(f"{torch.cuda.get_device_name():34}      ms   floor   ratio   alone")
    for name in arguments.names or groups:
        for case in groups[name]():
            report(*case)


if __name__ == "__main__":
    main()
