"""The groups of options, and which of them each stage takes."""

from typing import Any

from encoder_service.options import EncoderOptions
from encoder_service.server.options import ServerOptions
from epd.bench.options import BenchOptions, WorkloadOptions
from epd.options import BatchOptions, ChatOptions, ClientOptions, HostOptions, LaunchOptions, LogOptions
from llm_service.api.options import ApiOptions
from llm_service.engine.options import EngineOptions
from llm_service.front.encoders.options import PoolOptions
from llm_service.front.prefill.options import PrefillOptions
from llm_service.parallel.layout import ParallelLayout
from llm_service.prefill.options import WorkerOptions
from modeling.options import ModelOptions
from processors.options import MediaLimits
from protocol.options import LinkOptions

Settings = dict[type, Any]  # each options class of a command -> its instance

TITLES: dict[type, str] = {
    ModelOptions: "model",
    BatchOptions: "files",
    LaunchOptions: "processes",
    HostOptions: "hosts",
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

_EVERY_STAGE = (ModelOptions, EncoderOptions, MediaLimits, LinkOptions, LogOptions)

STAGE_OPTIONS: dict[str, tuple[type, ...]] = {
    "encoder": (*_EVERY_STAGE, ServerOptions),
    "llm": (*_EVERY_STAGE, ApiOptions, EngineOptions, PoolOptions, PrefillOptions),
    "prefill": (*_EVERY_STAGE, EngineOptions, PoolOptions, WorkerOptions),
}
OFFLINE_OPTIONS = (*STAGE_OPTIONS["llm"], LaunchOptions)
SERVE_OPTIONS = (*OFFLINE_OPTIONS, HostOptions)
