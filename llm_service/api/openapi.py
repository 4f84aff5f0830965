"""The bodies in the OpenAPI document. FastAPI never sees them, and replies are written as plain dictionaries."""

from collections.abc import Iterable
from typing import Any, Literal

import msgspec
from msgspec import Struct

from llm_service.api.decoding import Json
from llm_service.api.fields import BOOKKEEPING, EXPANDED, NEUTRAL, RENAMED
from llm_service.api.files import UploadForm
from llm_service.api.generating import DetokenizeBody
from llm_service.api.messages.request import MessagesBody
from llm_service.api.responses.request import ResponsesBody
from llm_service.api.transcriptions import TranscriptionForm
from llm_service.chat.conversation import ChatMessage, Invocation
from llm_service.chat.request import ChatRequest, CompletionRequest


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
    notes: list[str] = []
    ignored: list[str] = []


class AnswerCall(Struct, tag="function"):
    id: str
    function: Invocation


class Answer(Struct):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None = None
    tool_calls: list[AnswerCall] = []
    reasoning: str | None = None


class _Choice(Struct, kw_only=True):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"]
    logprobs: dict[str, list[Any]] | None
    token_ids: list[int] = []
    stop_reason: str | int | None = None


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


class ResponsesReply(Struct, tag_field="object", tag="response"):
    """As in OpenAI's Responses API."""

    id: str
    status: Literal["completed", "incomplete"]
    output: list[dict[str, Any]]
    usage: dict[str, Any]
    epd: Epd


class MessagesReply(Struct, tag="message"):
    """As in Anthropic's Messages API."""

    id: str
    content: list[dict[str, Any]]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
    usage: dict[str, int]
    epd: Epd


class MessagesCause(Struct):
    type: str
    message: str
    details: dict[Literal["error_code"], str] | None = None


class MessagesError(Struct, tag="error"):
    error: MessagesCause


class TokenCount(Struct):
    input_tokens: int


class TokenizeBody(Struct):
    """`prompt` with the fields of a completion, or `messages` with those of a chat."""

    prompt: str | None = None
    messages: list[ChatMessage] | None = None
    return_token_strs: bool = False


