"""One request's life on the wire: the body in, the answer out, and the end of all work when the client leaves."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

import msgspec
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from llm_service.api.errors import ApiError, explain
from llm_service.api.replies import Json, Reply

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


async def read_body(request: Request, max_bytes: int, max_values: int) -> bytearray:
    """Values are counted before any is built: three bytes of JSON can become sixty of memory."""
    too_large = ApiError(413, f"The body is over the limit of {max_bytes} bytes (--max-body-bytes).")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body, num_values = bytearray(), 0
    try:
        async for piece in request.stream():
            body += piece
            if len(body) > max_bytes:
                raise too_large
            num_values += sum(piece.count(mark) for mark in b",[{" if mark in piece)  # `in` is far quicker over base64
            if num_values > max_values:
                raise ApiError(413, f"The body has over {max_values} commas and brackets (--max-json-values).")
    except ClientDisconnect:
        raise ApiError(400, "The body was cut short.") from None
    return body


class Exchange(Response):
    """Runs a request whose body has been read.

    Nothing is sent before the first token: prefill may start on a file that proves broken, which still deserves a 400.
    """

    def __init__(self, prepare: Callable[[], Awaitable[Reply]], stream: bool) -> None:
        super().__init__()
        self._prepare, self._stream = prepare, stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answering = asyncio.create_task(self._answer(scope, receive, send))
        leaving = asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            answering.cancel()
            await asyncio.wait((answering,))
        if not answering.cancelled():
            answering.result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = scope["state"]["request_id"]
        try:
            reply = await self._prepare()
            if self._stream:
                async with aclosing(reply.chunks()) as chunks:
                    return await _send_events(await anext(chunks), chunks, send, request_id)
            response = Response(msgspec.json.encode(await reply.whole()), media_type="application/json")
        except Exception as error:
            response = explain(error, request_id).response()
        await response(scope, receive, send)


async def _send_events(first: Json, rest: AsyncGenerator[Json, None], send: Send, request_id: str) -> None:
    def event(chunk: Json) -> bytes:
        return b"data: %b\n\n" % msgspec.json.encode(chunk)

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    ending = b"data: [DONE]\n\n"
    try:
        await send({"type": "http.response.body", "body": event(first), "more_body": True})
        async for chunk in rest:
            await send({"type": "http.response.body", "body": event(chunk), "more_body": True})
    except Exception as error:
        ending = event(explain(error, request_id).body())
    await send({"type": "http.response.body", "body": ending})


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
