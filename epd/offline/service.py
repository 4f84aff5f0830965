"""The whole pipeline as a child process that opens no port: `epd serve` on a socket that only this user can reach."""

import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, TextIO

import httpx

from epd.child import Child
from epd.endpoint import Endpoint
from epd.launcher import command_line, socket_folder
from epd.settings import OFFLINE_OPTIONS, Settings
from epd.supervisor import READY
from llm_service.api.options import ApiOptions
from llm_service.engine.options import EngineOptions
from protocol.errors import SetupError, Unavailable

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")

_NO_DEADLINE = 30 * 24 * 3600.0  # nobody waits at the other end, and a request may queue behind hundreds
_STOP_SECONDS = 15.0
_RETRY_SECONDS = 0.5


@dataclass(frozen=True)
class Call:
    number: int
    route: str
    body: bytes
    request_id: str | None = None


@dataclass(frozen=True)
class Result:
    call: Call
    status: int
    body: dict[str, Any]


def without_streaming(body: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in body.items() if name not in ("stream", "stream_options")}


class Service:
    def __init__(self, settings: Settings, variables: Mapping[str, str] | None = None) -> None:
        """Returns once the model is loaded. `variables` join the child's environment."""
        engine: EngineOptions = settings[EngineOptions]
        if engine.request_timeout == EngineOptions.request_timeout:
            engine = replace(engine, request_timeout=_NO_DEADLINE)
        if engine.max_token_gap_ms is None:  # nothing is streamed
            engine = replace(engine, max_token_gap_ms=0.0)
        # Twice the engine's slots, so that the next requests' media is encoded while these are answered.
        self._max_calls = min(2 * engine.max_num_seqs, engine.max_queued_requests)
        self._max_bytes = engine.max_queued_bytes // 4
        self._posting: set[int] = set()  # threads
        with ExitStack() as stack:
            socket = os.path.join(stack.enter_context(socket_folder()), "api")
            api = replace(settings[ApiOptions], uds=socket, api_key=None, access_log=False, drain_timeout=0.0)
            settings = settings | {ApiOptions: api, EngineOptions: engine}
            arguments, environment = command_line("serve", (settings[group] for group in OFFLINE_OPTIONS))
            self._client = stack.enter_context(Endpoint(api).client(timeout=None))
            reader, writer = os.pipe()
            self._child = Child(arguments, environment | dict(variables or {}), output=writer)
            os.close(writer)
            stack.callback(self._stop)
            _follow_log(open(reader, errors="replace"))  # noqa: SIM115  (closed at its end)
            self.close = stack.pop_all().close

    def post(self, call: Call) -> Result:
        """Waits for room while other calls are being served. Raises if the model is gone."""
        headers = {"Content-Type": "application/json"}
        if call.request_id:
            headers["x-request-id"] = call.request_id
        num_refusals_alone = 0
        while True:
            if self._client.is_closed:
                raise Unavailable("The model has been closed.")
            self._posting.add(threading.get_ident())
            try:
                response = self._client.post(call.route, content=call.body, headers=headers)
            except httpx.TransportError:
                raise Unavailable("The model has stopped. Its log says why.") from None
            finally:
                self._posting.discard(threading.get_ident())
            if response.status_code == 503:
                raise Unavailable(response.json()["error"]["message"])
            num_refusals_alone = 0 if self._posting else num_refusals_alone + 1
            if response.status_code != 429 or num_refusals_alone > 3:
                return Result(call, response.status_code, response.json())
            time.sleep(_RETRY_SECONDS)

    def post_all(self, calls: Iterable[Call]) -> Iterator[Result]:
        """Results as they finish. Calls are drawn only as there is room for them."""
        threads = ThreadPoolExecutor(self._max_calls, "epd-call")
        sizes: dict[Future[Result], int] = {}

        def finished() -> Iterator[Result]:
            for future in wait(sizes, return_when=FIRST_COMPLETED).done:
                del sizes[future]
                yield future.result()

        try:
            for call in calls:
                sizes[threads.submit(self.post, call)] = len(call.body)
                while len(sizes) >= self._max_calls or sum(sizes.values()) > self._max_bytes:
                    yield from finished()
            while sizes:
                yield from finished()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _stop(self) -> None:
        self._child.terminate()
        deadline = time.monotonic() + _STOP_SECONDS
        while not self._child.ending() and time.monotonic() < deadline:
            time.sleep(0.05)
        self._child.kill()


def _follow_log(log: TextIO) -> None:
    """Copies the child's output to our stderr. Returns when it is ready, and raises the first reason why it is not."""
    reasons = []
    for line in log:
        if line.startswith(READY):
            threading.Thread(target=_copy, args=(log,), name="epd-log", daemon=True).start()
            return
        if line.startswith("epd "):  # as in "epd llm: No model found"
            reasons.append(line.partition(": ")[2].strip())
        else:
            sys.stderr.write(line)
    log.close()
    raise SetupError(reasons[0] if reasons else "The model could not be started. See its log above.")


def _copy(log: TextIO) -> None:
    with log:
        for line in log:
            sys.stderr.write(line)
