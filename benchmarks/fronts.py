"""Streamed chat tokens a second through one or more fronts, from an engine that takes no time.

python -m benchmarks.fronts [COUNT ...] [--streams 512] [--tokens 500]

The engine offers each stream a token every 5 ms. The clients are bare sockets in processes of their own.
"""

import argparse
import asyncio
import json
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import httpx
import psutil

from benchmarks import client
from benchmarks.null_engine import STEP_SECONDS
from modeling.cores import num_cores
from tests import servers
from tests.paths import MIMO_CHECKPOINT

FLAGS = ("--no-local-encode", "--device=cpu", "--no-access-log")
TEXT_ONLY = '--hf-overrides={"architectures": ["MiMoV2FlashForCausalLM"]}'


async def stream(port: int, num_tokens: int) -> int:
    """The events that came."""
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": num_tokens, "stream": True}
    content = json.dumps(body)
    headers = f"Host: epd\r\nConnection: close\r\nContent-Length: {len(content)}"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with closing(writer):
        writer.write(f"POST {client.ROUTE} HTTP/1.1\r\n{headers}\r\n\r\n{content}".encode())
        reply = await reader.read()
    assert b"[DONE]" in reply[-100:], reply[-500:]
    return reply.count(b"data: {")


def stream_many(port: int, num_tokens: int, num_streams: int) -> int:
    async def run() -> int:
        return sum(await asyncio.gather(*(stream(port, num_tokens) for _ in range(num_streams))))

    return asyncio.run(run())


def cpu_seconds(llm: servers.Server) -> dict[int, float]:
    """Of each process that a token passes through, by pid."""
    fronts = [child for child in llm.descendants() if "llm_service.api_server" in child.cmdline()]
    return {process.pid: sum(process.cpu_times()[:2]) for process in (psutil.Process(llm.pid), *fronts)}


def measure(llm: servers.Server, clients: ProcessPoolExecutor, shares: list[int], num_tokens: int) -> str:
    port = httpx.URL(llm.url).port or 80
    list(clients.map(partial(stream_many, port, 8), shares))  # to warm up
    before = cpu_seconds(llm)
    start = time.perf_counter()
    num_events = sum(clients.map(partial(stream_many, port, num_tokens), shares))
    seconds = time.perf_counter() - start
    used = [after - before[pid] for pid, after in cpu_seconds(llm).items()]
    total = sum(shares) * num_tokens
    costs = ", ".join(f"{1e6 * spent / total:.1f}" for spent in used)
    return f"{total / seconds:,.0f} | {total / num_events:.2f} | {costs}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("counts", nargs="*", type=int, default=[1, 4])
    parser.add_argument("--streams", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=500)
    arguments = parser.parse_args()
    num_clients = max(1, num_cores() // 3)
    shares = [len(range(place, arguments.streams, num_clients)) for place in range(num_clients)]
    print(f"{num_cores()} cores; the engine offers {arguments.streams / STEP_SECONDS:,.0f} tokens/s.")
    print("| Fronts | Tokens/s | Tokens an event | CPU µs a token: the parent, then each front |")
    with ExitStack() as stack:
        clients = stack.enter_context(ProcessPoolExecutor(num_clients))
        start = partial(servers.llm, MIMO_CHECKPOINT, *FLAGS, runner=("-m", "benchmarks.null_engine"), wait=False)
        started = [stack.enter_context(start(TEXT_ONLY, f"--api-server-count={count}")) for count in arguments.counts]
        for llm in started:
            llm.wait_until(llm.is_ready)
        for count, llm in zip(arguments.counts, started, strict=True):
            print(f"| {count} | {measure(llm, clients, shares, arguments.tokens)} |", flush=True)
            llm.kill()


if __name__ == "__main__":
    main()
