"""Call formats whose arguments are one JSON object."""

import re
from collections.abc import Callable

import msgspec

from llm_service.chat.calls import CallFormat, Offer, OpenCall
from llm_service.chat.conversation import Function
from llm_service.chat.cursor import Cursor, Waiting
from llm_service.chat.lark import Lark
from llm_service.chat.parameters import Parameters, is_json
from processors.text.dialects import kimi_call_id
from processors.text.tokenizer import BREAK


class Kimi(CallFormat):
    begin = "<|tool_calls_section_begin|>"
    end = "<|tool_calls_section_end|>"
    call_end = "<|tool_call_end|>"
    inner_tags = ("<|tool_call_begin|>", "<|tool_call_argument_begin|>")
    heads = inner_tags[:1]
    stands_alone = True
    lead = gap = ""
    ends_reasoning = True

    def parse(self, cursor: Cursor, offer: Offer, call: OpenCall) -> Waiting[bool]:
        middle = self.inner_tags[1]
        has_begun = (yield from cursor.skip(*self.heads)) or (yield from cursor.peek("functions."))
        if not has_begun or not (call_id := (yield from cursor.label(middle, "{"))):
            return False
        yield from cursor.skip(middle)
        call.name = self._name_in(call_id, offer)
        if not (yield from _read_arguments(cursor, call, self.call_end)):
            return False
        yield from cursor.skip(self.call_end)
        call.name = call.name or self._name_for(call.arguments, offer)
        return bool(call.name)

    def rule(self, lark: Lark, function: Function) -> str:
        opening, middle, end = map(lark.tag, (*self.inner_tags, self.call_end))
        name = lark.text(f"functions.{function.name}:")
        return f"{opening} {name} /[0-9]{{1,4}}/ {middle} {_object_rule(lark, function)} {end}"

    def call_id(self, name: str, number: int) -> str:
        return kimi_call_id(name, number)

    def _name_in(self, call_id: str, offer: Offer) -> str:
        """The model copies the style of ids that it has seen, and gateways replace or drop their punctuation."""
        name = re.sub(r"^functions\.|:\d+$", "", call_id)
        if name in offer.functions or re.fullmatch(r"functions\.\S+:\d+", call_id):
            return name
        letters = _letters(call_id)
        fitting = [name for name in offer.functions if re.fullmatch(rf"(functions)?{_letters(name)}\d*", letters)]
        return max(fitting, key=len, default="")

    def _name_for(self, arguments: str, offer: Offer) -> str:
        """The one function that takes these arguments, if they single one out."""
        keys = msgspec.json.decode(arguments, type=dict[str, msgspec.Raw]).keys()
        schemas = {name: Parameters(function.parameters or {}) for name, function in offer.functions.items()}
        fitting = [name for name, schema in schemas.items() if schema.takes(keys)]
        if len(fitting) > 1:
            fitting = [name for name in fitting if schemas[name].is_met_by(keys)]
        return fitting[0] if len(fitting) == 1 else ""


class MinimaxText(CallFormat):
    begin = "<function_call>"
    end = "```"
    call_end = ")"
    heads = ("```", "functions.")
    lead = "```typescript\n"
    shares_section = False

    def parse(self, cursor: Cursor, offer: Offer, call: OpenCall) -> Waiting[bool]:
        place, head = yield from cursor.find("functions.", limit=40)
        if not head or not re.fullmatch(r"\s*(```\w*\s+)?", cursor.text[:place]):
            return False
        cursor.take_tag(head)
        call.name = yield from cursor.label("(")
        if not call.name:
            return False
        cursor.take_tag("(")
        is_whole = yield from _read_arguments(cursor, call, self.call_end)
        yield from cursor.skip(self.call_end)
        return is_whole

    def rule(self, lark: Lark, function: Function) -> str:
        return f"{lark.text(f'functions.{function.name}(')} {_object_rule(lark, function)} {lark.text(')')}"


class JsonLines(CallFormat):
    begin = "<tool_calls>"
    end = "</tool_calls>"
    call_end = "}"
    heads = ("{",)
    doubtful_head = '{"name"'

    _USUAL_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"arguments"\s*:\s*')

    class _Line(msgspec.Struct, forbid_unknown_fields=True):
        name: str
        arguments: msgspec.Raw = msgspec.Raw(b"{}")

    def parse(self, cursor: Cursor, offer: Offer, call: OpenCall) -> Waiting[bool]:
        if not (yield from cursor.peek("{")):
            return False
        place, found = yield from cursor.find(": {", ":{", "}", limit=400)
        start = place + len(found) - 1
        if found.endswith("{") and (head := self._USUAL_HEAD.fullmatch(cursor.text[:start])):
            cursor.take(start)
            call.name = head[1]
            is_whole = yield from _read_arguments(cursor, call, self.call_end)
            yield from cursor.skip(self.call_end)
            return is_whole
        return (yield from self._parse_whole(cursor, call))

    def rule(self, lark: Lark, function: Function) -> str:
        head = lark.text(f'{{"name": "{function.name}", "arguments": ')
        return f"{head} {_object_rule(lark, function)} {lark.text('}')}"

    def _parse_whole(self, cursor: Cursor, call: OpenCall) -> Waiting[bool]:
        """For a line whose keys come in another order, or which has no arguments."""
        pieces: list[str] = []
        yield from _read_object(cursor, pieces.append)
        try:
            line = msgspec.json.decode("".join(pieces), type=self._Line)
        except (ValueError, RecursionError):
            return False
        arguments = bytes(line.arguments).decode()
        if not arguments.startswith("{"):
            return False
        call.name = line.name
        call.pieces.append(arguments)
        return True


class Hermes(JsonLines):
    begin = "<tool_call>"
    end = "</tool_call>"
    shares_section = False


def _read_arguments(cursor: Cursor, call: OpenCall, call_end: str) -> Waiting[bool]:
    following = yield from cursor.peek("{", call_end)
    if following == "{":
        yield from _read_object(cursor, call.pieces.append)
    elif following:
        call.pieces.append("{}")
    return is_json(call.arguments)


def _read_object(cursor: Cursor, write: Callable[[str], None]) -> Waiting[None]:
    """From the brace that comes next to its partner, or to markup that shows the object to be broken."""
    write(cursor.take_tag("{").lstrip())
    depth = 1
    while depth:
        mark = yield from cursor.pass_until(('"', "{", "}", "<", "`", BREAK), write)
        if mark not in ('"', "{", "}"):
            return
        write(cursor.take(1))
        if mark == '"':
            yield from _read_string(cursor, write)
        else:
            depth += 1 if mark == "{" else -1


def _read_string(cursor: Cursor, write: Callable[[str], None]) -> Waiting[None]:
    while (yield from cursor.pass_until(('"', "\\"), write)) == "\\":
        yield from cursor.wait_for(2)
        write(cursor.take(2).replace(BREAK, ""))
    write(cursor.take(1))


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text)


def _object_rule(lark: Lark, function: Function) -> str:
    schema = function.parameters or {"properties": {}}
    # JSON Schema allows undeclared keys unless told otherwise, but no function expects them.
    closed = {"additionalProperties": False} if Parameters(schema).is_closed() else {}
    return lark.json(closed | schema | {"type": "object"}, bool(function.strict))
