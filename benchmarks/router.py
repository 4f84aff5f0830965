"""vllm-router in front of two replicas: each policy's prefix hit rate, or the goldens while a replica is stopped.

pip install vllm-router && python -m benchmarks.router policies
"""

import argparse
import base64
import io
import itertools
import random
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx
import openai
from openai.types import CompletionUsage
from PIL import Image

from tests import goldens, servers
from tests.paths import MIMO_CHECKPOINT

NUM_CHATS = 24
NUM_TURNS = 5
NUM_CLIENTS = 4
SYSTEM = {"role": "system", "content": "You answer questions about pictures, briefly."}
# As the chart and Compose start it.
HEALTH_FLAGS = [
    "--health-check-endpoint=/ready",
    "--health-check-interval-secs=5",
    "--worker-startup-check-interval=1",
    "--cb-failure-threshold=3",
    "--cb-timeout-duration-secs=10",
]


@dataclass(frozen=True)
class Row:
    policy: str
    has_picture: bool = True
    has_session: bool = False


ROWS = [
    Row("round_robin"),
    Row("consistent_hash", has_session=True),
    Row("consistent_hash"),
    Row("cache_aware"),
    Row("round_robin", has_picture=False),
    Row("cache_aware", has_picture=False),
]


@contextmanager
def router(program: str, policy: str, replicas: list[servers.Server]) -> Iterator[openai.OpenAI]:
    port = servers.free_port()
    command = [program, f"--port={port}", f"--prometheus-port={servers.free_port()}", "--log-level=error"]
    command += [f"--policy={policy}", *HEALTH_FLAGS, "--worker-urls", *(replica.url for replica in replicas)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            while not is_serving(f"http://127.0.0.1:{port}/v1/models"):
                if process.poll() is not None:
                    sys.exit("The router did not start.")
                time.sleep(0.2)
            yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
        finally:
            process.kill()


def is_serving(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False


def ask(client: openai.OpenAI, case: goldens.Case) -> None:
    headers = {"x-session-id": uuid.uuid4().hex}
    case.check(client.chat.completions.create(model="tiny", extra_headers=headers, **case.request(ignore_eos=True)))


def hit_rate(client: openai.OpenAI, seed: int, row: Row) -> float:
    """The cached share of later turns' prompts. After one system prompt, each chat has its own picture or text."""
    generator = random.Random(seed)
    opening = picture if row.has_picture else partial(words, count=60)
    chats = [[SYSTEM, {"role": "user", "content": [opening(generator), words(generator)]}] for _ in range(NUM_CHATS)]

    def take_turn(index: int) -> CompletionUsage:
        headers = {"x-session-id": f"chat-{seed}-{index}"} if row.has_session else {}
        return client.chat.completions.create(
            model="tiny", messages=chats[index], max_tokens=1, extra_headers=headers
        ).usage

    usages = []
    with ThreadPoolExecutor(NUM_CLIENTS) as threads:
        for _ in range(NUM_TURNS):
            usages += threads.map(take_turn, generator.sample(range(NUM_CHATS), NUM_CHATS))
            for chat in chats:
                chat.append({"role": "assistant", "content": words(generator)["text"]})
                chat.append({"role": "user", "content": [words(generator)]})
    later = usages[NUM_CHATS:]
    return sum(usage.prompt_tokens_details.cached_tokens for usage in later) / sum(one.prompt_tokens for one in later)


def picture(generator: random.Random) -> dict:
    file = io.BytesIO()
    Image.frombytes("RGB", (16, 16), generator.randbytes(768)).resize((448, 448)).save(file, "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def words(generator: random.Random, count: int = 10) -> dict:
    return {"type": "text", "text": " ".join(generator.choices(["red", "cat", "left", "why", "sky", "two"], k=count))}


def stop_under_load(client: openai.OpenAI, victim: servers.Server, number: signal.Signals) -> None:
    """Any request that fails, or whose answer is not the golden's, raises."""
    cases = itertools.cycle(goldens.cases("mimo"))
    answered = []
    enough = threading.Event()

    def keep_asking() -> None:
        while not enough.is_set():
            ask(client, case := next(cases))
            answered.append(case)

    with ThreadPoolExecutor(NUM_CLIENTS) as threads:
        clients = [threads.submit(keep_asking) for _ in range(NUM_CLIENTS)]
        try:
            victim.wait_until(lambda: len(answered) >= 20 and victim.metric("epd_requests_in_progress"))
            victim.process.send_signal(number)
            victim.process.wait(60)
            goal = len(answered) + 60
            while len(answered) < goal and not any(client.done() for client in clients):
                time.sleep(0.1)
        finally:
            enough.set()
        for finished in clients:
            finished.result()
    print(f"{number.name} to a replica with requests in progress: all {len(answered)} answers are the goldens'.")


def compare_policies(program: str, start_replica: Callable[[], servers.Server]) -> None:
    replicas = [start_replica(), start_replica()]
    print("Policy            Picture  x-session-id  Cached  Requests to each")
    for seed, row in enumerate(ROWS):
        before = [replica.metric("epd_requests_total") for replica in replicas]
        with router(program, row.policy, replicas) as client:
            rate = hit_rate(client, seed, row)
        counts = [int(replica.metric("epd_requests_total") - n) for replica, n in zip(replicas, before, strict=True)]
        print(f"{row.policy:<18}{row.has_picture!s:<9}{row.has_session!s:<14}{rate:<8.1%}{counts}", flush=True)
    print(f"One replica, with no router: {hit_rate(replicas[0].client, len(ROWS), ROWS[0]):.1%}")


def stop_replicas(program: str, start_replica: Callable[[], servers.Server]) -> None:
    survivor = start_replica()
    for number in (signal.SIGTERM, signal.SIGKILL):
        victim = start_replica()
        with router(program, "consistent_hash", [survivor, victim]) as client:
            stop_under_load(client, victim, number)


def main() -> None:
    items = {"policies": compare_policies, "stops": stop_replicas}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("item", choices=items)
    parser.add_argument("--router", type=Path, default="vllm-router", help="its executable")
    arguments = parser.parse_args()
    with ExitStack() as stack:

        def start_replica() -> servers.Server:
            flags = ["--dtype=float32", "--served-model-name=tiny", "--log-level=warning"]
            return stack.enter_context(servers.llm(MIMO_CHECKPOINT, *flags))

        items[arguments.item](str(arguments.router), start_replica)


if __name__ == "__main__":
    main()
