"""`epd serve`: the encoders, any prefill workers and the language service as supervised processes on one machine."""

import logging
import os
import signal
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import httpx

from encoder_service.server.options import ServerOptions
from epd import flags, gpus
from epd.child import Child
from epd.options import LaunchOptions
from epd.preflight import check_port
from epd.settings import STAGE_OPTIONS, Settings
from llm_service.api.options import ApiOptions
from llm_service.engine.options import EngineOptions
from llm_service.front.encoders.options import PoolOptions
from llm_service.front.prefill.options import PrefillOptions
from llm_service.parallel.hosts import torchrun_rank
from llm_service.prefill.options import WorkerOptions
from modeling.options import ModelOptions
from protocol.errors import SetupError

logger = logging.getLogger(__name__)

_KILLED = "The system does that when memory runs out: try --encoders 0, --dtype bfloat16 or a smaller model."
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 30.0
_MAX_BACKOFF_SECONDS = 30.0
_SHARED_GPU_CACHE_BYTES = 4 << 30
# An idle OpenMP thread spins for milliseconds (GNU) or 200 ms (Intel, LLVM), on a core that another stage needs.
# A short spin still bridges the gap between two operators, where sleeping would slow every decode step.
_SHARED_CORES = {"GOMP_SPINCOUNT": "10000", "KMP_BLOCKTIME": "1"}


@dataclass
class _Stage:
    name: str
    arguments: list[str]
    environment: dict[str, str]
    needs: tuple[Path, ...] = ()  # sockets that must be open before the first start
    child: Child | None = None
    started_at: float = 0.0
    restart_at: float = 0.0
    backoff: float = 0.0

    def start(self) -> None:
        self.child, self.started_at = Child(self.arguments, self.environment), time.monotonic()
        logger.info("Started %s (pid %d)", self.name, self.child.pid)

    def ending(self) -> str | None:
        return self.child.ending() if self.child else None

    def revive(self) -> None:
        """Restarts a dead child: at once if it had run for a while, and ever later while it keeps dying."""
        now = time.monotonic()
        if self.child and (ending := self.child.ending()):
            self.child.kill()
            if now - self.started_at > 2 * _MAX_BACKOFF_SECONDS:
                self.backoff = 0.0
            logger.warning("%s %s; restarting it in %.0f s", self.name.capitalize(), ending, self.backoff)
            self.child, self.restart_at = None, now + self.backoff
            self.backoff = min(2 * self.backoff or 1.0, _MAX_BACKOFF_SECONDS)
        if self.child is None and now >= self.restart_at:
            self.start()


class _Supervisor:
    def __init__(self, llm: _Stage, encoders: list[_Stage], prefillers: list[_Stage], url: str) -> None:
        self._llm, self._encoders, self._prefillers, self._url = llm, encoders, prefillers, url
        self._num_signals, self._reason = 0, ""

    def run(self) -> int:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respects nohup
                signal.signal(number, self._count_signal)
        try:
            self._start()
            while not self._num_signals:
                if ending := self._llm.ending():
                    logger.error("The language service %s; stopping", ending)
                    return 1
                for worker in (*self._encoders, *self._prefillers):
                    worker.revive()
                time.sleep(_POLL_SECONDS)
            return 0
        finally:
            # In this order, the requests that are draining still have their encoders.
            self._stop([self._llm])
            self._stop(self._prefillers)
            self._stop(self._encoders)

    def _count_signal(self, *_: object) -> None:
        self._num_signals += 1

    def _start(self) -> None:
        stages = [*self._encoders, *self._prefillers, self._llm]
        with httpx.Client(trust_env=False, timeout=2) as client:
            while not self._num_signals:
                for stage in stages:
                    if stage.child is None and all(path.exists() for path in stage.needs):
                        stage.start()
                    if ending := stage.ending():
                        advice = _KILLED if ending.endswith(f"signal {signal.SIGKILL:d}") else "See its log above."
                        raise SetupError(f"{stage.name.capitalize()} {ending} while starting. {advice}")
                if self._is_ready(client):
                    print(f"Ready: send requests to {self._url}/v1", flush=True)
                    return
                time.sleep(2 * _POLL_SECONDS)

    def _is_ready(self, client: httpx.Client) -> bool:
        try:
            response = client.get(f"{self._url}/ready")
        except httpx.TransportError:
            return False
        if response.status_code == 503 and (reason := response.json()["error"]["message"]) != self._reason:
            logger.info("Not ready yet: %s", reason)
            self._reason = reason
        wanted = {"encoders": self._encoders, "prefillers": self._prefillers}
        return response.is_success and all(response.json().get(kind, 0) >= len(all_) for kind, all_ in wanted.items())

    def _stop(self, stages: Iterable[_Stage]) -> None:
        """Asks first. The end of the grace period, or a second Ctrl-C, kills."""
        children = [stage.child for stage in stages if stage.child]
        for child in children:
            child.terminate()
        deadline = time.monotonic() + _GRACE_SECONDS
        while not all(child.ending() for child in children) and self._num_signals < 2 and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        for child in children:
            child.kill()


