"""The bodies in the OpenAPI document. FastAPI never sees them, and replies are written as plain dictionaries."""

from collections.abc import Iterable
from typing import Any, Literal

import msgspec
from msgspec import Struct

from llm_service.api.schema import BOOKKEEPING, NEUTRAL, ChatBody, CompletionBody, Invocation

Json = dict[str, Any]


class Failure(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(Struct):
    error: Failure


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]
    completion_tokens_details: dict[str, int]


class Epd(Struct):
    """Where the request's units came from, and where its time went."""

    units: dict[Literal["remote", "local", "cached", "skipped"], int]
    timings_ms: dict[str, float]
    transcripts: list[str] = []


class AnswerCall(Struct, tag="function"):
    id: str
    function: Invocation


class Answer(Struct):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str = ""
    tool_calls: list[AnswerCall] = []


class _Choice(Struct, kw_only=True):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"]
    logprobs: dict[str, list[Any]] | None
    token_ids: list[int] = []


class ChatChoice(_Choice):
    message: Answer


class CompletionChoice(_Choice):
    text: str


class _Reply(Struct, kw_only=True, tag_field="object"):
    id: str
    created: int
    model: str
    usage: Usage
    epd: Epd
    prompt_token_ids: list[int] = []


class ChatCompletion(_Reply, tag="chat.completion"):
    choices: list[ChatChoice]


class Completion(_Reply, tag="text_completion"):
    choices: list[CompletionChoice]


class Model(Struct, tag_field="object", tag="model"):
    id: str
    created: int
    owned_by: str
    max_model_len: int


class Models(Struct, tag_field="object", tag="list"):
    data: list[Model]


_FAILURES = {
    400: "The request cannot be served as written.",
    401: "The API key is missing or wrong.",
    404: "No such model is served.",
    408: "The body stopped arriving.",
    413: "The body is too large.",
    429: "The server is full.",
    500: "The server failed.",
    503: "A stage that the request needs is down.",
    504: "The request ran out of time.",
}
_ROUTES = {
    "/v1/chat/completions": (ChatBody, ChatCompletion),
    "/v1/completions": (CompletionBody, Completion),
    "/v1/models": (None, Models),
    "/v1/models/{name}": (None, Model),
}
_EVENTS = {"text/event-stream": {"schema": {"description": "With `stream`: chunks, then [DONE] or an error."}}}


def describe(document: Json, has_key: bool) -> None:
    kinds = [kind for pair in _ROUTES.values() for kind in pair if kind]
    _, schemas = msgspec.json.schema_components([*kinds, ErrorReply], ref_template="#/components/schemas/{name}")
    document["components"] = {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    for path, (body, reply) in _ROUTES.items():
        (operation,) = document["paths"][path].values()
        answer = {"description": "The answer.", "content": _json(reply) | (_EVENTS if body else {})}
        operation["responses"] = {"200": answer} | _failures(_FAILURES if body else (401, 404))
        if has_key:
            operation["security"] = [{"key": []}]
        if body:
            operation["requestBody"] = {"required": True, "content": _json(body)}
            _widen(schemas[body.__name__])
    document["paths"]["/ready"]["get"]["responses"] |= _failures([503])
    document["paths"]["/metrics"]["get"]["responses"]["200"]["content"] = {"text/plain": {}}


def _widen(schema: Json) -> None:
    """To what `parse` drops before it validates."""
    properties, null = schema["properties"], {"type": "null"}
    for name, field in properties.items():
        if name not in schema["required"] and null not in field.get("anyOf", ()):
            properties[name] = {"anyOf": [field, null]}
    properties |= {name: {"description": "Ignored."} for name in sorted(BOOKKEEPING)}
    properties |= {name: {"enum": [*values, None]} for name, values in NEUTRAL.items()}


def _json(kind: type) -> Json:
    return {"application/json": {"schema": {"$ref": f"#/components/schemas/{kind.__name__}"}}}


def _failures(statuses: Iterable[int]) -> Json:
    return {str(status): {"description": _FAILURES[status], "content": _json(ErrorReply)} for status in statuses}