class Tokens(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Rendered(Struct):
    token_ids: list[int]


class Detokenized(Struct):
    prompt: str
    text: str


class Transcription(Struct):
    text: str


class FileObject(Struct, tag_field="object", tag="file"):
    id: str
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str
    status: Literal["processed", "error"]
    status_details: str | None


class FileList(Struct, tag_field="object", tag="list"):
    data: list[FileObject]
    has_more: bool


class DeletedFile(Struct, tag_field="object", tag="file"):
    id: str
    deleted: bool


_FAILURES = {
    400: "The request cannot be served as written.",
    401: "The API key is missing or wrong.",
    404: "No such model or file is here.",
    408: "The body stopped arriving.",
    413: "The body is too large.",
    429: "The server is full.",
    500: "The server failed.",
    503: "A stage that the request needs is down.",
    504: "The request ran out of time.",
}
_ROUTES: dict[str, tuple[type | None, type]] = {
    "/v1/chat/completions": (ChatRequest, ChatCompletion),
    "/v1/completions": (CompletionRequest, Completion),
    "/v1/responses": (ResponsesBody, ResponsesReply),
    "/v1/responses/input_tokens": (ResponsesBody, TokenCount),
    "/v1/messages": (MessagesBody, MessagesReply),
    "/v1/messages/count_tokens": (MessagesBody, TokenCount),
    "/v1/audio/transcriptions": (TranscriptionForm, Transcription),
    "/tokenize": (TokenizeBody, Tokens),
    "/detokenize": (DetokenizeBody, Detokenized),
    "/v1/chat/completions/render": (ChatRequest, Rendered),
    "/v1/completions/render": (CompletionRequest, list[Rendered]),
    "/v1/models": (None, Models),
    "/v1/models/{name}": (None, Model),
}
_FILE_ROUTES: dict[tuple[str, str], type | None] = {
    ("/v1/files", "post"): FileObject,
    ("/v1/files", "get"): FileList,
    ("/v1/files/{file_id}", "get"): FileObject,
    ("/v1/files/{file_id}", "delete"): DeletedFile,
    ("/v1/files/{file_id}/content", "get"): None,
}
_REFERENCE = "#/components/schemas/{name}"
_EVENTS = {"text/event-stream": {"schema": {"description": "With `stream`: the protocol's events."}}}


def describe(document: Json, has_key: bool) -> None:
    kinds = [kind for pair in _ROUTES.values() for kind in pair if kind] + [ErrorReply, MessagesError]
    kinds += [UploadForm, *filter(None, _FILE_ROUTES.values())]
    _, schemas = msgspec.json.schema_components(kinds, ref_template=_REFERENCE)
    document["components"] = {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    for path, (body, reply) in _ROUTES.items():
        (operation,) = document["paths"][path].values()
        answer = {"description": "The answer.", "content": _json(reply) | (_EVENTS if body else {})}
        failure = MessagesError if body is MessagesBody else ErrorReply
        operation["responses"] = {"200": answer} | _failures(_FAILURES if body else (401, 404), failure)
        if has_key:
            operation["security"] = [{"key": []}]
        if body is TranscriptionForm:
            answer["content"] = _json(reply) | _EVENTS | {"text/plain": {}}
            operation["requestBody"] = {"required": True, "content": _form(schemas[body.__name__])}
        elif body:
            operation["requestBody"] = {"required": True, "content": _json(body)}
    _describe_files(document, has_key)
    for body in (ChatRequest, CompletionRequest):
        _widen(schemas[body.__name__])
    for path in ("/health", "/ready"):
        document["paths"][path]["get"]["responses"] |= _failures([503], ErrorReply)
    document["paths"]["/metrics"]["get"]["responses"]["200"]["content"] = {"text/plain": {}}


def _describe_files(document: Json, has_key: bool) -> None:
    for (path, method), reply in _FILE_ROUTES.items():
        operation = document["paths"][path][method]
        answer = {"description": "The answer.", "content": _json(reply) if reply else {"application/octet-stream": {}}}
        failures = _FAILURES if method == "post" else (400, 401, 404)
        operation["responses"] = {"200": answer} | _failures(failures, ErrorReply)
        if has_key:
            operation["security"] = [{"key": []}]
        if method == "post":
            form = _form(document["components"]["schemas"][UploadForm.__name__])
            operation["requestBody"] = {"required": True, "content": form}


def _widen(schema: Json) -> None:
    """To what is dropped or translated before a body is validated."""
    properties = schema["properties"]
    null = {"type": "null"}
    for name, field in properties.items():
        if name not in schema["required"] and null not in field.get("anyOf", ()):
            properties[name] = {"anyOf": [field, null]}
    properties |= {name: {"description": "Ignored."} for name in sorted(BOOKKEEPING)}
    properties |= {name: {"enum": [*values, None]} for name, values in NEUTRAL.items()}
    properties |= {name: {"description": f"Another name for {ours}."} for name, ours in RENAMED.items()}
    properties |= {name: {"description": "As other servers take it."} for name in EXPANDED}
    schema["additionalProperties"] = {"description": "Listed in `epd.ignored`, or refused under --strict-requests."}


def _form(schema: Json) -> Json:
    properties = schema["properties"] | {"file": {"type": "string", "format": "binary"}}
    return {"multipart/form-data": {"schema": schema | {"properties": properties, "required": ["file"]}}}


def _json(kind: type) -> Json:
    (schema,), _ = msgspec.json.schema_components([kind], ref_template=_REFERENCE)
    return {"application/json": {"schema": schema}}


def _failures(statuses: Iterable[int], kind: type) -> Json:
    return {str(status): {"description": _FAILURES[status], "content": _json(kind)} for status in statuses}
