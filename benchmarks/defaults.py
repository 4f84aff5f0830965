"""One rank's worth of MiMo-V2.5 at full depth behind `epd serve` with default flags, loaded as users do.

python -m benchmarks.defaults [PART ...] [--beside CHECKOUT]

The parts are `sampling`, `one` (a single stream), `images` and `first-token`. The vocabulary is whole, as the sampler
sees it. With --beside, the `images` part then runs on another checkout's server too.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from benchmarks import sizes
from modeling.cores import num_cores
from tests import servers

TOP_P = {"temperature": 1, "top_p": 0.95}
SAMPLINGS = {
    "top_p": TOP_P,
    "top_p and three penalties": TOP_P
    | {"repetition_penalty": 1.05, "presence_penalty": 0.1, "frequency_penalty": 0.1},
}
MANY_STREAMS = ("--num-prompts=128", "--input-len=1024", "--output-len=256")
ONE_STREAM = ("--num-prompts=4", "--max-concurrency=1", "--input-len=64", "--output-len=128")
IMAGES = ("--mix=image", "--image-size=1920x1080")
IMAGE_STREAMS = ("--num-prompts=96", "--max-concurrency=32", "--output-len=128", *IMAGES)


@contextmanager
def serve(folder: Path, checkout: Path = servers.ROOT) -> Iterator[str]:
    """Yields the URL."""
    start = time.perf_counter()
    threads = {"OMP_NUM_THREADS": str(num_cores())}  # as users have it; the tests' servers get one
    with servers.serve(folder, "--load-format=dummy", env=threads, checkout=checkout) as server:
        print(f"{checkout.name}: ready in {time.perf_counter() - start:.0f} s", flush=True)
        yield server.url


def bench(url: str, title: str, *flags: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "report.json"
        command = [sys.executable, "-m", "epd", "bench", f"--url={url}", f"--output-json={path}", *flags]
        subprocess.run(command, check=True, stdout=sys.stderr)
        report = json.loads(path.read_text())
    cells = [title, f"{report['requests_per_s']:.1f}", f"{report['output_tokens_per_s']:,.0f}"]
    for kind in ("ttft", "tpot", "itl"):
        latency = report["latency_ms"][kind]
        cells.append(f"{latency['median']:,.1f} / {latency['p99']:,.1f}")
    print(f"| {' | '.join(cells)} |", flush=True)
    return report


def compare_samplings(url: str) -> None:
    greedy = bench(url, "128 streams, greedy", *MANY_STREAMS)
    for title, fields in SAMPLINGS.items():
        report = bench(url, f"128 streams, {title}", *MANY_STREAMS, f"--extra-body={json.dumps(fields)}")
        print(f"{title}: {report['output_tokens_per_s'] / greedy['output_tokens_per_s']:.1%} of the greedy rate")


def run(folder: Path, parts: list[str], beside: Path | None) -> None:
    print("| Load | Requests/s | Output tokens/s | TTFT, ms, median / P99 | TPOT | ITL |")
    with serve(folder) as url:
        if "sampling" in parts:
            compare_samplings(url)
        if "one" in parts:
            bench(url, "1 stream, greedy", *ONE_STREAM)
            bench(url, "1 stream, top_p", *ONE_STREAM, f"--extra-body={json.dumps(TOP_P)}")
            bench(url, "1 stream, a 1080p image", *ONE_STREAM, *IMAGES)
        if "images" in parts:
            bench(url, "32 streams, 1080p images", *IMAGE_STREAMS)
        if "first-token" in parts:
            subprocess.run([sys.executable, "-m", "benchmarks.first_token", folder, f"--url={url}"], check=True)
    if beside:
        with serve(folder, beside) as url:
            bench(url, "1 stream, a 1080p image", *ONE_STREAM, *IMAGES)  # so that it too has compiled its kernels
            bench(url, "32 streams, 1080p images", *IMAGE_STREAMS)


def main() -> None:
    names = ["sampling", "one", "images", "first-token"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=names)
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(names):
        parser.error(f"there is no part named {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    print(torch.cuda.get_device_name())
    with tempfile.TemporaryDirectory() as folder:
        run(sizes.one_rank("mimo", Path(folder), num_layers=48, vocab_parts=1), arguments.parts, arguments.beside)


if __name__ == "__main__":
    main()
