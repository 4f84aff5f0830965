"""`epd llm`: the front process, from start to exit."""

import asyncio
import logging
import signal
import socket
from contextlib import ExitStack, closing

import uvicorn
from prometheus_client import CollectorRegistry, ProcessCollector

from encoder_service.encoder import Encoder
from encoder_service.options import EncoderOptions
from llm_service.api.app import create_app
from llm_service.api.options import ApiOptions
from llm_service.encoders.options import PoolOptions
from llm_service.encoders.pool import EncoderPool
from llm_service.encoders.trial import DecodeTrial
from llm_service.engine.launch import EngineProcesses
from llm_service.engine.options import EngineOptions
from llm_service.models.load import check_layout
from llm_service.service import LanguageService
from llm_service.watchdog import watch_engine
from modeling.checkpoint import Checkpoint
from modeling.device import choose_device, choose_dtype, dtype_name
from modeling.options import ModelOptions
from processors.base import load_processor
from processors.options import MediaLimits
from protocol.errors import SetupError
from protocol.options import LinkOptions

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 25  # inside the 30 that orchestrators allow by default


def run(
    model: ModelOptions,
    engine: EngineOptions,
    api: ApiOptions,
    pool: PoolOptions,
    link: LinkOptions,
    limits: MediaLimits,
    encoder: EncoderOptions,
) -> int:
    """Serves until a signal (0) or until a rank or the local encoder dies (1)."""
    signal.signal(signal.SIGTERM, _exit)  # uvicorn takes over while it serves, and passes the signal on afterwards
    checkpoint = Checkpoint(model)
    check_layout(checkpoint, engine)
    dtype = dtype_name(choose_dtype(model.dtype, choose_device(model.device)))
    with ExitStack() as stack:
        listener = stack.enter_context(_bind(api))
        processor = load_processor(checkpoint, dtype, limits)  # may download weights
        ranks = stack.enter_context(closing(EngineProcesses(engine.num_ranks)))
        # Loaded before the engine, which takes for its cache whatever memory is free then.
        local = None
        if pool.local_encode:
            local = stack.enter_context(closing(Encoder(checkpoint, limits, encoder, fallback=True)))
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        async def serve() -> int:
            trial = DecodeTrial.for_model(model, processor.fingerprint.dtype, limits)
            width = checkpoint.config.get("text_config", checkpoint.config).get("hidden_size")
            encoders = EncoderPool(pool, link, processor.fingerprint, local, registry, hidden_size=width, trial=trial)
            ready = await ranks.start(model, engine)
            await encoders.start()
            try:
                service = LanguageService(checkpoint, processor, limits, engine, ready, ranks.send, encoders, registry)
                return await _serve_http(service, ranks, local, api, listener)
            finally:
                await encoders.close()

        return asyncio.run(serve())


async def _serve_http(
    service: LanguageService, ranks: EngineProcesses, local: Encoder | None, api: ApiOptions, listener: socket.socket
) -> int:
    config = uvicorn.Config(
        create_app(service, api),
        log_config=None,
        log_level="warning",
        access_log=False,
        timeout_keep_alive=75,  # longer than clients keep an idle connection, so none is closed as they reuse it
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    server = uvicorn.Server(config)

    async def watch() -> None:
        reason = "The link to the language model broke."
        try:
            reason = await ranks.listen(service.on_report)
            log.error("%s Ending its requests and exiting.", reason)
        finally:
            service.fail(reason)
            server.should_exit = True

    async def watch_local() -> None:
        while not (local and local.fault):
            await asyncio.sleep(1)
        log.error("%s Finishing the requests in progress and exiting.", local.fault)
        server.should_exit = True

    watchers = [asyncio.create_task(watch()), asyncio.create_task(watch_local())]
    watchdog = asyncio.create_task(watch_engine(service, ranks.pids))
    log.info("Serving %s at http://%s:%d/v1", service.checkpoint.name, api.host, api.port)
    await server.serve([listener])
    watchdog.cancel()
    return int(any(watcher.done() for watcher in watchers))


def _bind(api: ApiOptions) -> socket.socket:
    """Takes the port before the long load, but refuses connections until the server listens."""
    listener = socket.socket(socket.AF_INET6 if ":" in api.host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((api.host, api.port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise SetupError(
            f"Cannot listen on {api.host}:{api.port} ({error}). Choose another --port or --host."
        ) from None
    return listener


def _exit(*_: object) -> None:
    raise SystemExit(0)
