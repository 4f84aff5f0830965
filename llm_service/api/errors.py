"""Failures, in OpenAI's shape and in Anthropic's."""

import logging
from dataclasses import dataclass
from typing import Any

import msgspec
from fastapi import Response

from llm_service.chat.errors import ContextOverflow, GenerationFailed
from llm_service.front.files import FileGone
from protocol.errors import Expired, Overloaded, RequestError, Unavailable
from protocol.units import MediaError

logger = logging.getLogger(__name__)

CLIENT_LEFT = 499  # for the log and the metrics; nobody is there to be sent it

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


@dataclass(eq=False)
class ApiError(Exception):
    status: int
    message: str
    param: str | None = None
    code: str | None = None

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        details = {"details": {"error_code": self.code}} if self.code else {}
        return {"type": "error", "error": {"type": kind, "message": self.message, **details}}

    def response(self, body: dict[str, Any] | None = None) -> Response:
        data = msgspec.json.encode(body or self.body())
        return Response(data, self.status, _HEADERS.get(self.status), "application/json")


def explain(error: Exception, request_id: str = "A request") -> ApiError:
    """What the client is told. Only messages that were written for people leave the process."""
    match error:
        case ApiError():
            return error
        case ContextOverflow():
            return ApiError(400, str(error), error.param, "context_length_exceeded")
        case FileGone():
            return ApiError(404, str(error), error.param, "file_not_found")
        case GenerationFailed():
            return ApiError(500, str(error))
        case RequestError():
            return ApiError(400, str(error), error.param)
        case MediaError():
            return ApiError(400, str(error))
        case Overloaded():
            return ApiError(429, str(error))
        case Unavailable():
            return ApiError(503, str(error))
        case Expired():
            return ApiError(504, str(error))
    logger.error("%s failed", request_id, exc_info=error)
    return ApiError(500, "The server failed on this request. Its log has the cause.")
