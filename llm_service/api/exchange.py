"""One request's life on the wire: the body in, the answer out, and the end of all work when the client leaves."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

import msgspec
from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from llm_service.api.decoding import Json
from llm_service.api.errors import CLIENT_LEFT, ApiError
from llm_service.api.visit import Answer, Visit, visit_of

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_MIN_KEY_LIMIT = 500_000
_PIECE_BYTES = 1 << 20  # of a large body, written at a time


async def limited(request: Request, max_bytes: int) -> AsyncGenerator[bytes, None]:
    """The body's pieces, as they arrive."""
    too_large = ApiError(413, f"The body is over the limit of {max_bytes} bytes (--max-body-bytes).")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    num_bytes = 0
    try:
        async for piece in request.stream():
            num_bytes += len(piece)
            if num_bytes > max_bytes:
                raise too_large
            yield piece
    except ClientDisconnect:
        raise ApiError(CLIENT_LEFT, "The client left before the end of its body.") from None


async def read_body(request: Request, max_bytes: int, max_values: int) -> bytearray:
    """Values are counted before any is built: three bytes of JSON can become sixty of memory."""
    body = bytearray()
    num_values = 0
    num_keys = 0
    max_keys = max(_MIN_KEY_LIMIT, max_values // 4)  # a new key takes the decoder far longer than a value
    async with aclosing(limited(request, max_bytes)) as pieces:
        async for piece in pieces:
            body += piece
            num_values += sum(piece.count(mark) for mark in b",[{" if mark in piece)  # `in` is far quicker over base64
            if num_values > max_values:
                raise ApiError(413, f"The body has over {max_values} commas and brackets (--max-json-values).")
            num_keys += piece.count(b":") if b":" in piece else 0
            if num_keys > max_keys:
                raise ApiError(413, f"The body has over {max_keys} colons (a quarter of --max-json-values).")
    return body


class Exchange(Response):
    """Runs a request whose body has been read.

    Nothing is sent before the first token: prefill may start on a file that proves broken, which still deserves a 400.
    """

    def __init__(self, prepare: Callable[[], Awaitable[Answer | Response]], stream: bool) -> None:
        super().__init__()
        self._prepare = prepare
        self._stream = stream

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
        visit = visit_of(scope)
        try:
            answer = await self._prepare()
            if isinstance(answer, Response):
                response = answer
            elif self._stream:
                visit.answer = answer
                async with aclosing(answer.chunks()) as chunks:
                    return await _send_events(await anext(chunks), chunks, answer.ending, send, visit)
            else:
                response = json_response(await answer.whole())
        except Exception as error:
            response = visit.refusal(visit.explain(error))
        await _send_whole(response, send)


def json_response(body: Json | list[Json]) -> Response:
    return Response(msgspec.json.encode(body), media_type="application/json")


async def _send_whole(response: Response, send: Send) -> None:
    await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
    body = response.body
    for start in range(0, len(body) or 1, _PIECE_BYTES):
        stop = start + _PIECE_BYTES
        await send({"type": "http.response.body", "body": body[start:stop], "more_body": stop < len(body)})
        if stop < len(body):
            await asyncio.sleep(0)


async def _send_events(first: Json, rest: AsyncGenerator[Json, None], ending: bytes, send: Send, visit: Visit) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        await send({"type": "http.response.body", "body": visit.event(first), "more_body": True})
        async for chunk in rest:
            await send({"type": "http.response.body", "body": visit.event(chunk), "more_body": True})
    except Exception as error:
        found = visit.explain(error)
        visit.late_status = found.status
        ending = visit.failure_events(found)
    await send({"type": "http.response.body", "body": ending})


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
