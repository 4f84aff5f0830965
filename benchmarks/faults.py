"""A seeded run of mixed requests on the tiny MiMo checkpoint, while workers are killed, frozen and cut off.

python -m benchmarks.faults [--requests 5000] [--seed 0] [--fronts 1]

The seed fixes the requests, the faults, and the request at which each fault is due. A bad client comes beside
every 200 requests. Exits with 1 if a check fails.
"""

import argparse
import asyncio
import itertools
import json
import random
import secrets
import signal
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import httpx
import psutil
from tqdm import tqdm

from benchmarks import client, network
from benchmarks.bad_clients import PATIENCE_SECONDS, BadClients
from benchmarks.client import Answer, Json
from tests import goldens, servers
from tests.paths import MEDIA, MIMO_CHECKPOINT

CONCURRENCY = 24
MIX = {"image": 45, "golden": 33, "bad file": 10, "disconnect": 12}
REQUESTS_PER_ROUND = 500  # of one fault for each worker
REQUESTS_PER_BAD_CLIENT = 200
REQUEST_SECONDS = 100  # within which any other request must end
LONG_SECONDS = 8  # a freeze or partition outlasts the 6 s after which a worker is given up
NUM_REPLAYS = 200  # of the distinct images, asked again once the faults are over
MAX_GROWTH = 0.05
LONG_RUN = 2000  # requests. A shorter run is still filling its caches, and its one round of faults may miss a stage
FLAGS = ("--dtype=float32", "--device=cpu", "--embedding-cache-mb=2", "--decoded-media-mb=16")
ENGINE_FLAGS = ("--kv-cache-memory-bytes=8000000", "--max-num-seqs=16")
LLM_FLAGS = (f"--request-timeout={PATIENCE_SECONDS}", "--min-remote-prefill-tokens=64")
ENGINE_GAUGES = (
    "epd_requests_in_progress",
    "epd_requests_running",
    "epd_requests_waiting",
    "epd_media_bytes_in_use",
    "epd_embedding_bytes_in_use",
    "epd_kv_pages_in_use",
    "epd_pool_units_in_flight",
)


@dataclass(frozen=True)
class Stage:
    """A kind of worker."""

    connected: str  # the language service's gauge of these workers
    gauges: tuple[str, ...]  # a worker's own, which must return to zero


ENCODER = Stage(
    "epd_pool_encoders",
    ("epd_encoder_queued_units", "epd_encoder_queued_seconds", "epd_encoder_source_bytes", "epd_encoder_decoded_bytes"),
)
PREFILLER = Stage("epd_prefill_workers", ENGINE_GAUGES)


@dataclass
class Victim:
    name: str
    stage: Stage
    launch: Callable[[], AbstractContextManager[servers.Server]]  # at the same address each time, without waiting
    faults: tuple[str, ...]
    far_side: network.FarSide | None = None
    server: servers.Server = field(init=False)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # one fault at a time


def encoders(flags: list[str], far: network.FarSide | None) -> list[Victim]:
    """The first of each stage is never restarted, so that its memory can be watched."""
    encoder = partial(servers.encoder, MIMO_CHECKPOINT, *flags, wait=False)
    steady = partial(encoder, prefix=far.prefix, host=far.host) if far else encoder
    return [
        Victim("encoder 0", ENCODER, steady, ("partition", "freeze", "pause") if far else ("freeze", "pause"), far),
        Victim("encoder 1", ENCODER, partial(encoder, port=servers.free_port()), ("kill", "restart")),
        Victim("encoder 2", ENCODER, partial(encoder, port=servers.free_port()), ("freeze", "kill", "slowdown")),
    ]


def prefillers(flags: list[str]) -> list[Victim]:
    worker = partial(servers.prefiller, MIMO_CHECKPOINT, *flags, wait=False)
    return [
        Victim("prefill worker 0", PREFILLER, worker, ("slowdown", "freeze", "pause")),
        Victim("prefill worker 1", PREFILLER, partial(worker, port=servers.free_port()), ("freeze", "kill", "restart")),
    ]


@dataclass(frozen=True)
class Order:
    kind: str
    body: Json
    case: goldens.Case | None = None
    seconds: float = 0.0  # until a disconnect


