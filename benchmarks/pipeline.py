"""Both services together at published sizes with random weights: time to first token and tokens/s for real files.

python -m benchmarks.pipeline [mimo] [kimi] [--layers 6]
"""

import argparse
import base64
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import httpx

from benchmarks import sizes
from modeling.cores import num_cores
from tests import servers
from tests.paths import MEDIA

FILES = {"image": "photos/cat.jpg", "video": "clip.mp4", "audio": "speech.wav"}
NUM_TOKENS = 128
NUM_REPEATS = 5


def ask(server: servers.Server, kind: str, salt: str) -> tuple[float, float, dict[str, Any]]:
    """Seconds to the first token, tokens/s after it, and the stream's last chunk."""
    url = "data:;base64," + base64.b64encode((MEDIA / FILES[kind]).read_bytes()).decode()
    content = [{"type": f"{kind}_url", f"{kind}_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    body = {
        "model": server.model,
        "messages": [{"role": "user", "content": content}],
        "max_tokens": NUM_TOKENS,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
        "cache_salt": salt,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    times = []
    with httpx.Client(trust_env=False, timeout=300) as client:
        start = time.perf_counter()
        with client.stream("POST", f"{server.url}/v1/chat/completions", json=body) as response:
            assert response.is_success, response.read()
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    last = json.loads(line[6:])
                    times += [time.perf_counter() for choice in last["choices"] for _ in choice.get("token_ids") or ()]
    assert len(times) == NUM_TOKENS
    return times[0] - start, (NUM_TOKENS - 1) / (times[-1] - times[0]), last


def measure(name: str, num_layers: int) -> list[str]:
    flags = [
        "--load-format=dummy",
        "--embedding-cache-mb=0",
        "--max-model-len=32768",
        "--kv-cache-memory-bytes=2000000000",
    ]
    threads = {"OMP_NUM_THREADS": str(max(1, num_cores() // 4))}
    rows = []
    with (
        tempfile.TemporaryDirectory() as folder,
        servers.serve(sizes.MODELS[name](Path(folder), num_layers), *flags, env=threads) as server,
    ):
        for kind in FILES if name == "mimo" else ("image", "video"):
            cold, *runs = (ask(server, kind, str(repeat)) for repeat in range(1 + NUM_REPEATS))
            last = runs[-1][2]
            assert last["epd"]["units"]["remote"] == sum(last["epd"]["units"].values()) > 0
            rows.append(
                f"{name:5} {FILES[kind]:15} {last['usage']['prompt_tokens']:6} {cold[0] * 1000:9.0f} "
                f"{statistics.median(run[0] for run in runs) * 1000:8.1f} "
                f"{statistics.median(run[1] for run in runs):9.0f}  {last['epd']['timings_ms']}"
            )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["mimo", "kimi"])
    parser.add_argument("--layers", type=int, default=6)
    arguments = parser.parse_args()
    rows = [row for name in arguments.models for row in measure(name, arguments.layers)]
    print("model file            prompt  first ms  TTFT ms  tokens/s", *rows, sep="\n")


if __name__ == "__main__":
    main()
