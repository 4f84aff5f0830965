"""Arguments written one to a tag, strings bare and the rest as JSON. Only the schema tells `12` from `"12"`."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from llm_service.chat.lark import Lark, Schema
from protocol.errors import RequestError

END = "</parameter>"

_PYTHON = {"True": "true", "False": "false", "None": "null"}
_KINDS = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}  # by first character
_MAX_OPTIONS = 1024
# What a list of lines, one for each declared parameter, cannot be held to.
_ACROSS_PARAMETERS = {"not", "if", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas"}


def is_json(text: str) -> bool:
    """Numbers are not converted, so none is too large."""
    with suppress(ValueError, RecursionError):
        return bool(msgspec.json.decode(text, type=msgspec.Raw))
    return False


class Parameters:
    """A function's schema, which may be malformed in any way."""

    def __init__(self, schema: Schema) -> None:
        self._root = schema
        self._objects = self._options(schema)

    def takes(self, keys: Iterable[str]) -> bool:
        return any(_properties(one).keys() >= set(keys) for one in self._objects)

    def is_met_by(self, keys: Iterable[str]) -> bool:
        return any(set(_required(one)) <= set(keys) for one in self._objects)

    def names(self) -> list[str]:
        return [key for one in self._objects for key in _properties(one)]

    def is_text(self, key: str, guided: bool) -> bool:
        """Whether `read` takes whatever is written as a string, unless it spells null."""
        options = self._options_of(key)
        kinds = {kind for option in options for kind in _kinds(option)}
        return kinds - {"null"} == {"string"} and not (guided and any(map(_needs_quotes, options)))

    def is_closed(self) -> bool:
        """Whether the schema's own `properties` are all that it speaks of."""
        root = self._root
        simple = "properties" in root and not root.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
        return simple and self.takes(_required(root))

    def read(self, key: str, text: str, guided: bool) -> str:
        """One value, as JSON. `guided` says that it was written under `rule`."""
        options = self._options_of(key)
        bare = json.dumps(text, ensure_ascii=False)
        value = _PYTHON.get(text.strip(), text.strip())
        if not is_json(value) or any(text in _listed(option) for option in options):
            return bare
        kinds = {kind for option in options for kind in _kinds(option)}
        kind = _KINDS.get(value[0], "number")
        if kind == "string":
            return value if guided and any(map(_needs_quotes, options)) else bare
        return bare if "string" in kinds and kind not in kinds else value

    def rule(self, lark: Lark, opening: str, strict: bool, closing: str = END) -> str:
        """The declared parameters in their order, each between `opening.format(key)` and `closing`."""
        newline = lark.text("\n")
        orders = []
        for one in self._objects:
            properties = _properties(one)
            required = _required(one)
            if beyond := sorted(one.keys() & ({"allOf"} | (_ACROSS_PARAMETERS if strict else set()))):
                raise RequestError(
                    f"This model's calls cannot be held to {beyond[0]} over a tool's parameters.", "tools"
                )
            lines = []
            for key in dict.fromkeys([*properties, *required]):
                value = lark.either(self._values(lark, properties.get(key), strict, closing))
                lines.append(f"({lark.text(opening.format(key))} {value} {newline}){'' if key in required else '?'}")
            orders.append(" ".join(lines) or '""')
        return lark.either(orders)

    def _options_of(self, key: str) -> list[Schema]:
        return [option for one in self._objects for option in self._options(_properties(one).get(key))]

    def _values(self, lark: Lark, schema: Any, strict: bool, closing: str) -> Iterator[str]:
        for option in self._options(schema):
            if listed := _listed(option):
                spelt = (value if isinstance(value, str) else json.dumps(value) for value in listed)
                yield from (lark.text(value + closing) for value in spelt)
            elif _kinds(option) <= {"string"} and not _needs_quotes(option):
                shortest, longest = (option.get(key) for key in ("minLength", "maxLength"))
                yield lark.string(
                    shortest if type(shortest) is int else 0, longest if type(longest) is int else None, closing
                )
            else:
                if (moved := _moved(option)) != option:
                    moved["$defs"] = {"root": _moved(self._root)}
                yield f"{lark.json(moved, strict)} {lark.text(closing)}"

    def _options(self, schema: Any) -> list[Schema]:
        """The alternatives that a schema allows, with references followed and at most one type each."""
        options: list[Schema] = []
        pending = [schema]
        for _ in range(_MAX_OPTIONS):  # references can form a cycle
            if not pending:
                break
            one = found if isinstance(found := pending.pop(0), dict) else {}
            key = next((key for key in ("anyOf", "oneOf", "type") if _list(one.get(key))), None)
            if (target := self._follow(one.get("$ref"))) is not None:
                pending.append(target | _without(one, "$ref"))
            elif len(wrapped := _list(one.get("allOf"))) == 1:
                pending.append(_merged(_without(one, "allOf"), wrapped[0]))
            elif key:
                pending += [_merged(_without(one, key), {key: each} if key == "type" else each) for each in one[key]]
            else:
                options.append(one)
        return options or [{}]

    def _follow(self, reference: Any) -> Schema | None:
        if not (isinstance(reference, str) and reference.startswith("#")):
            return None
        target: Any = self._root
        for step in reference.split("/")[1:]:
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        return target if isinstance(target, dict) else None


def _kinds(option: Schema) -> set[str]:
    if listed := _listed(option):
        return {_KINDS.get(json.dumps(value)[0], "number") for value in listed}
    kind = option.get("type") or ("object" if "properties" in option else "array" if "items" in option else None)
    return {"number" if kind == "integer" else kind} if isinstance(kind, str) else set()


def _needs_quotes(option: Schema) -> bool:
    """llguidance enforces these keywords only inside JSON."""
    return not _listed(option) and bool(option.keys() & {"pattern", "format", "allOf", "$ref"})


def _listed(option: Schema) -> list[Any]:
    return [option["const"]] if "const" in option else _list(option.get("enum"))


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _properties(option: Schema) -> Schema:
    return found if isinstance(found := option.get("properties"), dict) else {}


def _required(option: Schema) -> list[str]:
    return [key for key in _list(option.get("required")) if isinstance(key, str)]


def _without(schema: Schema, key: str) -> Schema:
    return {name: value for name, value in schema.items() if name != key}


def _merged(outer: Schema, inner: Any) -> Schema:
    merged = outer | (inner if isinstance(inner, dict) else {})
    if _properties(outer):
        merged["properties"] = _properties(outer) | _properties(merged)
        merged["required"] = list(dict.fromkeys(_required(outer) + _required(merged)))
    return merged


def _moved(value: Any) -> Any:
    """With its references pointing into a copy of the function's schema, kept at `$defs/root`."""
    if isinstance(value, dict):
        moved = {key: _moved(item) for key, item in value.items()}
        if isinstance(reference := value.get("$ref"), str) and reference.startswith("#"):
            moved["$ref"] = "#/$defs/root" + reference[1:]
        return moved
    return [_moved(item) for item in value] if isinstance(value, list) else value
