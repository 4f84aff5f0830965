"""A deployment in virtual time: the real scheduler, service and encoder pool, with timed waits for steps and towers."""

import asyncio
import hashlib
import itertools
import selectors
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import aclosing
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeVar
from unittest import mock

import numpy as np
from prometheus_client import CollectorRegistry

from epd.bench.trace import Trace
from llm_service.engine.engine import Engine
from llm_service.engine.options import EngineOptions
from llm_service.engine.scheduling.cache import CacheManager, CacheShape
from llm_service.engine.scheduling.plan import Plan, Sampled
from llm_service.engine.scheduling.scheduler import Scheduler
from llm_service.engine.scheduling.units import UnitLedger
from llm_service.front.encoders.options import PoolOptions
from llm_service.front.encoders.pool import EncoderPool
from llm_service.front.service import LanguageService
from llm_service.front.tally import Tally
from processors.layout import Prompt, Work
from protocol.addresses import Address
from protocol.generation import Ready, Sampling, Span, ToEngine
from protocol.messages import Cancel, Credit, Encode, Message, Result, Status
from protocol.options import LinkOptions
from protocol.units import Encoded, Fingerprint, Unit

NUM_RANKS = 8
STEP_TOKENS = 8192
PAGE_SIZE = 256  # larger than a real one only to spare the simulation's own time; the cache never fills
NUM_PAGES = 40_000
TEXT_TOKENS = 128
OUTPUT_TOKENS = 128

T = TypeVar("T")


@dataclass(frozen=True)
class Costs:
    """Milliseconds, interpolated between the sizes that were measured."""

    decode_ms: dict[int, float]  # by requests
    prefill_ms: dict[int, float]  # by tokens
    unit_rows: int
    unit_ms: float
    row_bytes: int

    def step_seconds(self, num_decodes: int, num_prefill_tokens: int) -> float:
        ms = _interpolate(self.decode_ms, num_decodes)
        if num_prefill_tokens:
            ms = max(ms, _interpolate(self.prefill_ms, num_prefill_tokens + num_decodes))
        return ms / 1000


def _interpolate(table: dict[int, float], size: int) -> float:
    return float(np.interp(size, list(table), list(table.values())))


class VirtualLoop(asyncio.SelectorEventLoop):
    """It jumps to its next timer rather than sleep."""

    def __init__(self) -> None:
        self.now = 0.0
        self.engine_ahead = 0.0  # the engine has run a whole step at once, and the rest have yet to live through it
        loop = self

        class Selector(selectors.SelectSelector):
            def select(self, timeout: float | None = None) -> Any:
                loop.now += timeout or 0.0
                return super().select(0)

        super().__init__(Selector())

    def time(self) -> float:
        return self.now


def run_virtually(work: Coroutine[None, None, T]) -> T:
    loop = VirtualLoop()

    def clock() -> float:
        return loop.now + loop.engine_ahead

    with (
        mock.patch.multiple("time", monotonic=clock, perf_counter=clock),
        asyncio.Runner(loop_factory=lambda: loop) as runner,
    ):
        return runner.run(work)


class _EncoderLink:
    """Stands for a `Link`, and for the encoder behind it, which takes one unit at a time."""

    credit = Credit(num_jobs=1024, num_bytes=1 << 30)
    round_trip = 0.0
    is_local = False

    def __init__(self, costs: Costs, address: Address) -> None:
        self.address = address
        self.status = Status(pace={"vision": costs.unit_ms / 1000 / costs.unit_rows})
        self._costs = costs
        self._jobs: dict[int, Unit] = {}
        self._has_jobs = asyncio.Event()

    async def open(self, *_: object) -> None:
        pass

    def close(self) -> None:
        pass

    def send(self, message: Message, _: object = None) -> None:
        if isinstance(message, Encode):
            self._jobs[message.job] = message.unit
            self._has_jobs.set()
        elif isinstance(message, Cancel):
            self._jobs.pop(message.job, None)

    async def receive(self) -> tuple[Message, memoryview]:
        while not self._jobs:
            self._has_jobs.clear()
            await self._has_jobs.wait()
        job = next(iter(self._jobs))
        unit = self._jobs.pop(job)
        await asyncio.sleep(self._costs.unit_ms / 1000)
        return Result(job, cached=False), _rows(unit)


