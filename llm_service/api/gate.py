"""Middleware that names each POST, admits it to the bounded queue, sees that it ends exactly once, and logs it."""

import asyncio
import contextlib
import logging
import time
from urllib.parse import quote

from prometheus_client import CollectorRegistry, Counter
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llm_service.api.errors import CLIENT_LEFT, ApiError
from llm_service.api.visit import Visit, visit_of
from llm_service.front.admission import Admission

logger = logging.getLogger(__name__)

STALL_SECONDS = 60  # for a client that has stopped sending its body, or reading its answer


class Gate:
    def __init__(
        self,
        app: ASGIApp,
        admission: Admission,
        registry: CollectorRegistry,
        max_body_bytes: int,
        access_log: bool = True,
    ) -> None:
        self._app = app
        self._admission = admission
        self._max_body_bytes = max_body_bytes
        self._log_level = logging.INFO if access_log else logging.DEBUG
        self._endings = Counter("epd_responses", "API requests, by how they ended.", ["status"], registry=registry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        start = time.monotonic()
        visit = visit_of(scope)
        passage = _Passage(visit, self._admission, receive, send)
        declared = int(Headers(scope=scope).get("content-length", 0))
        try:
            # A body that can never fit goes on to its 413, and is not told to try again.
            async with self._admission.admit(visit.request_id, declared if declared <= self._max_body_bytes else 0):
                await self._app(scope, passage.receive, passage.send)
        except Exception as error:
            await passage.fail(scope, visit.explain(error))
        finally:
            status = (visit.late_status or passage.status) if passage.has_ended else CLIENT_LEFT
            self._endings.labels(status).inc()
            level = logging.WARNING if status >= 500 else self._log_level
            if logger.isEnabledFor(level):
                logger.log(level, "%s", _access_line(visit, status, time.monotonic() - start))


def _access_line(visit: Visit, status: int, seconds: float) -> str:
    fields = {"id": visit.name, "route": quote(visit.path[:100]), "status": status, "total_ms": round(seconds * 1000)}
    if generation := visit.generation:
        counts = generation.counts()
        fields |= {"prompt_tokens": counts.prompt, "cached_tokens": counts.cached, "output_tokens": counts.generated}
        fields |= {f"{stage}_ms": round(ms) for stage, ms in generation.timings_ms().items()}
    if visit.client_id:
        fields["server_id"] = visit.request_id  # which the other stages' logs use
    return " ".join(f"{name}={value}" for name, value in fields.items())


class _Passage:
    """One request's messages, counted on their way in and watched on their way out."""

    def __init__(self, visit: Visit, admission: Admission, receive: Receive, send: Send) -> None:
        self._visit = visit
        self._admission = admission
        self._receive = receive
        self._send = send
        self._is_reading = True
        self._is_stream = False
        self.status = 0
        self.has_ended = False

    async def receive(self) -> Message:
        if not self._is_reading:
            return await self._receive()
        try:
            async with asyncio.timeout(STALL_SECONDS):
                message = await self._receive()
        except TimeoutError:
            raise ApiError(408, f"None of the body came for {STALL_SECONDS} seconds.") from None
        self._is_reading = message.get("more_body", False)
        self._admission.add(self._visit.request_id, len(message.get("body", b"")))
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            names = (b"x-request-id", b"request-id") if self._visit.is_anthropic else (b"x-request-id",)
            headers = [*message["headers"], *((name, self._visit.name.encode()) for name in names)]
            await self._send({**message, "headers": headers})
            self.status = message["status"]
            self._is_stream = any(value.startswith(b"text/event-stream") for _, value in message["headers"])
        else:
            await self._send(message)
            self.has_ended = not message.get("more_body", False)

    async def fail(self, scope: Scope, error: ApiError) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(STALL_SECONDS):
                if not self.status:
                    await self._visit.refusal(error)(scope, self._receive, self.send)
                elif self._is_stream and not self.has_ended:
                    self.status = error.status
                    await self.send({"type": "http.response.body", "body": self._visit.failure_events(error)})
