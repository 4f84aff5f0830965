"""A 1080p image's time to first token, over its tower plus the prefill of as many tokens, all in one run.

python -m benchmarks.first_token [--layers 6]     MiMo-V2.5's widths, with random weights
python -m benchmarks.first_token FOLDER [--url URL]

With --url it loads a running server of FOLDER's model, and starts none.
"""

import argparse
import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import httpx
import msgspec
import torch

from benchmarks import client, sizes
from benchmarks.encoder import jpegs
from encoder_service.towers.base import load_towers
from modeling.cores import num_cores
from modeling.device import choose_device, choose_dtype, dtype_name
from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from processors.base import load_processor
from processors.layout import Rows
from processors.options import MediaLimits, MediaOptions
from tests import servers

NUM_WARM = 3
NUM_TIMED = 9
FLAGS = ("--load-format=dummy", "--max-model-len=8192", "--max-num-seqs=8", "--kv-cache-memory-bytes=1000000000")


@torch.inference_mode()
def tower_ms(folder: Path, image: bytes) -> float:
    """From decoded pixels on the host to rows on the device."""
    checkpoint = Checkpoint(ModelOptions(str(folder), load_format="dummy"))
    device = choose_device("auto")
    dtype = choose_dtype("auto", device)
    processor = load_processor(checkpoint, dtype_name(dtype), MediaLimits())
    layout = processor.plan("image", image, MediaOptions())
    units = [piece.unit for piece in layout.pieces if isinstance(piece, Rows)]
    media: Any = [processor.load(unit, layout.sources[unit.source]) for unit in units]
    tower = load_towers(checkpoint, device, dtype)["vision"]
    seconds = []
    for _ in range(NUM_WARM + NUM_TIMED):
        start = time.perf_counter()
        tower(media)[-1][0, 0].item()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[NUM_WARM:]) * 1000


def time_requests(url: str, bodies: list[client.Json]) -> tuple[dict[str, float], int]:
    """The median of each stage and of the whole, in ms, and the prompts' length."""
    rows = []
    with httpx.Client(trust_env=False, timeout=300) as http:
        for content in map(msgspec.json.encode, bodies):
            start = time.perf_counter()
            reply = http.post(url, content=content).raise_for_status().json()
            rows.append(reply["epd"]["timings_ms"] | {"whole": (time.perf_counter() - start) * 1000})
    medians = {stage: statistics.median(row[stage] for row in rows[NUM_WARM:]) for stage in rows[0]}
    return medians, reply["usage"]["prompt_tokens"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--url")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folder = arguments.folder or sizes.mimo(
            Path(stack.enter_context(tempfile.TemporaryDirectory())), arguments.layers
        )
        server = None
        if not arguments.url:
            threads = {"OMP_NUM_THREADS": str(num_cores())}
            server = stack.enter_context(servers.serve(folder, *FLAGS, "--no-local-encode", env=threads, wait=False))
        images = list(jpegs(1920, 1080, NUM_WARM + NUM_TIMED))
        if server:
            server.wait_until(lambda: server.is_ready(encoders=1))
        url = server.url if server else arguments.url
        questions = [client.about("image", image, max_tokens=1, logprobs=False) for image in images]
        with_image, num_tokens = time_requests(url + client.ROUTE, questions)
        prompts = [{"prompt": random.choices(range(32, 250), k=num_tokens), "max_tokens": 1} for _ in images]
        text, _ = time_requests(f"{url}/v1/completions", prompts)
        tower = tower_ms(folder, images[0])
    stages = ", ".join(f"{stage} {ms:.1f}" for stage, ms in with_image.items())
    print(f"With an image, {num_tokens} tokens, in ms: {stages}")
    print(f"Tower: {tower:.1f}. As many text tokens: prefill {text['prefill']:.1f}, whole {text['whole']:.1f}")
    print(f"First token over tower plus prefill: {with_image['whole'] / (tower + text['prefill']):.2f}")


if __name__ == "__main__":
    main()
