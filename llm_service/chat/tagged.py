"""Call formats that write each argument between tags of its own. Models often leave a closing tag out."""

import json

from llm_service.chat.calls import CallFormat, Offer, OpenCall
from llm_service.chat.conversation import Function
from llm_service.chat.cursor import STOP, Cursor, Waiting
from llm_service.chat.lark import Lark
from llm_service.chat.parameters import END, Parameters
from processors.text.tokenizer import BREAK


class _Value:
    """One argument. A value that can only be a string is passed on as it grows, and any other once it is whole."""

    def __init__(self, call: OpenCall, parameters: Parameters, key: str, *, guided: bool, padding: str) -> None:
        self._call = call
        self._parameters = parameters
        self._key = key
        self._guided = guided
        self._lead = padding  # still to be dropped from the front
        self._is_text = parameters.is_text(key, guided)
        self._has_begun = False
        self.held = ""

    def add(self, text: str) -> None:
        self.held += text.removeprefix(self._lead)
        self._lead = ""
        if self._is_text and not self._has_begun and len(self.held.strip()) > len("null"):
            self._has_begun = True
            self._call.pieces.append('"')
        if self._has_begun:
            certain = self.held.removesuffix("\n")
            self.held = self.held[len(certain) :]
            self._call.pieces.append(_json(certain)[1:-1])

    def close(self, padding: str) -> None:
        text = self.held.removesuffix(padding)
        rest = _json(text)[1:] if self._has_begun else self._parameters.read(self._key, text, self._guided)
        self._call.pieces.append(rest)


class _Tagged(CallFormat):
    function: str  # the tags that open a call and a parameter, with {} for the name
    parameter: str
    padding = ""  # on both sides of a value
    stands_alone = True

    def __init__(self) -> None:
        self._function_start, _, self._name_end = self.function.partition("{}")
        self._parameter_start = self.parameter.partition("{}")[0]
        self.heads = (self._function_start,)
        self._call_endings = (self.call_end, self.end, self._function_start, STOP)  # as it may lack its own tag

    def parse(self, cursor: Cursor, offer: Offer, call: OpenCall) -> Waiting[bool]:
        name = yield from self._read_name(cursor, self._function_start)
        if not name or not (yield from cursor.peek(self._parameter_start, *self._call_endings)):
            return False
        call.name = name
        call.pieces.append("{")
        function = offer.functions.get(name)
        parameters = Parameters((function and function.parameters) or {})
        awaited = {key: self.parameter.format(key) for key in parameters.names()}
        separator = ""
        while key := (yield from self._read_name(cursor, self._parameter_start)):
            call.pieces.append(f"{separator}{_json(key)}: ")
            separator = ", "
            awaited.pop(key, None)
            value = _Value(call, parameters, key, guided=offer.guided, padding=self.padding)
            if not (yield from self._read_value(cursor, value, list(awaited.values()), offer.guided)):
                return False
        if not (yield from cursor.peek(*self._call_endings)):
            return False
        yield from cursor.skip(self.call_end)
        call.pieces.append("}")
        return True

    def rule(self, lark: Lark, function: Function) -> str:
        parameters = Parameters(function.parameters or {})
        lines = parameters.rule(lark, self.parameter + self.padding, bool(function.strict), self.padding + END)
        return " ".join((lark.text(self.function.format(function.name) + "\n"), lines, lark.text(self.call_end)))

    def _read_name(self, cursor: Cursor, start: str) -> Waiting[str]:
        if not (yield from cursor.skip(start)) or not (name := (yield from cursor.label(self._name_end))):
            return ""
        cursor.take_tag(self._name_end)
        return name

    def _read_value(self, cursor: Cursor, value: _Value, awaited: list[str], guided: bool) -> Waiting[bool]:
        """A tag ends the value only where what follows fits. Under a grammar, no closing tag can be missing."""
        tags = (END,) if guided else (END, self._parameter_start, self.call_end, self.end)
        while tag := (yield from cursor.pass_until(tags, value.add)):
            if tag == END:
                if (yield from cursor.peek(self._parameter_start, *self._call_endings, after=END)):
                    cursor.take_tag(END)
                    value.close(self.padding)
                    return True
            elif tag == self._parameter_start:
                if value.held.endswith("\n") and (yield from cursor.peek(*awaited)):
                    break
            elif (yield from self._ends_call(cursor, tag)):
                break
            value.add(cursor.take_tag(tag).replace(BREAK, ""))
        if not tag and cursor.is_cut:
            return False
        value.close("\n")
        return True

    def _ends_call(self, cursor: Cursor, tag: str) -> Waiting[bool]:
        """Whether a closing tag inside an open value is meant: it is, unless the value's own is still to come."""
        if tag == self.call_end and not (yield from cursor.peek(self.end, self._function_start, STOP, after=tag)):
            return False
        _, following = yield from cursor.find(END, self._function_start)
        return following != END


class Mimo(_Tagged):
    begin = "<tool_call>"
    end = "</tool_call>"
    call_end = "</function>"
    function = "<function={}>"
    parameter = "<parameter={}>"
    shares_section = False


class Qwen(Mimo):
    padding = "\n"


class MinimaxM2(_Tagged):
    begin = "<minimax:tool_call>"
    end = "</minimax:tool_call>"
    call_end = "</invoke>"
    function = '<invoke name="{}">'
    parameter = '<parameter name="{}">'


def _json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