def orders(rng: random.Random) -> Iterator[Order]:
    cases = [(case, case.request(ignore_eos=True)) for case in goldens.cases("mimo")]
    manifest = json.loads((MEDIA / "manifest.json").read_text())
    rejects = [(e["kind"], (MEDIA / e["file"]).read_bytes()) for e in manifest if e["expect"] == "reject"]
    while True:
        (kind,) = rng.choices(list(MIX), list(MIX.values()))
        stream = rng.random() < 0.5
        if kind == "bad file":
            yield Order(kind, client.about(*rng.choice(rejects), stream=stream))
            continue
        if kind == "golden" or (kind == "disconnect" and rng.random() < 0.5):
            case, request = rng.choice(cases)
            body = request | request["extra_body"] | {"stream": stream, "cache_salt": str(rng.randrange(40))}
            del body["extra_body"]
        else:
            image = client.noise(rng.getrandbits(64), rng.randrange(32, 256), rng.randrange(32, 256))
            case = None
            body = client.about("image", image, stream=stream)
        if kind == "disconnect":
            yield Order(kind, body | {"max_tokens": 64}, seconds=rng.choice([0.01, 0.1, 1.0]) * rng.random())
        else:
            yield Order(kind, body, case)


class Check(NamedTuple):
    name: str
    seen: str
    passed: bool | None = None


