"""A model's text, fed in pieces, as reasoning, content and tool calls. Where the pieces are cut makes no difference."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Literal

from llm_service.chat.calls import CallFormat, Offer
from processors.text.tokenizer import BREAK

THINK, END_THINK = "<think>", "</think>"

Stage = Literal["opening", "reasoning", "content", "calls", "done"]  # at the opening, the model may start to reason


@dataclass(frozen=True, slots=True)
class Call:
    index: int
    id: str
    name: str
    arguments: str


@dataclass(slots=True)
class Parts:
    content: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)

    def extend(self, more: "Parts") -> None:
        self.content += more.content
        self.reasoning += more.reasoning
        self.calls += more.calls


def unfinished(text: str, strings: Collection[str]) -> int:
    """Where the end of `text` starts to spell one of `strings`; its length if nowhere."""
    starts = range(max(0, len(text) - max(map(len, strings)) + 1), len(text))
    return next((i for i in starts if any(string.startswith(text[i:]) for string in strings)), len(text))


class Splitter:
    """A call comes out once it is whole. One that never is comes out at the end, as the content that it was written as.

    A tag that has its own token counts only as that token, which `marks` spells with a `BREAK` in front.
    Whitespace before a tag and newlines after it belong to the tag.
    """

    def __init__(self, stage: Stage, form: CallFormat, offer: Offer | None, added_tokens: dict[str, int]) -> None:
        self.stage, self._form, self._offer = stage, form, offer
        tags = [THINK, END_THINK, *([form.begin, form.end, form.call_end, *form.inner_tags] if offer else [])]
        self.marks = {added_tokens[tag]: BREAK + tag for tag in tags if tag in added_tokens}
        self._spelt: Callable[[str], str] = lambda tag: BREAK + tag if tag in added_tokens else tag
        calling: dict[str, Stage] = {self._spelt(form.begin): "calls"} if offer else {}
        closing: dict[str, Stage] = {self._spelt(END_THINK): "content"}
        self._exits = {"content": calling, "reasoning": closing | (calling if form.ends_reasoning else {})}
        self.num_calls = 0
        self._held = ""
        self._after_tag = False
        self._unused_tag = ""  # what opened this section, until a call in it is read
        self._num_searched = 0  # characters of `_held` in which no call ends

    def feed(self, piece: str, parts: Parts, final: bool = False) -> None:
        self._held += piece
        steps = {"opening": self._open, "reasoning": self._pass_text, "content": self._pass_text, "calls": self._call}
        while self.stage != "done" and steps[self.stage](parts, final):
            pass

    def _enter(self, stage: Stage, rest: str) -> bool:
        self.stage, self._held, self._after_tag, self._num_searched = stage, rest, True, 0
        return True

    def _open(self, parts: Parts, final: bool) -> bool:
        text, tag = self._held.lstrip(), self._spelt(THINK)
        if text.startswith(tag):
            return self._enter("reasoning", text[len(tag) :])
        if final or not tag.startswith(text):
            self.stage = "content"
        return self.stage == "content"

    def _pass_text(self, parts: Parts, final: bool) -> bool:
        text, exits = self._held.lstrip("\n") if self._after_tag else self._held, self._exits[self.stage]
        self._after_tag &= not text
        start, tag = min(((start, tag) for tag in exits if (start := text.find(tag)) >= 0), default=(len(text), ""))
        passed = text
        if tag or (exits and not final):
            passed = text[: start if tag else unfinished(text, exits)].rstrip()
        if self.stage == "reasoning":
            parts.reasoning += passed.replace(BREAK, "")
        else:
            parts.content += passed.replace(BREAK, "")
        if not tag:
            self._held = text[len(passed) :]
            return False
        self._unused_tag = text[len(passed) : start + len(tag)]
        return self._enter(exits[tag], text[start + len(tag) :])

    def _call(self, parts: Parts, final: bool) -> bool:
        form, offer, text = self._form, self._offer, self._held
        assert offer
        end, call_end = self._spelt(form.end), self._spelt(form.call_end)
        if not self._unused_tag and text.lstrip().startswith(end):
            return self._enter("content", text.lstrip()[len(end) :])
        while (start := text.find(call_end, self._num_searched)) >= 0:
            self._num_searched = stop = start + len(call_end)
            if reading := form.read(text[:stop].replace(BREAK, "").strip(), offer):
                call_id = form.call_id(reading[0], offer.num_earlier_calls + self.num_calls)
                parts.calls.append(Call(self.num_calls, call_id, *reading))
                self.num_calls, self._unused_tag = self.num_calls + 1, ""
                return self._enter("done" if offer.single else "calls", text[stop:])
        if final and (self._unused_tag or not end.startswith(text.strip())):
            parts.content += (self._unused_tag + text).replace(BREAK, "")
        return False
