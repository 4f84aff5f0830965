"""Times each Triton kernel at published sizes against its floor: `python -m benchmarks.kernels [NAME...]`.

The floor is the larger of the bytes that must move, at this GPU's copy rate, and the arithmetic, at its bf16 matmul
rate. Both rates are measured in the same run. Each kernel is replayed from a CUDA graph with a cold L2 cache.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.floors import measure_rates
from modeling.kernels.activation import silu_gate
from modeling.kernels.experts import route, run_experts
from modeling.kernels.matmul import packed_matmul
from modeling.kernels.norm import add_rms_norm
from modeling.kernels.paged import (
    Sequences,
    latent_attention,
    paged_attention,
    rotate_and_store,
    rotate_and_store_latent,
)
from tests.modeling.kernels.matrices import random_matrix

CONTEXT = 1024
PAGE = 16
PREFILL = 8192
STEPS = [(1, 1), (32, 1), (128, 1), (PREFILL // CONTEXT, CONTEXT)]  # sequences, and the new tokens of each
TOKENS = [count * new for count, new in STEPS]
BF16 = torch.bfloat16


class Case(NamedTuple):
    name: str
    run: Callable[[], object]
    nbytes: int
    flops: float = 0


def random(*shape: int, dtype: torch.dtype = BF16) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def seconds(run: Callable[[], object]) -> float:
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    # Reading this evicts the cache without dirtying it, and lasts long enough to hide the graph's launch.
    filler = torch.empty(2**27, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(9)]
    for start, end in events:
        filler.sum()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) / 1e3


def elementwise() -> Iterator[Case]:
    for n in TOKENS:
        x = random(n, 4096)
        wide = random(n, 32768)
        yield Case("add_rms_norm", partial(add_rms_norm, x, x.clone(), random(4096), 1e-5), 4 * x.nbytes)
        yield Case("silu_gate", partial(silu_gate, wide), wide.nbytes * 3 // 2)
        gate = random(256, 4096, dtype=torch.float32) / 64
        run = partial(route, x, gate, None, 8, softmax=False, normalise=True, factor=1.0)
        yield Case("route", run, x.nbytes + gate.nbytes, 2 * n * gate.numel())
        turns = random(n, 64, dtype=torch.float32)
        slots = torch.randperm(n, device="cuda").int()
        q = random(n, 64, 192)
        k = random(n, 8, 192)
        v = random(n, 8, 128)
        latent = random(n, 576)
        run = partial(rotate_and_store, q, k, v, turns, k[:, None].clone(), v[:, None].clone(), slots)
        yield Case("rotate_and_store", run, 2 * (q.nbytes // 3 + k.nbytes + v.nbytes))
        cache = random(n, 1, 1, 576)
        run = partial(rotate_and_store_latent, q[..., 128:], latent, random(512), 1e-6, turns, cache, slots)
        yield Case("rotate_and_store_latent", run, 2 * (q.nbytes // 3 + latent.nbytes))


def attention() -> Iterator[Case]:
    for count, new in STEPS:
        pages = count * CONTEXT // PAGE
        n = count * new
        table = torch.randperm(pages, device="cuda").int().view(count, -1)
        starts = torch.arange(count + 1, device="cuda").int() * new
        sequences = Sequences(starts, torch.full_like(starts[1:], CONTEXT), count if new == 1 else 0, new)
        for name, kv_heads, k_width, v_width, window, dtype in [
            ("MiMo full", 4, 192, 128, None, BF16),
            ("MiMo full, fp8 cache", 4, 192, 128, None, torch.float8_e4m3fn),
            ("MiMo window", 8, 192, 128, 128, BF16),
            ("Kimi latent", 1, 576, 512, None, BF16),
        ]:
            q = random(n, 64, k_width)
            k = random(pages, PAGE, kv_heads, k_width).to(dtype)
            if kv_heads == 1:
                run = partial(latent_attention, q[..., :v_width], q[..., v_width:], k, table, sequences, 0.07)
                cached = k.nbytes
            else:
                v = random(pages, PAGE, kv_heads, v_width).to(dtype)
                sinks = random(64, dtype=torch.float32) if window else None
                run = partial(paged_attention, q, k, v, table, sequences, 0.07, window, sinks)
                cached = (k.nbytes + v.nbytes) * min(CONTEXT, (window or CONTEXT) + new - 1) // CONTEXT
            seen = count * sum(min(CONTEXT - i, window or CONTEXT) for i in range(new))
            widths = 64 * (k_width + v_width)
            yield Case(f"attention {name}", run, cached + 2 * n * widths, 2 * seen * widths)


def matmul() -> Iterator[Case]:
    for format, outputs, inputs in [("fp8", 14848, 4096), ("fp8", 4096, 16384)]:
        matrix = random_matrix(format, outputs, inputs, dtype=BF16, device="cuda")
        for n in TOKENS:
            run = partial(packed_matmul, random(n, inputs), matrix)
            nbytes = matrix.nbytes + 2 * n * (inputs + outputs)
            yield Case(f"matmul {format} {outputs} x {inputs}", run, nbytes, 2 * n * outputs * inputs)


def experts() -> Iterator[Case]:
    for name, format, count, width, hidden, top_k in [
        ("MiMo", "fp8", 256, 2048, 4096, 8),
        ("Kimi", "int4", 384, 2048, 7168, 8),
        ("Kimi", "nvfp4", 384, 2048, 7168, 8),
        ("MiniMax-M2", "fp8", 256, 1536, 3072, 8),
        ("MiniMax-Text-01", "plain", 32, 9216, 6144, 2),
    ]:
        gate_up = random_matrix(format, count, 2 * width, hidden, dtype=BF16, device="cuda")
        down = random_matrix(format, count, hidden, width, dtype=BF16, device="cuda")
        for n in TOKENS:
            shares, chosen = torch.rand(n, count, device="cuda").topk(top_k)
            run = partial(run_experts, random(n, hidden), gate_up, down, chosen.int(), shares)
            nbytes = (gate_up.nbytes + down.nbytes) * len(chosen.unique()) // count
            yield Case(f"experts {name} {format}", run, nbytes, 6 * n * top_k * width * hidden)


def main() -> None:
    groups = {group.__name__: group for group in (elementwise, attention, matmul, experts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(groups)}; all by default")
    names = parser.parse_args().names or list(groups)
    if unknown := set(names) - set(groups):
        parser.error(f"there is no benchmark named {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    rates = measure_rates(torch.device("cuda"))
    one = random(1)
    print(f"{torch.cuda.get_device_name()}: {rates}")
    print(f"The shortest kernel takes {seconds(one.neg) * 1e6:.1f} us, which every time below includes.")
    print(f"{'us (x floor), by tokens':34}" + "".join(f"{n:>17}" for n in TOKENS))
    for name in names:
        rows: dict[str, str] = {}
        for case in groups[name]():
            taken = seconds(case.run)
            floor = rates.floor(case.nbytes, case.flops)
            rows[case.name] = rows.get(case.name, "") + f"{taken * 1e6:.1f} ({taken / floor:.2f})".rjust(17)
        print("\n".join(f"{label:34}{cells}" for label, cells in rows.items()), flush=True)


if __name__ == "__main__":
    main()