class Run:
    def __init__(
        self, stack: ExitStack, far: network.FarSide | None, num_requests: int, seed: int, num_fronts: int = 1
    ) -> None:
        self._stack = stack
        self._num_requests = num_requests
        self._seed = seed
        flags = [*FLAGS, f"--shared-key={secrets.token_hex(16)}"]
        self._launched: list[servers.Server] = []
        self._victims = encoders(flags, far)
        flags += [*ENGINE_FLAGS, *(f"--encoder={self._launch(victim).url}" for victim in self._victims)]
        self._victims += (workers := prefillers(flags))
        flags += [f"--prefill={self._launch(victim).url}" for victim in workers]
        flags.append(f"--api-server-count={num_fronts}")
        self._llm = stack.enter_context(servers.llm(MIMO_CHECKPOINT, *flags, *LLM_FLAGS, wait=False))
        self._http = client.connect()
        vocab_size = json.loads((MIMO_CHECKPOINT / "config.json").read_text())["vocab_size"]
        self._bad_clients = BadClients(self._http, self._llm, vocab_size)
        self._misbehaved: Counter[str] = Counter()
        self._sent: Counter[str] = Counter()
        self._struck: Counter[str] = Counter()
        self._wrong: list[str] = []
        self._images: list[tuple[Json, Answer]] = []
        self._memory: defaultdict[str, list[int]] = defaultdict(list)  # a sample for each hundredth of the requests

    async def run(self) -> list[Check]:
        async with self._http as http:
            await client.until(http, self._llm, self._all_connected, PATIENCE_SECONDS)
            await self._send_all()
            await client.until(http, self._llm, self._all_connected, PATIENCE_SECONDS)
            in_use = await self._in_use()
            counts = await client.metrics(http, self._llm)
            num_replayed = await self._replay()
        return self._checks(counts, in_use, num_replayed)

    async def _send_all(self) -> None:
        schedule = self._schedule(random.Random(self._seed))
        numbered = zip(range(self._num_requests), orders(random.Random(self._seed)), strict=False)
        bad_kinds = itertools.cycle(self._bad_clients.kinds)
        progress = tqdm(total=self._num_requests, unit="request", mininterval=10)

        async def send() -> None:
            for number, order in numbered:
                for victim, fault in schedule[number]:
                    tasks.create_task(self._strike(victim, fault))
                if (number + 1) % REQUESTS_PER_BAD_CLIENT == 0:
                    tasks.create_task(self._misbehave(next(bad_kinds), number))
                if (number + 1) % max(1, self._num_requests // 100) == 0:
                    self._sample_memory()
                    progress.set_postfix({name: f"{sizes[-1] >> 20} MiB" for name, sizes in self._memory.items()})
                await self._send(number, order)
                progress.update()

        with progress:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(CONCURRENCY):
                    tasks.create_task(send())

    def _checks(self, counts: dict[str, float], in_use: list[str], num_replayed: int) -> list[Check]:
        num_ended = counts["epd_responses_total"]
        num_sent = self._num_requests + self._bad_clients.num_requests
        num_remote = counts["epd_prefill_prompts_total"]
        num_answers = self._sent["image"] + self._sent["golden"]
        is_long = self._num_requests >= LONG_RUN
        all_retries = counts["epd_prefill_retries_total"] + counts["epd_pool_retries_total"]

        def hit(name: str, prefix: str) -> Check:
            retries = counts[f"{prefix}_retries_total"]
            fallbacks = counts[f"{prefix}_fallbacks_total"]
            was_hit = retries > 0 if is_long else all_retries > 0
            return Check(name, f"{retries:.0f} retries, {fallbacks:.0f} fallbacks", was_hit)

        wrong = "; ".join(self._wrong[:5]) or "0"
        growth = {name: _growth(samples) for name, samples in self._memory.items()}
        growths = ", ".join(f"{name} {share:+.1%}" for name, share in growth.items())
        has_levelled = max(growth.values()) < MAX_GROWTH if is_long else None
        num_tracebacks = sum(server.log.count("Traceback") for server in [self._llm, *self._launched])
        return [
            Check("Requests", _listed(self._sent)),
            Check("Bad clients", _listed(self._misbehaved)),
            Check("Faults", _listed(self._struck)),
            Check("Prompts prefilled by a worker", f"{num_remote:.0f}", 0 < num_remote < num_answers),
            hit("Prompts hit by a fault", "epd_prefill"),
            hit("Units hit, of the language service's own", "epd_pool"),
            Check("Endings counted by the server", f"{num_ended:.0f}", num_ended == num_sent),
            Check(f"Wrong endings or tokens ({num_replayed} images replayed)", wrong, not self._wrong),
            Check("Gauges above zero at the end", ", ".join(in_use) or "0", not in_use),
            Check("Tracebacks in the logs", str(num_tracebacks), not num_tracebacks),
            Check("Memory over the second half", growths, has_levelled),
        ]

    def _launch(self, victim: Victim) -> servers.Server:
        victim.server = self._stack.enter_context(victim.launch())
        self._launched.append(victim.server)
        return victim.server

    def _schedule(self, rng: random.Random) -> defaultdict[int, list[tuple[Victim, str]]]:
        """Each victim takes its faults in turn. In every third round, from the first, all are struck at once."""
        schedule: defaultdict[int, list[tuple[Victim, str]]] = defaultdict(list)
        num_rounds = max(1, self._num_requests // REQUESTS_PER_ROUND)
        length = self._num_requests // num_rounds
        turns = [itertools.cycle(victim.faults) for victim in self._victims]
        for index in range(num_rounds):
            due = [index * length + rng.randrange(length // 4, 3 * length // 4) for _ in self._victims]
            for victim, faults, number in zip(self._victims, turns, due, strict=True):
                schedule[number if index % 3 else due[0]].append((victim, next(faults)))
        return schedule

    async def _strike(self, victim: Victim, fault: str) -> None:
        async with victim.lock:
            self._struck[fault] += 1
            process = victim.server.process
            if fault == "partition":
                assert victim.far_side
                victim.far_side.set_link("down")
                await asyncio.sleep(LONG_SECONDS)
                victim.far_side.set_link("up")
            elif fault in ("freeze", "pause"):
                process.send_signal(signal.SIGSTOP)
                await asyncio.sleep(LONG_SECONDS if fault == "freeze" else 2)
                process.send_signal(signal.SIGCONT)
            elif fault == "slowdown":  # to a twentieth, with its heartbeat still in time
                for _ in range(LONG_SECONDS):
                    process.send_signal(signal.SIGSTOP)
                    await asyncio.sleep(0.95)
                    process.send_signal(signal.SIGCONT)
                    await asyncio.sleep(0.05)
            else:
                process.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
                if await asyncio.to_thread(process.wait) and fault == "restart":
                    self._note_wrong(f"{victim.name} drained with status {process.returncode}")
                if fault == "kill":  # stays down, so that a round against all workers leaves none
                    await asyncio.sleep(LONG_SECONDS)
                self._launch(victim)
                await client.until(self._http, victim.server, lambda _: True, PATIENCE_SECONDS)

    async def _send(self, number: int, order: Order) -> None:
        self._sent[order.kind] += 1
        if order.kind == "disconnect":
            return await client.ask_and_leave(self._llm, order.body, order.seconds)
        try:
            answer = await asyncio.wait_for(client.ask(self._http, self._llm, order.body), REQUEST_SECONDS)
        except (httpx.HTTPError, TimeoutError) as error:
            return self._note_wrong(f"request {number} ({order.kind}): {error!r}")
        if order.kind == "bad file":
            is_right = answer.status == 400 and "messages[0].content[0]" in answer.endings[0]
        elif order.case:
            is_right = answer.gives(order.case.token_ids, order.case.logprobs)
        else:
            is_right = answer.is_whole and len(answer.token_ids) == order.body["max_tokens"]
            self._images.append((order.body, answer))
        if not is_right:
            self._note_wrong(f"request {number} ({order.kind}): {answer.status} {answer.endings} {answer.token_ids}")

    async def _misbehave(self, kind: str, number: int) -> None:
        self._misbehaved[kind] += 1
        try:
            wrong = await self._bad_clients.kinds[kind](number)
        except (httpx.HTTPError, OSError) as error:
            wrong = repr(error)
        if wrong:
            self._note_wrong(f"the bad client beside request {number} ({kind}): {wrong}")

    def _note_wrong(self, description: str) -> None:
        self._wrong.append(description)
        tqdm.write(description, sys.stderr)

    async def _replay(self) -> int:
        """The slowest are those that met a fault."""
        slowest = sorted(self._images, key=lambda pair: -pair[1].ttft)[: min(NUM_REPLAYS, self._num_requests // 10)]
        for body, first in slowest:
            again = await client.ask(self._http, self._llm, body | {"cache_salt": "replay"})
            if not again.gives(first.token_ids, first.logprobs):
                self._note_wrong(f"an image gave {first.token_ids}, and then {again.token_ids}")
        return len(slowest)

    def _all_connected(self, values: dict[str, float]) -> bool:
        wanted = Counter(victim.stage.connected for victim in self._victims)
        return all(values[gauge] == count for gauge, count in wanted.items())

    async def _in_use(self) -> list[str]:
        left = []
        for server, gauges in [(self._llm, ENGINE_GAUGES), *((v.server, v.stage.gauges) for v in self._victims)]:
            with suppress(TimeoutError):  # a worker takes 35 s to give up on a caller that was cut off
                await client.until(self._http, server, lambda now, names=gauges: not any(now[n] for n in names), 45)
            values = await client.metrics(self._http, server)
            left += [f"{name} {values[name]:g}" for name in gauges if values[name]]
        return left

    def _sample_memory(self) -> None:
        lasting = {victim.name: victim.server for victim in self._victims if not {"kill", "restart"} & {*victim.faults}}
        processes = {name: [psutil.Process(server.pid), *server.descendants()] for name, server in lasting.items()}
        processes["fronts"] = [psutil.Process(self._llm.pid), *self._running("llm_service.api_server")]
        processes["engine"] = self._running("llm_service.engine.process")
        processes["trial decoder"] = self._running("llm_service.front.encoders.trial")
        for name, group in processes.items():
            self._memory[name].append(sum(map(_own_bytes, group)))

    def _running(self, module: str) -> list[psutil.Process]:
        found = []
        for child in self._llm.descendants():
            with suppress(psutil.NoSuchProcess):  # a grammar's trial comes and goes
                if module in child.cmdline():
                    found.append(child)
        return found


def _own_bytes(process: psutil.Process) -> int:
    """Resident bytes less the mapped files, whose constant hundreds of megabytes would hide a leak."""
    try:
        info = process.memory_info()
    except psutil.NoSuchProcess:  # the trial decoder has just been replaced
        return 0
    return info.rss - info.shared


def _growth(samples: list[int]) -> float:
    return statistics.median(samples[-5:]) / statistics.median(samples[: len(samples) // 2][-5:]) - 1


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count}" for name, count in sorted(counts.items()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fronts", type=int, default=1)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        far = stack.enter_context(network.far_side()) if network.isolate("benchmarks.faults") else None
        checks = asyncio.run(Run(stack, far, arguments.requests, arguments.seed, arguments.fronts).run())
    if far is None:
        print("Network namespaces are not permitted here, so there was no partition.")
    for name, seen, passed in checks:
        print(f"| {name} | {seen} | {'' if passed is None else 'pass' if passed else 'miss'} |")
    return int(any(passed is False for _, _, passed in checks))


if __name__ == "__main__":
    sys.exit(main())