class _Replica:
    """The language model's GPUs. With no encoder, each also has a tower, and all wait while any runs it."""

    def __init__(self, costs: Costs) -> None:
        self.inbox = asyncio.Queue[ToEngine | None]()
        self._costs = costs
        self._units: deque[tuple[Unit, Future[Encoded]]] = deque()
        options = EngineOptions()
        scheduler = Scheduler(
            [CacheManager(CacheShape(PAGE_SIZE, {None: NUM_PAGES}), reuse=False)],
            UnitLedger(options.max_embedding_bytes // costs.row_bytes),
            num_seats=options.max_num_seqs,
            max_step_tokens=STEP_TOKENS,
        )
        executor: Any = mock.Mock(start=self._start_step)
        executor.runner = SimpleNamespace(embeddings={}, model=mock.Mock(sizes=SimpleNamespace(num_experts=0)))
        self._engine = Engine(scheduler, executor, plan_ahead=False)

    def submit(self, unit: Unit, *_: object) -> Future[Encoded]:
        """As a local encoder's."""
        future = Future[Encoded]()
        self._units.append((unit, future))
        self.inbox.put_nowait(None)
        return future

    async def run(self, service: LanguageService) -> None:
        loop = asyncio.get_running_loop()
        assert isinstance(loop, VirtualLoop)
        engine = self._engine
        while True:
            await self._encode_one_round()
            while not self.inbox.empty():
                self._receive(self.inbox.get_nowait())
            service.on_report(engine.report([], engine.take_needs()))
            outputs = engine.step()
            seconds = loop.engine_ahead
            loop.engine_ahead = 0.0
            await asyncio.sleep(seconds)
            service.on_report(engine.report(outputs or [], engine.take_needs()))
            if outputs is None and not self._units:
                self._receive(await self.inbox.get())

    def _receive(self, message: ToEngine | None) -> None:
        if message is not None:
            self._engine.receive(message)

    async def _encode_one_round(self) -> None:
        batch = [self._units.popleft() for _ in range(min(NUM_RANKS, len(self._units)))]
        if batch:
            await asyncio.sleep(self._costs.unit_ms / 1000)
            for unit, future in batch:
                future.set_result(Encoded(_rows(unit), cached=False))
            await asyncio.sleep(1e-6)  # for the rows to reach the engine

    def _start_step(self, plan: Plan) -> Callable[[], Sampled]:
        chunks = plan.step.chunks
        num_prefill_tokens = sum(len(chunk.token_ids) for chunk in chunks if chunk.is_long)
        num_decodes = sum(not chunk.is_long for chunk in chunks)
        loop: Any = asyncio.get_running_loop()

        def wait() -> Sampled:
            loop.engine_ahead += self._costs.step_seconds(num_decodes, num_prefill_tokens)
            return Sampled({index: [1] for index, chunk in enumerate(chunks) if chunk.samples})

        return wait


class Deployment:
    """One replica of eight GPUs, and `num_encoders` more. With none, the replica encodes for itself."""

    def __init__(self, costs: Costs, num_encoders: int) -> None:
        self.registry = CollectorRegistry()
        self._costs = costs
        self._num_encoders = num_encoders
        self._numbers = itertools.count()
        self._replica = _Replica(costs)
        local: Any = None if num_encoders else self._replica
        options = PoolOptions(encoder=tuple(f"ipc://encoder-{index}" for index in range(num_encoders)))
        fingerprint = Fingerprint("simulated", "bfloat16", "none")
        self._pool = EncoderPool(options, LinkOptions(), fingerprint, local, self.registry, hidden_size=1)
        unused = mock.Mock()
        ready = Ready(max_model_len=1 << 20, vocab_size=2)
        send = self._replica.inbox.put_nowait
        self._service = LanguageService(unused, unused, unused, EngineOptions(), ready, send, self._pool, self.registry)

    async def __aenter__(self) -> "Deployment":
        self._running = asyncio.create_task(self._replica.run(self._service))
        with mock.patch("protocol.fleet.Link", lambda _, address, __: _EncoderLink(self._costs, address)):
            await self._pool.start()
            while self._pool.num_encoders < self._num_encoders:
                await asyncio.sleep(0.01)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._running.cancel()
        await self._pool.close()

    async def ask(self, num_units: int) -> Trace:
        """One request, with media that no other has."""
        loop = asyncio.get_running_loop()
        name = str(next(self._numbers))
        trace = Trace("image", loop.time())
        outputs = self._service.generate(name, self._prompt(name, num_units), Sampling(OUTPUT_TOKENS), Tally())
        async with aclosing(outputs):
            async for output in outputs:
                trace.times.append(loop.time())
                trace.counts.append(len(output.token_ids))
        trace.ended = loop.time()
        return trace

    def _prompt(self, name: str, num_units: int) -> Prompt:
        num_rows = self._costs.unit_rows
        prompt = Prompt([0] * (num_units * num_rows + TEXT_TOKENS))
        for index in range(num_units):
            key = hashlib.sha256(f"{name} {index}".encode()).digest()
            prompt.spans.append(Span(key, start=index * num_rows, offset=0, count=num_rows, num_rows=num_rows))
            unit = Unit(key, source=key, tower="vision", recipe=b"", num_rows=num_rows, cost=num_rows)
            prompt.work[key] = Work(unit, source=b"", part="")
        return prompt


def _rows(unit: Unit) -> memoryview:
    """One value to a row."""
    return memoryview(bytes(2 * unit.num_rows))
