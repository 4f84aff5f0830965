"""The commands and the options each takes. Heavy modules are imported only once a command runs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_type_hints

from encoder_service.options import EncoderOptions
from encoder_service.server.options import ServerOptions
from epd.bench.options import BenchOptions, WorkloadOptions
from epd.options import BatchOptions, ChatOptions, ClientOptions, LogOptions
from epd.settings import OFFLINE_OPTIONS, SERVE_OPTIONS, STAGE_OPTIONS, Settings
from llm_service.api.options import ApiOptions
from llm_service.engine.options import EngineOptions
from llm_service.front.prefill.options import PrefillOptions
from llm_service.parallel.layout import ParallelLayout
from llm_service.prefill.options import WorkerOptions
from modeling.options import ModelOptions
from processors.options import MediaLimits
from protocol.options import LinkOptions


@dataclass(frozen=True)
class Command:
    help: str
    options: tuple[type, ...]
    run: Callable[[Settings], int]


def _serve(settings: Settings) -> int:
    from epd.launcher import launch

    return launch(settings)


def _encoder(settings: Settings) -> int:
    from encoder_service.encoder import Encoder
    from encoder_service.server.worker import serve
    from modeling.loading.checkpoint import Checkpoint

    encoder = Encoder(Checkpoint(settings[ModelOptions]), settings[MediaLimits], settings[EncoderOptions])
    try:
        serve(encoder, settings[ServerOptions], settings[LinkOptions])
    finally:
        encoder.close()
    return 0


def _llm(settings: Settings) -> int:
    from llm_service.main import run

    return run(_stage_options(settings), settings[ApiOptions])


def _prefill(settings: Settings) -> int:
    from llm_service.prefill.server import serve
    from llm_service.stage import run_stage

    engine = replace(settings[EngineOptions], enforce_eager=True)  # graphs are for decode steps, and it has none
    options = _stage_options(settings | {EngineOptions: engine, PrefillOptions: PrefillOptions()})
    worker = settings[WorkerOptions]
    return run_stage(options, partial(serve, worker, settings[LinkOptions]), worker.drain_timeout)


def _stage_options(settings: Settings) -> Any:
    from llm_service.stage import StageOptions

    return StageOptions(*(settings[options_class] for options_class in get_type_hints(StageOptions).values()))


def _run_batch(settings: Settings) -> int:
    from epd.offline.batch import run

    return run(settings)


def _chat(settings: Settings) -> int:
    from epd.chat import run

    return run(settings[ClientOptions], settings[ChatOptions])


def _inspect(settings: Settings) -> int:
    from epd.inspection import inspect

    print(inspect(settings[ModelOptions], settings[ParallelLayout]))
    return 0


def _doctor(settings: Settings) -> int:
    from epd.doctor.main import run

    return run(settings)


def _bench(settings: Settings) -> int:
    from epd.bench.main import run

    return run(settings[ClientOptions], settings[WorkloadOptions], settings[BenchOptions])


COMMANDS = {
    "serve": Command("Run the whole pipeline on this machine.", SERVE_OPTIONS, _serve),
    "encoder": Command("Run one encoder, which turns media into embeddings.", STAGE_OPTIONS["encoder"], _encoder),
    "llm": Command(
        "Run the language service, which serves the API and calls the encoders.", STAGE_OPTIONS["llm"], _llm
    ),
    "prefill": Command(
        "Run a prefill worker, which computes prompts for language services.",
        STAGE_OPTIONS["prefill"],
        _prefill,
    ),
    "run-batch": Command("Answer a file of requests, with no server.", (*OFFLINE_OPTIONS, BatchOptions), _run_batch),
    "chat": Command("Ask a running server about some files.", (ChatOptions, ClientOptions, LogOptions), _chat),
    "inspect": Command(
        "Say what a model is and how much memory it needs, from its configs and headers alone.",
        (ModelOptions, ParallelLayout, LogOptions),
        _inspect,
    ),
    "doctor": Command("Check that this machine can serve a model with these flags.", SERVE_OPTIONS, _doctor),
    "bench": Command(
        "Load any OpenAI-compatible server and report its latency and throughput.",
        (ClientOptions, WorkloadOptions, BenchOptions, LogOptions),
        _bench,
    ),
}
