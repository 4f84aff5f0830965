"""What an answer's text can be held to: JSON, a pattern, a list of choices or a grammar. Each writes its own rule."""

import re
from typing import Annotated, Any

import msgspec
from llguidance.gbnf_to_lark import is_lark_syntax
from msgspec import Meta, Struct

from llm_service.chat.grammar_trial import read_gbnf
from llm_service.chat.lark import Lark, Schema
from protocol.errors import RequestError

Source = Annotated[str, Meta(min_length=1, max_length=200_000)]
Triggers = Annotated[list[Source], Meta(max_length=64)]

_INLINED_START = re.compile(r"^[ \t]*[?!]start\b", re.MULTILINE)  # llguidance knows Lark by a bare `start`


class NamedSchema(Struct):
    schema: dict[str, Any]


class PlainText(Struct, tag="text"):
    pass


class JsonObject(Struct, tag="json_object", forbid_unknown_fields=True):
    def rule(self, lark: Lark) -> str:
        return _json_rule(lark, {"type": "object"})


class JsonSchema(Struct, tag="json_schema"):
    json_schema: NamedSchema

    def rule(self, lark: Lark) -> str:
        return _json_rule(lark, self.json_schema.schema)


class Structure(Struct):
    begin: str
    schema: dict[str, Any]
    end: str


class SchemaContent(Struct, tag="json_schema", forbid_unknown_fields=True):
    json_schema: dict[str, Any]


class Tag(Struct, tag="tag", forbid_unknown_fields=True):
    begin: str
    content: SchemaContent
    end: str


class TriggeredTags(Struct, tag="triggered_tags", forbid_unknown_fields=True):
    """XGrammar's newer way to write structures and triggers."""

    tags: Annotated[list[Tag], Meta(min_length=1, max_length=1024)]
    triggers: Triggers
    at_least_one: bool = False
    stop_after_first: bool = False


class StructuralTag(Struct, tag="structural_tag", forbid_unknown_fields=True):
    """Free text, in which a trigger must go on as one of the structures that begin with it."""

    structures: Annotated[list[Structure], Meta(max_length=1024)] = []
    triggers: Triggers = []
    format: TriggeredTags | None = None

    def __post_init__(self) -> None:
        if bool(self.format) == bool(self.structures or self.triggers):
            raise ValueError("A structural tag takes either structures and triggers, or a format")
        if self.format:
            if self.format.at_least_one or self.format.stop_after_first:
                raise ValueError("at_least_one and stop_after_first are not supported. tool_choice can force a call")
            self.structures = [Structure(tag.begin, tag.content.json_schema, tag.end) for tag in self.format.tags]
            self.triggers = self.format.triggers
        if not self.triggers:
            raise ValueError("A structural tag needs triggers")

    def rule(self, lark: Lark) -> str:
        sections = []
        for trigger in self.triggers:
            endings = [
                f"{lark.text(one.begin.removeprefix(trigger))} {lark.json(one.schema, strict=True)} {lark.tag(one.end)}"
                for one in self.structures
                if one.begin.startswith(trigger)
            ]
            if not endings:
                raise RequestError(f"No structure begins with the trigger {trigger[:100]!r}.")
            sections.append(f"{lark.through(trigger)} {lark.either(endings)}")
        return f"{lark.either(sections)}* {lark.ANYTHING}"


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: Source | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: Source | None = None  # GBNF or Lark
    structural_tag: str | StructuralTag | None = None

    def __post_init__(self) -> None:
        given = [name for name in self.__struct_fields__ if getattr(self, name) not in (None, False)]
        if len(given) != 1:
            message = f"An answer can be held to exactly one of {', '.join(self.__struct_fields__)}."
            raise RequestError(message, "structured_outputs")

    def rule(self, lark: Lark) -> str:
        if self.regex:
            return lark.regex(self.regex)
        if self.choice:
            return lark.either(lark.text(choice) or '""' for choice in self.choice)
        if self.grammar:
            return lark.nested(_as_lark(self.grammar))
        if self.structural_tag is not None:
            return _decoded(self.structural_tag, StructuralTag).rule(lark)
        return _json_rule(lark, {"type": "object"} if self.json is None else _decoded(self.json, dict))


Shape = JsonObject | JsonSchema | StructuralTag | StructuredOutputs
ResponseFormat = PlainText | JsonObject | JsonSchema | StructuralTag


def _json_rule(lark: Lark, schema: Schema) -> str:
    return f"{lark.SPACE} {lark.json(schema, strict=True)}"


def _decoded(value: Any, kind: type) -> Any:
    """For the fields that may also hold their JSON as a string."""
    try:
        return msgspec.json.decode(value, type=kind) if isinstance(value, str) else value
    except msgspec.DecodeError as error:
        raise RequestError(f"The JSON in structured_outputs cannot be read: {error}.", "structured_outputs") from None


def _as_lark(grammar: str) -> str:
    grammar = _INLINED_START.sub("start", grammar)
    try:
        return grammar if is_lark_syntax(grammar) else read_gbnf(grammar)
    except ValueError as error:
        raise RequestError(f"The grammar cannot be read: {str(error)[:200]}", "structured_outputs") from None
