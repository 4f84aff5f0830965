"""A simulation of separate against colocated encoders on 8 + N GPUs, and a check of `epd bench`'s advice.

python -m benchmarks.simulation [goodput] [advice]

No GPU is used. A step costs what one rank of --tp 8 did in `benchmarks.rank`, without its collectives, and a
unit what its tower does. Decoding media and moving embeddings cost nothing. There is no bound on token gaps.
"""

import argparse
import asyncio
import random
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks.simulated import NUM_RANKS, Costs, Deployment, run_virtually
from epd.bench import stages
from epd.bench.options import BenchOptions
from epd.bench.report import summarise
from epd.bench.trace import Trace
from modeling.cores import num_cores

MIMO_PHOTOS = Costs(
    decode_ms={1: 1.70, 32: 10.5, 128: 16.2, 256: 23.8},  # the last is extrapolated
    prefill_ms={256: 19.1, 2048: 34.9, 8192: 98.9},
    unit_rows=2040,  # 1080p
    unit_ms=25.1,
    row_bytes=8192,
)
_KIMI_DEPTH = 61 / 31  # its steps were timed with half of its layers
KIMI_VIDEO = Costs(
    decode_ms={size: ms * _KIMI_DEPTH for size, ms in {1: 2.53, 32: 9.48, 128: 16.8}.items()},
    prefill_ms={size: ms * _KIMI_DEPTH for size, ms in {256: 18.6, 2048: 35.5, 8192: 116}.items()},
    unit_rows=1075,  # four frames of 720p
    unit_ms=127,
    row_bytes=14336,
)
ENCODER_COUNTS = (1, 2, 4)
NUM_REQUESTS = 400
MAX_BAD = NUM_REQUESTS // 10
CONCURRENCY = 64


async def is_sustained(costs: Costs, num_encoders: int, num_units: int, rate: float) -> bool:
    """Whether enough of Poisson arrivals are within `epd bench`'s default limits."""
    rng = random.Random(0)
    limits_ms = BenchOptions().limits_ms()
    num_bad = 0

    async def ask() -> None:
        nonlocal num_bad
        trace = await deployment.ask(num_units)
        num_bad += not summarise([trace], limits_ms)["good"]

    async with Deployment(costs, num_encoders) as deployment, asyncio.TaskGroup() as tasks:
        for _ in range(NUM_REQUESTS):
            await asyncio.sleep(rng.expovariate(rate))
            if num_bad <= MAX_BAD:
                tasks.create_task(ask())
    return num_bad <= MAX_BAD


def goodput(costs: Costs, num_encoders: int, num_units: int) -> float:
    """The highest rate at which nine requests in ten are good, to 1% of what prefill alone would allow."""
    tokens_a_second = max(size / ms for size, ms in costs.prefill_ms.items()) * 1000
    low = 0.0
    high = 1.25 * tokens_a_second / (num_units * costs.unit_rows)
    for _ in range(7):
        rate = (low + high) / 2
        if run_virtually(is_sustained(costs, num_encoders, num_units, rate)):
            low = rate
        else:
            high = rate
    return low


async def closed_loop(costs: Costs, num_encoders: int, num_units: int, num_requests: int) -> dict[str, Any]:
    """What `epd bench --max-concurrency` would report."""
    traces: list[Trace] = []
    turns = iter(range(num_requests))

    async def keep_asking() -> None:
        for _ in turns:
            traces.append(await deployment.ask(num_units))

    async with Deployment(costs, num_encoders) as deployment:
        before = stages.read(deployment.registry.collect())
        await asyncio.gather(*(keep_asking() for _ in range(CONCURRENCY)))
        after = stages.read(deployment.registry.collect())
    assert before and after
    report = summarise(traces, limits_ms={})
    concurrency = stages.peak_concurrency(traces)
    return report | stages.assess(before, after, seconds=report["duration_s"], concurrency=concurrency)


def print_goodput() -> None:
    print("Good requests/s, and in brackets the same for each GPU, over colocated.")
    print("| Load | Units a request | Colocated | " + " | ".join(f"8 + {count}" for count in ENCODER_COUNTS) + " |")
    loads = {"MiMo, photos": MIMO_PHOTOS, "Kimi, video": KIMI_VIDEO}
    with ProcessPoolExecutor(num_cores()) as processes:
        rows = {
            (name, num_units): [processes.submit(goodput, costs, count, num_units) for count in (0, *ENCODER_COUNTS)]
            for name, costs in loads.items()
            for num_units in (1, 4, 16)
        }
        for (name, num_units), futures in rows.items():
            colocated, *rates = (future.result() for future in futures)
            cells = [name, str(num_units), f"{colocated:.2f}"]
            for count, rate in zip(ENCODER_COUNTS, rates, strict=True):
                cells.append(f"{rate:.2f} ({rate / (NUM_RANKS + count) / (colocated / NUM_RANKS):.2f})")
            print(f"| {' | '.join(cells)} |", flush=True)


def print_advice() -> None:
    print("| Load | Encoders | Requests/s | Encoders busy | Language model busy | Advice |")
    for name, costs in {"MiMo, 4 photos": MIMO_PHOTOS, "Kimi, 4 units of video": KIMI_VIDEO}.items():
        for count in (1, 2, 3, 4, 8):
            report = run_virtually(closed_loop(costs, count, num_units=4, num_requests=NUM_REQUESTS))
            busy = " | ".join(f"{report['busy'][stage]:.0%}" for stage in ("encoders", "language model"))
            print(f"| {name} | {count} | {report['requests_per_s']:.2f} | {busy} | {report['advised_encoders']} |")


def main() -> None:
    parts = {"advice": print_advice, "goodput": print_goodput}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for name in parser.parse_args().parts:
        if name not in parts:
            parser.error(f"there is no part named {name}")
        parts[name]()


if __name__ == "__main__":
    main()
