"""MiMo-V2.5's widths over HTTP on one GPU, with random weights, loaded by `epd bench`.

python -m benchmarks.serving [PART ...] [--layers 6] [--waves 1]

Text parts run 128 requests at once, of 1,024 tokens in and out: `engine` (no HTTP), `bf16`, `fp8` (the KV cache) and
`mtp` (FP8 KV and one draft). Image parts run a mix of images and text: `separate` (one encoder process) and `local`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks import sizes
from benchmarks.driver import Driver, free_memory
from epd.bench.options import WorkloadOptions
from epd.bench.workload import Dialect, Workload
from modeling.cores import num_cores
from tests import servers

CONCURRENCY = 128
LENGTH = 1024
SEED = 1
TOKEN_IDS = (1000, 29_999)  # those that `epd bench` draws from
LIMITS = {"max_num_seqs": CONCURRENCY, "max_model_len": 8 * LENGTH, "kv_cache_memory_bytes": 6 * 10**9}
TEXT_ONLY = ("--encoders=0", '--hf-overrides={"architectures": ["MiMoV2FlashForCausalLM"]}')  # it has no towers
TEXT = {
    "bf16": TEXT_ONLY,
    "fp8": (*TEXT_ONLY, "--kv-cache-dtype=fp8"),
    "mtp": (*TEXT_ONLY, "--kv-cache-dtype=fp8", "--speculative=mtp", "--num-speculative-tokens=1"),
}
IMAGES = {"separate": ("--encoders=1",), "local": ("--encoders=0",)}
IMAGE_LOAD = {"mix": "image:3,text:1", "image_size": "1024x1024", "input_len": 128, "output_len": 128}
IMAGE_REQUESTS, IMAGE_CONCURRENCY = 512, 32  # enough requests for a P99


def text_load(waves: int) -> dict[str, Any]:
    return {"num_prompts": waves * CONCURRENCY, "input_len": LENGTH, "output_len": LENGTH, "seed": SEED}


def engine_alone(folder: Path, device: torch.device, waves: int) -> float:
    """Output tokens a second, on the requests that `epd bench` makes from the same seed."""
    requests = Workload(WorkloadOptions(**text_load(waves)), Dialect("", TOKEN_IDS), SEED).requests()
    prompts = [json.loads(request.body)["prompt"] for request in requests]
    driver = Driver(folder, device, **LIMITS)
    driver.prefill(driver.prompts(1, LENGTH))
    start = time.perf_counter()
    num_free = CONCURRENCY
    num_tokens = 0
    while prompts or num_free < CONCURRENCY:
        while prompts and num_free:
            driver.submit(prompts.pop(0), LENGTH)
            num_free -= 1
        for output in driver.step() or []:
            num_tokens += len(output.token_ids)
            num_free += output.finish_reason is not None
    return num_tokens / (time.perf_counter() - start)


def over_http(folder: Path, flags: tuple[str, ...], load: dict[str, Any]) -> dict[str, Any]:
    report = folder / "report.json"
    threads = {"OMP_NUM_THREADS": str(num_cores())}  # as users have it; the tests' servers get one
    with servers.serve(folder, "--load-format=dummy", *_flags(LIMITS), *flags, env=threads) as server:
        command = [sys.executable, "-m", "epd", "bench", *_flags(load | {"url": server.url, "output_json": report})]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return json.loads(report.read_text())


def row(name: str, report: dict[str, Any], alone: float | None) -> str:
    rate = report["output_tokens_per_s"]
    latency = report["latency_ms"]
    cells = [name, f"{report['requests_per_s']:.1f}", f"{rate:,.0f}" + (f" ({rate / alone:.0%})" if alone else "")]
    cells += [f"{latency[kind]['median']:,.1f} / {latency[kind]['p99']:,.1f}" for kind in ("ttft", "tpot", "itl")]
    return f"| {' | '.join(cells)} |"


def _flags(settings: dict[str, Any]) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def run(folder: Path, device: torch.device, parts: list[str], waves: int) -> None:
    alone = None
    print("| Part | Requests/s | Output tokens/s | TTFT, ms, median / P99 | TPOT | ITL |")
    for part in parts:
        if part == "engine":
            alone = engine_alone(folder, device, waves)
            free_memory()
            print(f"| engine | | {alone:,.0f} | | | |", flush=True)
        elif part in TEXT:
            report = over_http(folder, TEXT[part], text_load(waves) | {"max_concurrency": CONCURRENCY})
            print(row(part, report, alone if part == "bf16" else None), flush=True)
        else:
            load = IMAGE_LOAD | {
                "num_prompts": waves * IMAGE_REQUESTS,
                "max_concurrency": IMAGE_CONCURRENCY,
                "seed": SEED,
            }
            print(row(part, over_http(folder, IMAGES[part], load), None), flush=True)


def main() -> None:
    names = ["engine", *TEXT, *IMAGES]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=names)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--waves", type=int, default=1, help="each part sends this many times its requests")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(names):
        parser.error(f"there is no part named {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    print(f"{torch.cuda.get_device_name()}, {arguments.layers} layers")
    with tempfile.TemporaryDirectory() as folder:
        run(sizes.mimo(Path(folder), arguments.layers), torch.device("cuda:0"), arguments.parts, arguments.waves)


if __name__ == "__main__":
    main()
