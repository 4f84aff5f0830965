"""Failures of a chat that callers tell apart."""

from protocol.errors import RequestError


class ContextOverflow(RequestError):
    """The prompt does not fit the model's context."""


class GenerationFailed(Exception):
    """The engine could not finish an answer. The message is written for the client."""
