"""What the gate, the route and the exchange share of one POST."""

import re
import uuid
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field, replace
from typing import Protocol

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Scope

from llm_service.api.decoding import Json
from llm_service.api.errors import ApiError, explain
from llm_service.chat.generation import Generation

_ID_PREFIXES = {"/chat/completions": "chatcmpl-", "/completions": "cmpl-", "/responses": "resp_", "/messages": "msg_"}
_USABLE_ID = re.compile(r"[!-~]{1,128}")  # any other could break a header or forge a log line

_encode = msgspec.json.Encoder().encode


class Answer(Protocol):
    """A reply in one protocol: a whole body, or a stream of server-sent events."""

    names_events: bool  # each has an `event:` line with its type
    ending: bytes  # of a stream that did not fail

    async def whole(self) -> Json: ...

    def chunks(self) -> AsyncGenerator[Json, None]: ...

    def failure(self, error: ApiError) -> list[Json]:
        """The events that end a stream which has begun."""


@dataclass
class Visit:
    path: str
    prefix: str  # of ids on this route
    request_id: str  # ours, which is unique
    client_id: str = ""  # the caller's own name for the request
    renames: dict[str, str] = field(default_factory=dict)  # a chat's name for a part, to this protocol's
    generation: Generation | None = None
    answer: Answer | None = None
    late_status: int = 0  # of a failure that came after a stream had begun with 200

    def take_client_id(self, sent: str) -> None:
        if not self.client_id and _USABLE_ID.fullmatch(sent):
            self.client_id = sent

    @property
    def name(self) -> str:
        """In the `x-request-id` header and the log."""
        return self.client_id or self.request_id

    @property
    def reply_id(self) -> str:
        return self.prefix + self.client_id if self.client_id else self.request_id

    @property
    def is_anthropic(self) -> bool:
        return "/v1/messages" in self.path

    def explain(self, error: Exception) -> ApiError:
        found = explain(error, self.name)
        param = found.param or ""
        holders = (name for name in self.renames if f"{param}.".startswith((f"{name}.", f"{name}[")))
        if old := max(holders, key=len, default=None):
            new = self.renames[old]
            return replace(found, message=found.message.replace(param, new), param=new)
        return found

    def refusal(self, error: ApiError) -> Response:
        return error.response(error.anthropic_body() if self.is_anthropic else None)

    def event(self, chunk: Json) -> bytes:
        if self.answer and self.answer.names_events:
            return b"event: %b\ndata: %b\n\n" % (chunk["type"].encode(), _encode(chunk))
        return b"data: %b\n\n" % _encode(chunk)

    def failure_events(self, error: ApiError) -> bytes:
        return b"".join(map(self.event, self.answer.failure(error) if self.answer else [error.body()]))


def visit_of(scope: Scope) -> Visit:
    state = scope.setdefault("state", {})
    if "visit" not in state:
        path = scope["path"]
        prefix = next((prefix for ending, prefix in _ID_PREFIXES.items() if path.endswith(ending)), "req_")
        state["request_id"] = prefix + uuid.uuid4().hex
        state["visit"] = Visit(path, prefix, state["request_id"])
        state["visit"].take_client_id(Headers(scope=scope).get("x-request-id", ""))
    return state["visit"]
