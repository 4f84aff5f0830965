"""The commands and the options each takes. Heavy modules are imported only once a command runs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_type_hints

from encoder_service.options import EncoderOptions
from encoder_service.server_options import ServerOptions
from epd.bench.options import BenchOptions, WorkloadOptions
from epd.options import ChatOptions, ClientOptions, LaunchOptions, LogOptions
from llm_service.api.options import ApiOptions
from llm_service.encoders.options import PoolOptions
from llm_service.engine.options import EngineOptions
from llm_service.parallel.layout import ParallelLayout
from llm_service.prefill.options import PrefillOptions, WorkerOptions
from modeling.options import ModelOptions
from processors.options import MediaLimits
from protocol.options import LinkOptions

Settings = dict[type, Any]  # each options class of a command -> its instance

TITLES: dict[type, str] = {
    ModelOptions: "model",
    LaunchOptions: "processes",
    ApiOptions: "HTTP API",
    ServerOptions: "encoder server",
    WorkerOptions: "prefill server",
    ParallelLayout: "ranks",
    EngineOptions: "engine",
    PoolOptions: "encoder pool",
    PrefillOptions: "prefill workers",
    EncoderOptions: "encoding",
    MediaLimits: "media limits",
    LinkOptions: "links between stages",
    ChatOptions: "question",
    ClientOptions: "server",
    WorkloadOptions: "requests",
    BenchOptions: "load and report",
    LogOptions: "logging",
}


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
    from encoder_service.server import serve
    from modeling.checkpoint import Checkpoint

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
    return run_stage(options, partial(serve, settings[WorkerOptions], settings[LinkOptions]))


def _stage_options(settings: Settings) -> Any:
    from llm_service.stage import StageOptions

    return StageOptions(*(settings[options_class] for options_class in get_type_hints(StageOptions).values()))


def _chat(settings: Settings) -> int:
    from epd.chat import run

    return run(settings[ClientOptions], settings[ChatOptions])


def _inspect(settings: Settings) -> int:
    from epd.inspection import inspect

    print(inspect(settings[ModelOptions], settings[ParallelLayout]))
    return 0


def _bench(settings: Settings) -> int:
    from epd.bench.main import run

    return run(settings[ClientOptions], settings[WorkloadOptions], settings[BenchOptions])


_EVERY_STAGE = (ModelOptions, EncoderOptions, MediaLimits, LinkOptions, LogOptions)
_LLM = (*_EVERY_STAGE, ApiOptions, EngineOptions, PoolOptions, PrefillOptions)

COMMANDS = {
    "serve": Command("Run the whole pipeline on this machine.", (*_LLM, LaunchOptions), _serve),
    "encoder": Command("Run one encoder, which turns media into embeddings.", (*_EVERY_STAGE, ServerOptions), _encoder),
    "llm": Command("Run the language service, which serves the API and calls the encoders.", _LLM, _llm),
    "prefill": Command(
        "Run a prefill worker, which computes prompts for language services.",
        (*_EVERY_STAGE, EngineOptions, PoolOptions, WorkerOptions),
        _prefill,
    ),
    "chat": Command("Ask a running server about some files.", (ChatOptions, ClientOptions, LogOptions), _chat),
    "inspect": Command(
        "Say what a model is and how much memory it needs, from its configs and headers alone.",
        (ModelOptions, ParallelLayout, LogOptions),
        _inspect,
    ),
    "bench": Command(
        "Load any OpenAI-compatible server and report its latency and throughput.",
        (ClientOptions, WorkloadOptions, BenchOptions, LogOptions),
        _bench,
    ),
}
