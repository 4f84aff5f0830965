"""`from epd import LLM`: a model in a Python program."""

import argparse
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn, Self, overload

import msgspec

from epd import flags
from epd.offline.service import ROUTES, Call, Service, without_streaming
from epd.peers.translate import translate
from epd.peers.words import words_of
from epd.settings import OFFLINE_OPTIONS, Settings
from protocol.errors import Expired, Overloaded, RequestError, SetupError, Unavailable

Json = dict[str, Any]
Conversation = Sequence[Mapping[str, Any]]

_CHAT = "/v1/chat/completions"


class LLM:
    """Loads a model in processes of its own, which end with `close`, the `with` block or the program.

    Keyword arguments are the flags of `epd serve`, in any spelling that it takes. Requests and replies are the JSON
    bodies of the HTTP API. Threads may share one.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        translation = translate(words_of({"model": model, **settings}), OFFLINE_OPTIONS)
        parser = _Parser(allow_abbrev=False, add_help=False)
        for group in OFFLINE_OPTIONS:
            flags.add_flags(parser, "", group)
        given = parser.parse_args(translation.arguments)
        translation.log()
        options: Settings = {group: flags.read(group, given, os.environ) for group in OFFLINE_OPTIONS}
        self._service = Service(options, translation.variables)
        self._close = weakref.finalize(self, self._service.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._close()

    @overload
    def chat(self, messages: Conversation, **fields: Any) -> Json: ...

    @overload
    def chat(self, messages: Sequence[Conversation], **fields: Any) -> list[Json]: ...

    def chat(self, messages: Any, **fields: Any) -> Json | list[Json]:
        """The chat completion of a conversation. A list of conversations is answered as by `batch`."""
        if isinstance(messages, list | tuple) and all(isinstance(item, list | tuple) for item in messages):
            return self.batch({"messages": conversation, **fields} for conversation in messages)
        return self._ask(_CHAT, {"messages": messages, **fields})

    def complete(self, prompt: str | Sequence[Any], **fields: Any) -> Json:
        """The completion of a prompt, with no chat template."""
        return self._ask("/v1/completions", {"prompt": prompt, **fields})

    def batch(self, bodies: Iterable[Mapping[str, Any]], url: str = _CHAT) -> list[Json]:
        """Runs many requests at once, and returns their replies in order. One that is refused gives `{"error": …}`."""
        if url not in ROUTES:
            raise RequestError(f"url must be one of {', '.join(ROUTES)}.", "url")
        calls = (Call(number, url, _encode(body)) for number, body in enumerate(bodies))
        replies = {result.call.number: result.body for result in self._service.post_all(calls)}
        return [replies[number] for number in range(len(replies))]

    def _ask(self, route: str, body: Json) -> Json:
        result = self._service.post(Call(0, route, _encode(body)))
        if result.status == 200:
            return result.body
        error = result.body["error"]
        if result.status < 500 and result.status != 429:
            raise RequestError(error["message"], error.get("param"))
        raise {429: Overloaded, 504: Expired}.get(result.status, Unavailable)(error["message"])


def _encode(body: Mapping[str, Any]) -> bytes:
    """As in OpenAI's client, `extra_body` holds more fields."""
    fields = dict(body)
    fields |= fields.pop("extra_body", None) or {}
    return msgspec.json.encode(without_streaming(fields))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SetupError(f"LLM(): {message}")
