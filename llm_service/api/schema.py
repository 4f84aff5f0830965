"""Bodies of the Chat Completions and Completions routes, read into the requests of `llm_service.chat`."""

from typing import Any, TypeVar

from llm_service.api.decoding import Json, convert, decode
from llm_service.api.fields import translate, unsupported
from llm_service.api.history import tidy
from llm_service.chat.request import ChatRequest, CompletionRequest, Request

B = TypeVar("B", bound=Request)

_MAX_LISTED = 64  # ignored fields, in a reply
_DEFAULTS: dict[str, Any] = {
    name: getattr(request, name)
    for request in (convert({"messages": [{"role": "assistant"}]}, ChatRequest), CompletionRequest(prompt=""))
    for name in request.__struct_fields__
}


def parse(data: bytes | bytearray, kind: type[B], max_depth: int) -> B:
    """Refuses any field that it does not know."""
    return read_request(decode(data, max_depth), kind, is_strict=True)[0]


def read_request(fields: Json, kind: type[B], *, is_strict: bool) -> tuple[B, list[str]]:
    """The request, and the names of the unknown fields that were left out of it."""
    given = translate(fields)
    if kind is CompletionRequest and "max_completion_tokens" in given:
        given["max_tokens"] = given.pop("max_completion_tokens")
    ignored = []
    for name in [name for name in given if name not in kind.__struct_fields__]:
        value = given.pop(name)
        if name in _DEFAULTS:  # the other route's
            if value != _DEFAULTS[name]:
                raise unsupported(name)
        elif is_strict:
            raise unsupported(name)
        else:
            ignored.append(name[:100])
    tidy(given)
    return convert(given, kind), ignored[:_MAX_LISTED]
