"""What `epd llm` and `epd prefill` share: an engine, its encoders, and the watch over both, from start to exit."""

import asyncio
import logging
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from prometheus_client import CollectorRegistry, ProcessCollector

from encoder_service.options import EncoderOptions
from llm_service.engine.launch import EngineProcesses
from llm_service.engine.options import EngineOptions
from llm_service.front.encoders.options import PoolOptions
from llm_service.front.encoders.pool import EncoderPool, Encoders
from llm_service.front.encoders.spread import SpreadEncoder
from llm_service.front.encoders.trial import DecodeTrial
from llm_service.front.heap import keep_heap_small
from llm_service.front.prefill.options import PrefillOptions
from llm_service.front.prefill.pool import PrefillPool
from llm_service.front.service import LanguageService
from llm_service.front.watchdog import watch_engine
from llm_service.models.load import check_layout
from llm_service.parallel.hosts import num_local_ranks, torchrun_rank
from llm_service.parallel.ranks import rank_devices
from modeling.device import choose_device, choose_dtype, dtype_name
from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from processors.base import Processor, load_processor
from processors.options import MediaLimits
from protocol.generation import Ready, Report, ToEngine
from protocol.neighbours import await_neighbours
from protocol.options import LinkOptions

log = logging.getLogger(__name__)

DRAIN_SECONDS = 25.0  # the default: inside the 30 that orchestrators allow by default


@dataclass(frozen=True)
class StageOptions:
    model: ModelOptions
    engine: EngineOptions
    pool: PoolOptions
    link: LinkOptions
    limits: MediaLimits
    encoder: EncoderOptions
    prefill: PrefillOptions


class EngineLink(Protocol):
    """`EngineProcesses`, or the way to them through the hub."""

    @property
    def pids(self) -> list[int]: ...

    def send(self, message: ToEngine) -> None: ...

    async def listen(self, on_report: Callable[[Report], None]) -> str: ...


@dataclass(frozen=True)
class Backend:
    """What a front stands on."""

    checkpoint: Checkpoint
    processor: Processor
    ready: Ready
    ranks: EngineLink
    pool: Encoders
    local: SpreadEncoder | None
    registry: CollectorRegistry


@dataclass(frozen=True)
class Stage:
    service: LanguageService
    ready: Ready
    ranks: EngineLink
    local: SpreadEncoder | None

    async def supervise(self, serving: Awaitable[None], drain: Callable[[], None]) -> int:
        """Awaits `serving`. If the engine or the local encoder fails first, calls `drain`.

        Returns the exit status: 1 after a death, and EX_TEMPFAIL (75) if the engine froze.
        """

        async def end_after(failure: Awaitable[str]) -> None:
            reason = "The link to the language model broke."
            try:
                reason = await failure
                log.error("%s Ending its requests and exiting.", reason)
            finally:
                self.service.fail(reason)
                drain()

        async def watch_local() -> None:
            while not (self.local and self.local.fault):
                await asyncio.sleep(1)
            log.error("%s Finishing the requests in progress and exiting.", self.local.fault)
            drain()

        watchdog = asyncio.create_task(end_after(watch_engine(self.service, self.ranks.pids)))
        watchers = [
            asyncio.create_task(end_after(self.ranks.listen(self.service.on_report))),
            asyncio.create_task(watch_local()),
        ]
        await serving
        if watchdog.done():
            return os.EX_TEMPFAIL
        return int(any(watcher.done() for watcher in watchers))


def run_stage(
    options: StageOptions, serve: Callable[[Stage], Awaitable[int]], drain_seconds: float = DRAIN_SECONDS
) -> int:
    """Loads everything, and returns what `serve` does. Under torchrun, only rank 0 serves.

    `drain_seconds` is how long `serve` may go on after SIGTERM.
    """
    return run_backend(options, partial(serve_stage, options, serve), drain_seconds)


def run_backend(options: StageOptions, serve: Callable[[Backend], Awaitable[int]], drain_seconds: float) -> int:
    """As `run_stage`, but with no `LanguageService`."""
    exit_on_sigterm()
    keep_heap_small()
    model = options.model
    checkpoint = Checkpoint(model)
    check_layout(checkpoint, options.engine)
    devices = rank_devices(model.device, num_local_ranks(options.engine))
    dtype = dtype_name(choose_dtype(model.dtype, choose_device(model.device)))
    if torchrun_rank():
        with closing(EngineProcesses(options.engine.num_ranks)) as ranks:
            return asyncio.run(_follow(ranks, options, drain_seconds))
    with ExitStack() as stack:
        processor = load_processor(checkpoint, dtype, options.limits)  # may download weights
        ranks = stack.enter_context(closing(EngineProcesses(options.engine.num_ranks)))
        ranks.load(model, options.engine)
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        # Loaded before the engine starts, which takes for its cache whatever memory is free then.
        local = None
        if options.pool.local_encode:
            local = SpreadEncoder(checkpoint, devices, options.limits, options.encoder, registry)
            stack.callback(local.close)
        await_neighbours()

        async def connect_and_serve() -> int:
            ready = await ranks.start(model, options.engine)
            fingerprint = processor.fingerprint
            trial = DecodeTrial.for_model(model, dtype, options.limits)
            pool = EncoderPool(
                options.pool, options.link, fingerprint, local, registry, hidden_size=ready.row_width, trial=trial
            )
            async with _started(pool):
                return await serve(Backend(checkpoint, processor, ready, ranks, pool, local, registry))

        return asyncio.run(connect_and_serve())


async def serve_stage(options: StageOptions, serve: Callable[[Stage], Awaitable[int]], backend: Backend) -> int:
    """Puts a `LanguageService`, with any prefill workers, over the back end."""
    ready = backend.ready
    send = backend.ranks.send
    registry = backend.registry
    service = LanguageService(
        backend.checkpoint, backend.processor, options.limits, options.engine, ready, send, backend.pool, registry
    )
    async with AsyncExitStack() as stack:
        if options.prefill.prefill:
            fingerprint = backend.processor.fingerprint
            service.prefillers = PrefillPool(options.prefill, options.link, fingerprint, ready, send, registry)
            await stack.enter_async_context(_started(service.prefillers))
        return await serve(Stage(service, ready, backend.ranks, backend.local))


def exit_on_sigterm() -> None:
    """Until a server takes the signal over, and again after it."""
    signal.signal(signal.SIGTERM, _exit)


@asynccontextmanager
async def _started(pool: EncoderPool | PrefillPool) -> AsyncIterator[None]:
    try:
        await pool.start()
        yield
    finally:
        await pool.close()


async def _follow(ranks: EngineProcesses, options: StageOptions, drain_seconds: float) -> int:
    """Told to stop, a rank stays until rank 0 has drained its requests and gone."""
    await ranks.start(options.model, options.engine)
    listening = asyncio.create_task(ranks.listen(lambda _: None))
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    await asyncio.wait([listening, asyncio.create_task(stopping.wait())], return_when=asyncio.FIRST_COMPLETED)
    await asyncio.wait([listening], timeout=drain_seconds + 2)
    if not stopping.is_set():
        log.error("The language model's group has broken up. Exiting, so that it can be restarted.")
    return int(not stopping.is_set())


def _exit(*_: object) -> None:
    raise SystemExit(0)
