"""How each family writes tool calls: reading one, and the grammar that forces one."""

import json
import re
import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass

import msgspec

from llm_service.api.schema import Function
from llm_service.chat.lark import Lark
from llm_service.chat.parameters import END, Parameters, is_json
from processors.text.dialects import PLAIN, kimi_call_id


@dataclass(frozen=True)
class Offer:
    """The tools of one request."""

    functions: dict[str, Function]
    guided: bool  # a grammar is in force
    single: bool  # the answer ends with its first call
    num_earlier_calls: int


Reading = tuple[str, str] | None  # the function's name, and its arguments as a JSON object


class CallFormat(ABC):
    """A section is `begin`, `lead`, one or more calls each followed by `gap`, and `end`."""

    begin: str
    end: str
    call_end: str  # the last characters of a call, which may also occur inside one
    lead = gap = "\n"
    inner_tags: tuple[str, ...] = ()
    shares_section = True  # parallel calls stand in one section
    ends_reasoning = False  # `begin` counts inside the reasoning

    @abstractmethod
    def read(self, text: str, offer: Offer) -> Reading:
        """None unless `text` is exactly one whole call."""

    @abstractmethod
    def rule(self, lark: Lark, function: Function) -> str: ...

    def call_id(self, name: str, number: int) -> str:
        return f"call_{uuid.uuid4().hex[:24]}"


class _Tagged(CallFormat):
    function: str  # the tags that open a call and a parameter, with {} for the name
    parameter: str

    def __init__(self) -> None:
        function, parameter = (tag.format("([^<>\n]+?)") for tag in (self.function, self.parameter))
        self._function = re.compile(rf"{function}\s*")
        following = rf"(?={self.parameter.partition('{')[0]}|{self.call_end}\Z)"
        self._parameter = re.compile(rf"{parameter}(.*?){END}\s*{following}", re.DOTALL)

    def read(self, text: str, offer: Offer) -> Reading:
        if not (head := self._function.match(text)):
            return None
        values, place = {}, head.end()
        while found := self._parameter.match(text, place):
            values[found[1]], place = found[2], found.end()
        if text[place:] != self.call_end:
            return None
        function = offer.functions.get(head[1])
        parameters = Parameters((function and function.parameters) or {})
        pairs = (
            f"{json.dumps(k, ensure_ascii=False)}: {parameters.read(k, v, offer.guided)}" for k, v in values.items()
        )
        return head[1], f"{{{', '.join(pairs)}}}"

    def rule(self, lark: Lark, function: Function) -> str:
        lines = Parameters(function.parameters or {}).rule(lark, self.parameter, bool(function.strict))
        return " ".join((lark.text(self.function.format(function.name) + "\n"), lines, lark.text(self.call_end)))


class _Mimo(_Tagged):
    begin, end, call_end = "<tool_call>", "</tool_call>", "</function>"
    function, parameter = "<function={}>", "<parameter={}>"
    shares_section = False


class _MinimaxM2(_Tagged):
    begin, end, call_end = "<minimax:tool_call>", "</minimax:tool_call>", "</invoke>"
    function, parameter = '<invoke name="{}">', '<parameter name="{}">'


class _Kimi(CallFormat):
    begin, end, call_end = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", "<|tool_call_end|>"
    inner_tags = ("<|tool_call_begin|>", "<|tool_call_argument_begin|>")
    lead = gap = ""
    ends_reasoning = True

    def read(self, text: str, offer: Offer) -> Reading:
        head, middle, rest = text.removesuffix(self.call_end).partition(self.inner_tags[1])
        named = re.fullmatch(r"<\|tool_call_begin\|>\s*(?:functions\.)?([^\s<]+?)(?::\d+)?\s*", head)
        if not (named and middle and (arguments := _arguments(rest))):
            return None
        if not named[1].isdigit() or named[1] in offer.functions:
            return named[1], arguments
        # The model gave only the call's number, so its arguments must single the function out.
        keys = msgspec.json.decode(arguments, type=dict[str, msgspec.Raw]).keys()
        fitting = [
            name for name, function in offer.functions.items() if Parameters(function.parameters or {}).takes(keys)
        ]
        return (fitting[0], arguments) if len(fitting) == 1 else None

    def rule(self, lark: Lark, function: Function) -> str:
        opening, middle, end = map(lark.tag, (*self.inner_tags, self.call_end))
        name = lark.text(f"functions.{function.name}:")
        return f"{opening} {name} /[0-9]{{1,4}}/ {middle} {_object_rule(lark, function)} {end}"

    def call_id(self, name: str, number: int) -> str:
        return kimi_call_id(name, number)


class _MinimaxText(CallFormat):
    begin, end, call_end = "<function_call>", "```", ")"
    lead = "```typescript\n"
    shares_section = False

    def read(self, text: str, offer: Offer) -> Reading:
        found = re.fullmatch(r"(?:```\w*\s+)?functions\.([^\s(]+)\((.*)\)", text, re.DOTALL)
        return (found[1], arguments) if found and (arguments := _arguments(found[2])) else None

    def rule(self, lark: Lark, function: Function) -> str:
        return f"{lark.text(f'functions.{function.name}(')} {_object_rule(lark, function)} {lark.text(')')}"


class _JsonLines(CallFormat):
    begin, end, call_end = "<tool_calls>", "</tool_calls>", "}"

    class _Line(msgspec.Struct, forbid_unknown_fields=True):
        name: str
        arguments: msgspec.Raw = msgspec.Raw(b"{}")

    def read(self, text: str, offer: Offer) -> Reading:
        try:
            line = msgspec.json.decode(text, type=self._Line)
        except (ValueError, RecursionError):
            return None
        return (line.name, arguments) if (arguments := _arguments(bytes(line.arguments).decode())) else None

    def rule(self, lark: Lark, function: Function) -> str:
        head = lark.text(f'{{"name": "{function.name}", "arguments": ')
        return f"{head} {_object_rule(lark, function)} {lark.text('}')}"


def _arguments(text: str) -> str | None:
    text = text.strip() or "{}"
    return text if text.startswith("{") and is_json(text) else None


def _object_rule(lark: Lark, function: Function) -> str:
    schema = function.parameters or {"properties": {}}
    # JSON Schema allows undeclared keys unless told otherwise, but no function expects them.
    closed = {"additionalProperties": False} if Parameters(schema).is_closed() else {}
    return lark.json(closed | schema | {"type": "object"}, bool(function.strict))


FORMATS: dict[str, CallFormat] = {
    "mimo": _Mimo(),
    "kimi": _Kimi(),
    "minimax_m2": _MinimaxM2(),
    "minimax_text": _MinimaxText(),
    "minimax_m1": _JsonLines(),
    PLAIN: _JsonLines(),
}
