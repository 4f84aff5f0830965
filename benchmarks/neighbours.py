"""What one heavy client does to its neighbours: another stream's worst gap, `/health`, and a one-token chat.

python -m benchmarks.neighbours [CASE ...]

The model is the tiny MiMo. For the cases that need them, it has a real model's vocabulary and context, at random.
"""

import argparse
import json
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import httpx
import psutil

from tests import heavy_requests as heavy
from tests import servers
from tests.paths import MIMO_CHECKPOINT

CONTEXT = 8192
COMMON = ("--dtype=float32", "--speech-to-text=none", "--no-access-log")
LARGE = json.dumps({"vocab_size": 151_936, "max_position_embeddings": 1 << 20})

Cases = dict[str, Callable[[], list[tuple[str, dict[str, Any]]]]]
SETTINGS: list[tuple[tuple[str, ...], Cases]] = [
    (
        ("--load-format=dummy", f"--hf-overrides={LARGE}", f"--max-model-len={1 << 20}"),
        {
            "long-text": lambda: [heavy.long_text()],
            "long-markup": lambda: [heavy.long_text(sentence="<|im_end|>")],
            "biases": lambda: [heavy.many_biases()],
        },
    ),
    (
        (f"--max-model-len={CONTEXT}",),
        {
            "alone": list,
            "enum": lambda: [heavy.large_enum()],
            "slow-schemas": lambda: [heavy.slow_schema(seed) for seed in range(8)],
            "scored-prompts": lambda: [heavy.scored_prompts()],
            "overlong-prompts": lambda: [heavy.overlong_prompts(CONTEXT)],
        },
    ),
    ((f"--max-model-len={CONTEXT}", "--max-queued-requests=8"), {"many-prompts": lambda: [heavy.many_prompts()]}),
]


class Neighbours:
    """Each keeps asking on a thread of its own, and notes its longest wait."""

    def __init__(self, url: str) -> None:
        self._http = httpx.Client(base_url=url, trust_env=False, timeout=300)
        self._is_over = threading.Event()
        self.worst = dict.fromkeys(("gap", "health", "chat"), 0.0)

    @contextmanager
    def asking(self) -> Iterator[None]:
        route, body = heavy.chat(max_tokens=1)
        with ThreadPoolExecutor(3) as threads:
            runs = [
                threads.submit(self._stream),
                threads.submit(self._poll, "health", lambda: self._http.get("/health")),
                threads.submit(self._poll, "chat", lambda: self._http.post(route, json=body)),
            ]
            try:
                time.sleep(1)
                yield
                time.sleep(0.5)
            finally:
                self._is_over.set()
        for run in runs:
            run.result()

    def _stream(self) -> None:
        route, body = heavy.chat(max_tokens=2000, ignore_eos=True, stream=True)
        while not self._is_over.is_set():
            with self._http.stream("POST", route, json=body) as response:
                response.raise_for_status()
                last = time.perf_counter()
                for _ in response.iter_raw():
                    self._note("gap", last)
                    last = time.perf_counter()
                    if self._is_over.is_set():
                        break

    def _poll(self, name: str, ask: Callable[[], httpx.Response]) -> None:
        while not self._is_over.wait(0.05):
            start = time.perf_counter()
            ask().raise_for_status()
            self._note(name, start)

    def _note(self, name: str, since: float) -> None:
        self.worst[name] = max(self.worst[name], time.perf_counter() - since)


def measure(server: Any, name: str, requests: list[tuple[str, dict[str, Any]]]) -> None:
    bodies = [(route, json.dumps(body).encode()) for route, body in requests]
    front = psutil.Process(server.pid)
    peak_bytes = 0
    neighbours = Neighbours(server.url)

    def post(route: str, body: bytes) -> int:
        return httpx.post(server.url + route, content=body, trust_env=False, timeout=300).status_code

    with neighbours.asking(), ThreadPoolExecutor(8) as threads:
        start = time.perf_counter()
        posts = [threads.submit(post, route, body) for route, body in bodies]
        while not all(one.done() for one in posts):
            peak_bytes = max(peak_bytes, front.memory_info().rss)
            time.sleep(0.02)
        seconds = time.perf_counter() - start
    peak_bytes = max(peak_bytes, front.memory_info().rss)
    statuses = ", ".join(sorted({str(one.result()) for one in posts}))
    waits = " | ".join(f"{wait:.2f}" for wait in neighbours.worst.values())
    print(f"| {name} | {statuses} | {seconds:.1f} | {waits} | {peak_bytes >> 20} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*")
    wanted = parser.parse_args().cases
    print("| Case | Status | Seconds | Worst gap | Worst /health | Worst chat | Front's peak MiB |")
    for flags, cases in SETTINGS:
        if names := [name for name in cases if name in wanted or not wanted]:
            with servers.llm(MIMO_CHECKPOINT, *COMMON, *flags) as server:
                for name in names:
                    measure(server, name, cases[name]())


if __name__ == "__main__":
    main()
