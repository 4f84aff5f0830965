"""A body's bytes as JSON, and JSON as typed records, with errors that name the field."""

import gc
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec

from protocol.errors import RequestError

Json = dict[str, Any]
T = TypeVar("T")

MAX_FIELDS = 1024  # at the top of a body

# An escaped backslash, a whole surrogate pair, or (the group) half of one, as a string cut inside an emoji leaves it.
_SURROGATE = re.compile(rb"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f][\da-f]{2})", re.IGNORECASE)


def decode(data: bytes | bytearray, max_depth: int) -> Json:
    too_deep = f"The body is nested over the limit of {max_depth} levels (--max-json-depth)."
    try:
        with _without_collections():
            fields = _decode_object(data.removeprefix(BOM_UTF8) if data.startswith(BOM_UTF8) else data)
    except RecursionError:
        raise RequestError(too_deep) from None
    except UnicodeDecodeError:
        raise RequestError("The body is not UTF-8.") from None
    except ValueError as error:
        raise RequestError(f"The body is not a JSON object: {error}") from None
    if len(fields) > MAX_FIELDS:
        raise RequestError(f"The body has over {MAX_FIELDS:,} fields.")
    for name, value in fields.items():
        if _is_deeper(value, max_depth - 1):
            raise RequestError(too_deep, name[:100])
    return fields


def convert(value: Any, kind: type[T], place: str = "") -> T:
    """`place` is where `value` stands in the body."""
    try:
        return msgspec.convert(value, kind, strict=False, str_keys=True)  # some languages write 4 as 4.0, or as "4"
    except msgspec.ValidationError as error:
        if isinstance(error.__cause__, RequestError):
            raise error.__cause__ from None
        fault, found, path = str(error).rpartition(" - at `$")
        if not found:
            fault = path
            path = ""
        param = (place + path.removesuffix("`")).removeprefix(".")[:200]
        if param:
            raise RequestError(f"{fault[-300:]} - at `{param}`", param) from None
        named = re.search(r"field `(\w+)`$", fault)
        raise RequestError(fault[-300:], named[1] if named else None) from None


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


@contextmanager
def _without_collections() -> Iterator[None]:
    """The decoder holds the interpreter until it is done, and collecting among its new objects would triple that."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _decode_object(data: bytes | bytearray) -> Json:
    try:
        return msgspec.json.decode(data, type=dict)
    except msgspec.DecodeError:
        if not _SURROGATE.search(data):
            raise
    mended = bytearray(data)  # in place: `sub` would hold a piece for every match, and the interpreter throughout
    for found in _SURROGATE.finditer(data):
        if found[1]:
            mended[found.start() : found.end()] = rb"\ufffd"
    return msgspec.json.decode(mended, type=dict)


def _is_deeper(value: Any, max_levels: int) -> bool:
    level = [value] if type(value) in (dict, list) else []
    for _ in range(max_levels):
        if not level:
            break
        children = (one.values() if type(one) is dict else one for one in level)
        level = [item for items in children for item in items if type(item) in (dict, list)]
    return bool(level)
