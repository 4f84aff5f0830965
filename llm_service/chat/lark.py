"""Writes llguidance grammars. Each method returns an expression that can stand in a rule."""

import json
import re
from collections.abc import Iterable
from typing import Any

from llguidance import regex_to_lark

from protocol.errors import RequestError

Schema = dict[str, Any]

# With free whitespace, a weak model can pad for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_MAX_CHARACTERS = 2_000_000


class Lark:
    """The lexer never backs up, so where two texts can come next, neither may begin with the other."""

    ANYTHING = "/(?s:.+)/?"
    NEWLINES = r"/\n{1,2}/?"
    SPACE = r"/[ \n]{1,2}/?"

    def __init__(self, added_tokens: dict[str, int]) -> None:
        self._added = added_tokens
        self._rules: list[str] = []
        self._num_characters = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def text(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False) if text else ""

    def tag(self, tag: str) -> str:
        """Its own token, where it has one."""
        return f"<[{self._added[tag]}]>" if tag in self._added else self.text(tag)

    def through(self, tag: str) -> str:
        """Any text, up to and including the first `tag`."""
        if tag in self._added:
            return f"{self.ANYTHING} {self.tag(tag)}"
        return self._define("rule", f"/(?s:.*)/ {self.text(tag)}", "[lazy]")

    def string(self, shortest: int, longest: int | None, end: str) -> str:
        """So many characters that do not spell `end`, and then `end`."""
        spelt = regex_to_lark(re.escape(end).replace("\\\n", "\n"))
        length = f"{shortest},{'' if longest is None else longest}"
        return self._define("TEXT", f"(/(?s:.{{{length}}})/ & ~/(?s:.*){spelt}(?s:.*)/) {self.text(end)}")

    def either(self, options: Iterable[str]) -> str:
        return self._define("rule", " | ".join(options))

    def json(self, schema: Schema, strict: bool) -> str:
        """Unless `strict`, keywords that llguidance cannot enforce are left to the model."""
        options = _LAYOUT | {"lenient": not strict, "coerce_one_of": not strict}
        return self._define("rule", "%json " + json.dumps(schema | {"x-guidance": options}))

    def regex(self, pattern: str) -> str:
        return self._define("rule", f"/{regex_to_lark(pattern, 'dw')}/")

    def nested(self, grammar: str) -> str:
        """A whole Lark grammar, whose names stay apart from ours."""
        return self._define("rule", f"%lark {{\n{grammar}\n}}")

    def _define(self, kind: str, body: str, options: str = "") -> str:
        self._num_characters += len(body)
        if self._num_characters > _MAX_CHARACTERS:
            raise RequestError("The tools' schemas, or the answer's format, are too large to enforce.")
        name = f"{kind}_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name
