"""What prefill apart from decode gains and costs.

python -m benchmarks.split gaps             real weights on two CPU cores, split and not
python -m benchmarks.split handover mimo    published widths and random weights on a GPU
"""

import argparse
import os
import random
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import numpy as np

from benchmarks import sizes
from tests import servers
from tests.paths import SMOLVLM

NUM_STREAMS = 2
NUM_PROMPTS = 10
PROMPT_TOKENS = 2048
HANDOVER_TOKENS = 8192
NUM_REPEATS = 5


def time_to_first_token(llm: servers.Server, num_tokens: int, vocab: int) -> float:
    prompt = random.choices(range(100, vocab), k=num_tokens)
    start = time.perf_counter()
    llm.client.completions.create(model=llm.model, prompt=prompt, max_tokens=1, temperature=0)
    return time.perf_counter() - start


def stream(llm: servers.Server, stop: threading.Event) -> list[float]:
    """When each token came."""
    times = list[float]()
    extra = {"ignore_eos": True, "return_token_ids": True}
    settings = {"prompt": "Once upon a time", "max_tokens": 8000, "temperature": 0, "stream": True, "extra_body": extra}
    with llm.client.completions.create(model=llm.model, **settings) as chunks:
        for chunk in chunks:
            times += [time.perf_counter()] * len(chunk.choices[0].token_ids)
            if stop.is_set():
                break
    return times


def under_long_prompts(name: str, llm: servers.Server) -> float:
    time_to_first_token(llm, PROMPT_TOKENS, 40000)
    stop = threading.Event()
    with ThreadPoolExecutor() as threads:
        streams = [threads.submit(stream, llm, stop) for _ in range(NUM_STREAMS)]
        time.sleep(1)
        start = time.perf_counter()
        ttfts = [time_to_first_token(llm, PROMPT_TOKENS, 40000) for _ in range(NUM_PROMPTS)]
        end = time.perf_counter()
        stop.set()
    gaps = [b - a for times in streams for a, b in pairwise(times.result()) if start < b and a < end]
    median, p99 = np.percentile(gaps, [50, 99]) * 1000
    rates = NUM_PROMPTS * PROMPT_TOKENS / (end - start), len(gaps) / (end - start)
    print(f"| {name} | {median:.0f} | {p99:.0f} | {statistics.median(ttfts):.2f} | {rates[0]:.0f} | {rates[1]:.1f} |")
    return p99


def gaps() -> None:
    first, second = map(str, sorted(os.sched_getaffinity(0))[:2])
    flags = [SMOLVLM, "--device=cpu", "--speech-to-text=none"]
    print("| Service | Median gap, ms | P99 gap, ms | TTFT, s | Prompt tokens/s | Streamed tokens/s |")
    with servers.llm(*flags, prefix=("taskset", "-c", f"{first},{second}"), env={"OMP_NUM_THREADS": "2"}) as llm:
        unsplit = under_long_prompts("unsplit", llm)
    with (
        servers.prefiller(*flags, prefix=("taskset", "-c", second), wait=False) as worker,
        servers.llm(*flags, f"--prefill={worker.url}", prefix=("taskset", "-c", first)) as llm,
    ):
        llm.wait_until(lambda: llm.metric("epd_prefill_workers") == 1)
        split = under_long_prompts("split", llm)
        assert llm.metric("epd_prefill_prompts_total") == 1 + NUM_PROMPTS
    print(f"The P99 gap is {split / unsplit:.2f} of the unsplit service's; the target is at most a third.")


def handover(name: str, num_layers: int) -> None:
    flags = ["--load-format=dummy", "--max-model-len=16384", "--kv-cache-memory-bytes=2000000000", "--enforce-eager"]
    with ExitStack() as stack:
        folder = sizes.MODELS[name](Path(stack.enter_context(tempfile.TemporaryDirectory())), num_layers)
        worker = stack.enter_context(servers.prefiller(folder, *flags, wait=False))
        llm = stack.enter_context(servers.llm(folder, *flags, f"--prefill={worker.url}"))
        medians = []
        for num_workers in (1, 0):
            llm.wait_until(lambda wanted=num_workers: llm.metric("epd_prefill_workers") == wanted)
            _, *runs = (time_to_first_token(llm, HANDOVER_TOKENS, 250) for _ in range(1 + NUM_REPEATS))
            medians.append(statistics.median(runs) * 1000)
            worker.kill()
        assert llm.metric("epd_prefill_prompts_total") == 1 + NUM_REPEATS
        megabytes = llm.metric("epd_prefill_bytes_total") / (1 + NUM_REPEATS) / 1e6
    split, unsplit = medians
    print(f"{name}, {num_layers} layers: {megabytes:.1f} MB; TTFT {split:.0f} ms split and {unsplit:.0f} ms unsplit")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["gaps", "handover"])
    parser.add_argument("model", nargs="?", default="mimo", choices=sizes.MODELS)
    parser.add_argument("--layers", type=int, default=6)
    arguments = parser.parse_args()
    gaps() if arguments.part == "gaps" else handover(arguments.model, arguments.layers)


if __name__ == "__main__":
    main()
