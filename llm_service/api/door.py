"""What every route to the model does first: check the key, read the body within its limits, and check the name."""

import asyncio
import hmac
from collections.abc import Callable
from contextlib import aclosing
from typing import TypeVar

from fastapi import Request
from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser

from llm_service.api.decoding import Json, decode
from llm_service.api.errors import ApiError
from llm_service.api.exchange import limited, read_body
from llm_service.api.options import ApiOptions
from protocol.errors import RequestError

T = TypeVar("T")

_LARGE_BODY = 1 << 18  # bytes. Walking a larger one could hold up the event loop


class Door:
    def __init__(self, options: ApiOptions, checkpoint_name: str) -> None:
        self.options = options
        self.names = list(dict.fromkeys([options.served_model_name or checkpoint_name, *options.served_model_alias]))

    async def read(self, request: Request, interpret: Callable[[Json], T]) -> T:
        """What `interpret` makes of the body's JSON."""
        self.check_key(request)
        data = await read_body(request, self.options.max_body_bytes, self.options.max_json_values)

        def parse() -> T:
            fields = decode(data, self.options.max_json_depth)
            if isinstance(name := fields.get("model"), str) and name:
                self.check_name(name)
            return interpret(fields)

        return await asyncio.to_thread(parse) if len(data) > _LARGE_BODY else parse()

    async def read_form(self, request: Request) -> FormData:
        """A form with one file, which the caller closes."""
        if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            raise RequestError("This route takes multipart/form-data, with the file in a field named file.", "file")
        async with aclosing(limited(request, self.options.max_body_bytes)) as pieces:
            try:
                return await MultiPartParser(request.headers, pieces, max_files=1, max_fields=64).parse()
            except (MultiPartException, ValueError) as error:
                raise RequestError(f"The form cannot be read: {error}") from None

    def check_key(self, request: Request) -> None:
        """OpenAI's clients send it as a bearer token, and Anthropic's in `x-api-key`."""
        if not (key := self.options.api_key):
            return
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        offered = [token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
        if not any(hmac.compare_digest(one.encode("latin-1"), key.encode()) for one in offered):
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")

    def check_name(self, name: str, *others: str) -> None:
        if name not in (names := [*self.names, *others]):
            message = f"The model {name[:200]!r} is not served here. This server has {', '.join(map(repr, names))}."
            raise ApiError(404, message, "model", "model_not_found")
