"""`epd bench`'s advice on the number of encoders, beside what 1, 2 and 4 real encoders give on the same load.

python -m benchmarks.advice [--requests 200] [--image-size 1920x1080]

The tiny MiMo checkpoint runs on a CPU, with one thread to a stage. It needs 8 idle cores.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from tests import servers
from tests.paths import MIMO_CHECKPOINT

COUNTS = (1, 2, 4)
FLAGS = ("--dtype=float32", "--device=cpu", "--embedding-cache-mb=0", "--media-threads=1")
LOAD = ("--mix=image", "--max-concurrency=32", "--input-len=8", "--output-len=2", "--seed=0")


def bench(llm: servers.Server, *flags: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "report.json"
        command = [sys.executable, "-m", "epd", "bench", f"--url={llm.url}", f"--output-json={path}", *LOAD, *flags]
        subprocess.run(command, cwd=servers.ROOT, check=True, stdout=sys.stderr)
        return json.loads(path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--image-size", default="1920x1080")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        encoders = [
            stack.enter_context(servers.encoder(MIMO_CHECKPOINT, *FLAGS, wait=False)) for _ in range(max(COUNTS))
        ]
        flags = (*FLAGS, "--no-local-encode", "--no-access-log")
        starts = [servers.llm(MIMO_CHECKPOINT, *flags, encoders=encoders[:count], wait=False) for count in COUNTS]
        services = [stack.enter_context(start) for start in starts]
        for count, llm in zip(COUNTS, services, strict=True):
            llm.wait_until(partial(llm.is_ready, encoders=count))
        print("| Encoders | Requests/s | Encoders busy | Language model busy | Advice |")
        for count, llm in zip(COUNTS, services, strict=True):
            report = bench(llm, f"--num-prompts={arguments.requests}", f"--image-size={arguments.image_size}")
            stages = report["stages"]
            busy = " | ".join(f"{stages['busy'][stage]:.0%}" for stage in ("encoders", "language model"))
            print(f"| {count} | {report['requests_per_s']:.1f} | {busy} | {stages['advised_encoders']} |")


if __name__ == "__main__":
    main()
