"""Middleware that names each POST, admits it to the bounded queue, and sees that it ends exactly once."""

import asyncio
import contextlib
import logging
import time
import uuid

import msgspec
from prometheus_client import CollectorRegistry, Counter
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llm_service.api.errors import ApiError, explain
from llm_service.front.admission import Admission

logger = logging.getLogger(__name__)

STALL_SECONDS = 60  # for a client that has stopped sending its body, or reading its last bytes
CLIENT_LEFT = 499


class Gate:
    def __init__(self, app: ASGIApp, admission: Admission, registry: CollectorRegistry, max_body_bytes: int) -> None:
        self._app, self._admission, self._max_body_bytes = app, admission, max_body_bytes
        self._endings = Counter("epd_responses", "API requests, by how they ended.", ["status"], registry=registry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        kind = "chatcmpl" if scope["path"].endswith("/chat/completions") else "cmpl"
        request_id = scope.setdefault("state", {})["request_id"] = f"{kind}-{uuid.uuid4().hex}"
        passage, start = _Passage(request_id, self._admission, receive, send), time.monotonic()
        declared = int(Headers(scope=scope).get("content-length", 0))
        try:
            # A body that can never fit goes on to its 413, and is not told to try again.
            async with self._admission.admit(request_id, declared if declared <= self._max_body_bytes else 0):
                await self._app(scope, passage.receive, passage.send)
        except Exception as error:
            await passage.fail(scope, explain(error, request_id))
        finally:
            status = passage.status if passage.has_ended else CLIENT_LEFT
            self._endings.labels(status).inc()
            level = logging.WARNING if status >= 500 else logging.DEBUG
            logger.log(level, "%s: status %d after %.3f s", request_id, status, time.monotonic() - start)


class _Passage:
    """One request's messages, counted on their way in and watched on their way out."""

    def __init__(self, request_id: str, admission: Admission, receive: Receive, send: Send) -> None:
        self._request_id, self._admission, self._receive, self._send = request_id, admission, receive, send
        self._is_reading, self._is_stream = True, False
        self.status, self.has_ended = 0, False

    async def receive(self) -> Message:
        if not self._is_reading:
            return await self._receive()
        try:
            async with asyncio.timeout(STALL_SECONDS):
                message = await self._receive()
        except TimeoutError:
            raise ApiError(408, f"None of the body came for {STALL_SECONDS} seconds.") from None
        self._is_reading = message.get("more_body", False)
        self._admission.add(self._request_id, len(message.get("body", b"")))
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            await self._send(
                {**message, "headers": [*message["headers"], (b"x-request-id", self._request_id.encode())]}
            )
            self.status = message["status"]
            self._is_stream = any(value.startswith(b"text/event-stream") for _, value in message["headers"])
        else:
            await self._send(message)
            self.has_ended = not message.get("more_body", False)

    async def fail(self, scope: Scope, error: ApiError) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(STALL_SECONDS):
                if not self.status:
                    await error.response()(scope, self._receive, self.send)
                elif self._is_stream and not self.has_ended:
                    self.status, event = error.status, b"data: %b\n\n" % msgspec.json.encode(error.body())
                    await self.send({"type": "http.response.body", "body": event})
