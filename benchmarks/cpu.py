"""SmolVLM2-256M's decode rate on a CPU, in turn with that of a peer's server, over the same HTTP client.

python -m benchmarks.cpu [--peer http://127.0.0.1:8080] [--repeats 7] [-- FLAGS OF epd llm]
"""

import argparse
import statistics
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import openai

from modeling.cores import num_cores
from tests import servers
from tests.paths import SMOLVLM

NUM_TOKENS = 64
NUM_STREAMS = 4
STORY = "Write a very long story, in many paragraphs, about a sailor and the sea."


def stream(client: openai.OpenAI) -> float:
    """Tokens a second after the first. No prompt is seen twice."""
    messages = [{"role": "user", "content": f"{uuid.uuid4().hex[:8]} {STORY}"}]
    chunks = client.chat.completions.create(
        model=SMOLVLM,
        messages=messages,  # type: ignore[call-overload]
        max_tokens=NUM_TOKENS,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True},
    )
    first = None
    for chunk in chunks:
        if chunk.choices and chunk.choices[0].delta.content:
            first = first or time.perf_counter()
    assert first and chunk.usage.completion_tokens == NUM_TOKENS
    return (NUM_TOKENS - 1) / (time.perf_counter() - first)


def streams(client: openai.OpenAI) -> float:
    """Tokens a second over several streams, their prompts included."""
    start = time.perf_counter()
    with ThreadPoolExecutor(NUM_STREAMS) as threads:
        list(threads.map(stream, [client] * NUM_STREAMS))
    return NUM_STREAMS * NUM_TOKENS / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="the URL of a server that has the same model, without /v1")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("flags", nargs="*")
    options = parser.parse_args()
    with servers.llm(SMOLVLM, "--device=cpu", *options.flags, env={"OMP_NUM_THREADS": str(num_cores())}) as server:
        clients = {"epd": server.client}
        if options.peer:
            clients["peer"] = openai.OpenAI(base_url=f"{options.peer}/v1", api_key="none")
        for measure in (stream, streams):
            rates: dict[str, list[float]] = {name: [] for name in clients}
            for _ in range(1 + options.repeats):  # the first warms up
                for name, client in clients.items():
                    rates[name].append(measure(client))
            medians = {name: statistics.median(runs[1:]) for name, runs in rates.items()}
            for name, runs in rates.items():
                print(f"{measure.__name__} {name}: {medians[name]:.1f} ({min(runs[1:]):.1f} to {max(runs[1:]):.1f})")
            if options.peer:
                print(f"{measure.__name__} epd / peer: {medians['epd'] / medians['peer']:.2f}")


if __name__ == "__main__":
    main()
