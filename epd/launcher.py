"""`epd serve`: the encoders, any prefill workers and the language service as supervised processes on one machine."""

import logging
import math
import os
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from encoder_service.server.options import ServerOptions
from epd import flags, gpus
from epd.endpoint import Endpoint
from epd.options import HostOptions, LaunchOptions
from epd.peers import table
from epd.preflight import check_port
from epd.settings import STAGE_OPTIONS, TITLES, Settings
from epd.supervisor import Stage, Supervisor
from llm_service.api.options import ApiOptions
from llm_service.engine.options import EngineOptions
from llm_service.front.encoders.options import PoolOptions
from llm_service.front.prefill.options import PrefillOptions
from llm_service.parallel.hosts import torchrun_rank
from llm_service.prefill.options import WorkerOptions
from modeling.options import ModelOptions
from protocol.errors import SetupError

logger = logging.getLogger(__name__)

_EXIT_SECONDS = 5.0  # that a stage has to exit, after its drain
_SHARED_GPU_CACHE_BYTES = 4 << 30
_MAX_FOLDER_BYTES = 95  # a socket's path holds 103 on macOS
# An idle OpenMP thread spins for milliseconds (GNU) or 200 ms (Intel, LLVM), on a core that another stage needs.
# A short spin still bridges the gap between two operators, where sleeping would slow every decode step.
_SHARED_CORES = {"GOMP_SPINCOUNT": "10000", "KMP_BLOCKTIME": "1"}


def launch(settings: Settings) -> int:
    counts: LaunchOptions = settings[LaunchOptions]
    api: ApiOptions = settings[ApiOptions]
    if min(counts.encoders, counts.prefillers) < 0:
        raise SetupError("--encoders and --prefillers must be 0 or more.")
    if torchrun_rank() is not None:
        raise SetupError("torchrun starts `epd llm` or `epd prefill`. Run the encoders beside it.")
    if settings.get(HostOptions, HostOptions()).nnodes > 1:
        _become_torchrun(settings)
    if not api.uds:  # a taken port fails here, before its owner can be mistaken for our service
        if not 0 < api.port < 65536:
            raise SetupError("--port must be between 1 and 65535.")
        check_port(api.host, api.port, "--port or --host")
    with socket_folder() as folder:
        llm, encoders, prefillers = _plan_stages(settings, Path(folder))
        return Supervisor(llm, encoders, prefillers, Endpoint(api), api.drain_timeout + _EXIT_SECONDS).run()


def socket_folder() -> tempfile.TemporaryDirectory[str]:
    """Only this user can enter it, so its sockets need no key."""
    try:
        folder = tempfile.TemporaryDirectory(prefix="epd-", ignore_cleanup_errors=True)
    except OSError as error:
        raise SetupError(f"Cannot create a temporary folder: {error.strerror}. Set TMPDIR to a writable one.") from None
    if len(os.fsencode(folder.name)) > _MAX_FOLDER_BYTES:
        folder.cleanup()
        raise SetupError(f"The path {tempfile.gettempdir()} is too long to hold sockets. Set TMPDIR to a shorter one.")
    return folder


def command_line(command: str, options: Iterable[object]) -> tuple[list[str], dict[str, str]]:
    """The arguments and the whole environment that start a command with exactly these options."""
    arguments, secrets = flags.write(options)
    # Our settings have been read already, and would come back wherever a flag had reset one to its default.
    ours = {setting.variable for setting in flags.by_flag(TITLES).values()} | table.VARIABLES.keys()
    inherited = {variable: text for variable, text in os.environ.items() if variable not in ours}
    return [command, *arguments], inherited | secrets


def _plan_stages(settings: Settings, folder: Path) -> tuple[Stage, list[Stage], list[Stage]]:
    """The language service, the encoders and the prefill workers."""
    counts: LaunchOptions = settings[LaunchOptions]
    engine: EngineOptions = settings[EngineOptions]
    drain_timeout = settings[ApiOptions].drain_timeout
    sockets = tuple(folder / str(index) for index in range(counts.encoders + counts.prefillers))
    encoder_sockets = sockets[: counts.encoders]
    placement = gpus.place(settings[ModelOptions].device, engine.num_ranks, counts.encoders, counts.prefillers)

    encoders = []
    for index, path in enumerate(encoder_sockets):
        server = ServerOptions(bind=f"ipc://{path}", drain_timeout=drain_timeout)
        encoders.append(_stage(f"encoder {index}", "encoder", settings | {ServerOptions: server}, path))
    pool = settings[PoolOptions]
    settings = settings | {PoolOptions: replace(pool, encoder=(*pool.encoder, *_addresses(encoders)))}

    if placement.engines_share:
        engine = replace(engine, kv_cache_memory_bytes=engine.kv_cache_memory_bytes or _SHARED_GPU_CACHE_BYTES)
    prefillers = []
    for index, path in enumerate(sockets[counts.encoders :]):
        own = {EngineOptions: engine, WorkerOptions: WorkerOptions(bind=f"ipc://{path}", drain_timeout=drain_timeout)}
        prefillers.append(_stage(f"prefill worker {index}", "prefill", settings | own, path))
    prefill = settings[PrefillOptions]
    if prefillers:
        prefill = PrefillOptions((*prefill.prefill, *_addresses(prefillers)), prefill.min_remote_prefill_tokens or 0)
    llm = _stage("the language service", "llm", settings | {PrefillOptions: prefill})

    for stages, cards in ((encoders, placement.encoders), (prefillers, placement.prefillers)):
        for stage, visible in zip(stages, cards, strict=False):
            stage.environment["CUDA_VISIBLE_DEVICES"] = visible
    if placement.is_shared:
        llm.needs = sockets
        for worker in prefillers:
            worker.needs = encoder_sockets
    return llm, encoders, prefillers


def _stage(name: str, command: str, settings: Settings, socket: Path | None = None) -> Stage:
    arguments, environment = command_line(command, (settings[group] for group in STAGE_OPTIONS[command]))
    counts = settings[LaunchOptions]
    if counts.encoders + counts.prefillers and "OMP_WAIT_POLICY" not in environment:
        environment = _SHARED_CORES | environment
    return Stage(name, arguments, environment, socket)


def _addresses(workers: list[Stage]) -> list[str]:
    return [f"ipc://{worker.socket}" for worker in workers]


def _become_torchrun(settings: Settings) -> NoReturn:
    """Replaces this process with torchrun, which starts this host's ranks of the language service."""
    hosts: HostOptions = settings[HostOptions]
    if settings[LaunchOptions].prefillers:
        raise SetupError("--prefillers does not go with --nnodes. Start `epd prefill`, and name it with --prefill.")
    logger.info("With --nnodes no encoder is started: media is encoded on the first host, or by each --encoder.")
    arguments, environment = command_line("llm", (settings[group] for group in STAGE_OPTIONS["llm"]))
    torchrun = [
        f"--nnodes={hosts.nnodes}",
        f"--node-rank={hosts.node_rank}",
        f"--nproc-per-node={hosts.ranks_on_each(settings[EngineOptions].num_ranks)}",
        f"--master-addr={hosts.master_addr}",
        f"--master-port={hosts.master_port}",
    ]
    environment |= {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(sys.path)}  # as for a `Child`
    grace_seconds = math.ceil(settings[ApiOptions].drain_timeout + _EXIT_SECONDS)
    environment.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(grace_seconds))  # or torchrun kills after 30
    command = [sys.executable, "-m", "torch.distributed.run", *torchrun, "--module", "epd", *arguments]
    os.execve(sys.executable, command, environment)
