"""Errors whose messages are written for people, and are shown without a traceback."""


class SetupError(Exception):
    """A command cannot start as asked. The message says why, and what to do next."""


class RequestError(ValueError):
    """A request cannot be served as written (HTTP 400). `param` names the field or content part."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class Overloaded(Exception):
    """A bounded queue is full (HTTP 429). Trying again later can succeed."""


class Unavailable(Exception):
    """A stage that the request needs is down (HTTP 503)."""


class Expired(Exception):
    """A request has passed its deadline (HTTP 504)."""