def launch(settings: Settings) -> int:
    counts, pool, prefill = settings[LaunchOptions], settings[PoolOptions], settings[PrefillOptions]
    device, engine = settings[ModelOptions].device, settings[EngineOptions]
    if min(counts.encoders, counts.prefillers) < 0:
        raise SetupError("--encoders and --prefillers must be 0 or more.")
    if torchrun_rank() is not None:
        raise SetupError("torchrun starts `epd llm` or `epd prefill`. Run the encoders beside it.")
    url = _free_url(settings[ApiOptions])
    visible = gpus.visible_gpus() if counts.encoders + counts.prefillers and device != "cpu" else []
    num_engine_gpus = engine.num_ranks * (1 + counts.prefillers)
    is_pinned = device.startswith("cuda:")
    engines_share = bool(visible) and (is_pinned or len(visible) < num_engine_gpus)
    # Only this user can enter the folder, so its sockets need no key.
    with tempfile.TemporaryDirectory(prefix="epd-") as folder:
        sockets = tuple(Path(folder, str(index)) for index in range(counts.encoders + counts.prefillers))
        endpoints = [f"ipc://{path}" for path in sockets]
        encoders = [
            _stage(f"encoder {index}", "encoder", settings | {ServerOptions: ServerOptions(bind=endpoint)})
            for index, endpoint in enumerate(endpoints[: counts.encoders])
        ]
        settings = settings | {PoolOptions: replace(pool, encoder=(*pool.encoder, *endpoints[: counts.encoders]))}
        if engines_share:
            engine = replace(engine, kv_cache_memory_bytes=engine.kv_cache_memory_bytes or _SHARED_GPU_CACHE_BYTES)
        prefillers = [
            _stage(
                f"prefill worker {n}", "prefill", settings | {EngineOptions: engine, WorkerOptions: WorkerOptions(at)}
            )
            for n, at in enumerate(endpoints[counts.encoders :])
        ]
        if prefillers:
            prefill = PrefillOptions(
                (*prefill.prefill, *endpoints[counts.encoders :]), prefill.min_remote_prefill_tokens or 0
            )
        llm = _stage("the language service", "llm", settings | {PrefillOptions: prefill})
        if visible and not is_pinned:
            for encoder, gpu in zip(encoders, gpus.spread(visible, num_engine_gpus, counts.encoders), strict=True):
                encoder.environment["CUDA_VISIBLE_DEVICES"] = gpu
            for index, worker in enumerate(() if engines_share else prefillers, 1):
                worker.environment["CUDA_VISIBLE_DEVICES"] = ",".join(
                    visible[index * engine.num_ranks :][: engine.num_ranks]
                )
        if visible and (len(visible) <= num_engine_gpus or is_pinned):
            # A KV cache takes what is left of a GPU, so all else that shares one is loaded first.
            llm.needs = sockets
            for worker in prefillers:
                worker.needs = sockets[: counts.encoders]
        return _Supervisor(llm, encoders, prefillers, url).run()


def _stage(name: str, command: str, settings: Settings) -> _Stage:
    arguments, secrets = flags.write(settings[options_class] for options_class in STAGE_OPTIONS[command])
    # Our own variables have been read already, and would come back wherever a flag had reset one to its default.
    inherited = {variable: text for variable, text in os.environ.items() if not variable.startswith("EPD_")}
    tuned = (
        settings[LaunchOptions].encoders + settings[LaunchOptions].prefillers > 0 and "OMP_WAIT_POLICY" not in inherited
    )
    return _Stage(name, [command, *arguments], (_SHARED_CORES if tuned else {}) | inherited | secrets)


def _free_url(api: ApiOptions) -> str:
    """Where the API will answer. A taken port fails here, before its owner can be mistaken for our service."""
    if not 0 < api.port < 65536:
        raise SetupError("--port must be between 1 and 65535.")
    check_port(api.host, api.port, "--port or --host")
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(api.host, api.host)
    return f"http://[{host}]:{api.port}" if ":" in host else f"http://{host}:{api.port}"
