"""A model's text, fed in pieces, as reasoning, content and tool calls. Where the pieces are cut makes no difference."""

from dataclasses import dataclass, field, replace
from typing import Literal

from llm_service.chat.calls import CallFormat, Offer, OpenCall
from llm_service.chat.cursor import STOP, Cursor, Waiting
from processors.text.tokenizer import BREAK

THINK = "<think>"
END_THINK = "</think>"
_SLICE = 256  # characters fed at a time, since the cursor copies what it has not yet taken

Stage = Literal["opening", "reasoning", "content", "calls", "done"]  # at the opening, the model may start to reason


@dataclass(frozen=True, slots=True)
class Call:
    """Where the offer streams, this is a piece of a call: the arguments of one `index` are to be joined."""

    index: int
    id: str
    name: str
    arguments: str
    is_first: bool = True  # of its pieces


@dataclass(slots=True)
class Parts:
    content: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    call_places: list[int] = field(default_factory=list, compare=False)  # how much of the content precedes each

    def add_call(self, call: Call) -> None:
        self.calls.append(call)
        self.call_places.append(len(self.content))

    def extend(self, more: "Parts") -> None:
        self.call_places += [len(self.content) + place for place in more.call_places]
        self.content += more.content
        self.reasoning += more.reasoning
        self.calls += more.calls


class Splitter:
    """A call that is malformed or cut short comes out as the content that it was written as, unless it was streamed.

    A tag that has its own token counts only as that token, which `marks` spells with a `BREAK` in front.
    Whitespace before a tag and newlines after it belong to the tag.
    """

    def __init__(self, stage: Stage, form: CallFormat, offer: Offer | None, added_tokens: dict[str, int]) -> None:
        self.stage = stage
        self.num_calls = 0
        self._form = form
        self._offer = offer
        tags = [THINK, END_THINK]
        self._openers: list[str] = []
        if offer:
            tags += [form.begin, form.end, form.call_end, *form.inner_tags]
            self._openers = [form.begin, *(form.heads if form.stands_alone else ())]
        self._marked = {tag: added_tokens[tag] for tag in tags if tag in added_tokens}
        self.marks = {token_id: BREAK + tag for tag, token_id in self._marked.items()}
        self._cursor = Cursor(self._marked)
        self._parts = Parts()  # of the piece that is being fed
        self._call = OpenCall()
        self._sent: Call | None = None  # the last piece of `_call` that has come out
        self._num_pieces_sent = 0
        self._made: set[tuple[str, str]] = set()  # the name and arguments of each call so far
        self._num_calls_before_prose: int | None = None
        self._parser = self._parse()

    def feed(self, piece: str, parts: Parts, final: bool = False, is_cut: bool = False) -> None:
        """`is_cut` says that a limit ended the output, so that a missing end is not the model's slip."""
        self._parts = parts
        self._cursor.text += piece
        self._cursor.is_final = final
        self._cursor.is_cut = is_cut
        next(self._parser, None)
        if self.stage == "calls" and self._is_streamed():
            self._send()

    def _parse(self) -> Waiting[None]:
        cursor = self._cursor
        if self.stage == "opening":
            self.stage = "reasoning" if (yield from cursor.skip(THINK)) else "content"
            if self.stage == "reasoning":
                yield from cursor.skip_newlines()
        last_calls: list[Call] = []
        drafts: list[Call] = []
        strays = []
        if self.stage == "reasoning":
            last_calls, drafts = yield from self._parse_reasoning()
            is_closed = yield from cursor.skip(END_THINK)
            self.stage = "content"
            if is_closed:
                yield from cursor.skip_newlines()
            else:
                strays.append(END_THINK)  # a call ended the reasoning, and the model may still close it
        openers = list(self._openers)
        if self._offer and self._form.doubtful_head and not self._offer.guided:
            openers.append(self._form.doubtful_head)
        while tag := (yield from cursor.pass_until([*openers, *strays], self._write_content, trims=True)):
            if tag == END_THINK:
                cursor.take_tag(strays.pop())
                yield from cursor.skip_newlines()
            elif tag == self._form.doubtful_head:
                yield from self._parse_doubtful()
            else:
                yield from self._parse_section()
            if self.stage == "done":
                return
        has_answered = self.num_calls or self._num_calls_before_prose is not None
        self._add_calls_from_reasoning(last_calls if last_calls or has_answered or cursor.is_cut else drafts)

    def _parse_reasoning(self) -> Waiting[tuple[list[Call], list[Call]]]:
        """Up to its end. Returns the calls that it ends with, and the drafts: those after which it went on."""
        cursor = self._cursor
        form = self._form
        while tag := (yield from cursor.pass_until([END_THINK, *self._openers], self._write_reasoning, trims=True)):
            if tag == END_THINK or form.ends_reasoning:
                break
            if tag in form.heads or (yield from cursor.peek(*form.heads, after=tag)):
                pieces: list[str] = []
                cursor.taken.clear()
                is_closed = yield from cursor.pass_until([END_THINK], pieces.append, trims=True)
                return self._split_reasoning("".join(cursor.taken), is_cut=bool(is_closed) or cursor.is_cut)
            self._write_reasoning(cursor.take_tag(tag).replace(BREAK, ""))
        return [], []

    def _split_reasoning(self, text: str, is_cut: bool) -> tuple[list[Call], list[Call]]:
        assert self._offer
        inner = Splitter("content", self._form, replace(self._offer, single=False, streams=False), self._marked)
        parts = Parts()
        for start in range(0, len(text), _SLICE):
            inner.feed(text[start : start + _SLICE], parts)
        inner.feed("", parts, final=True, is_cut=is_cut)
        num_drafts = inner._num_calls_before_prose or 0
        self._write_reasoning(text.replace(BREAK, "") if num_drafts else parts.content)
        return parts.calls[num_drafts:], parts.calls[:num_drafts]

    def _add_calls_from_reasoning(self, calls: list[Call]) -> None:
        """They come last, so that one which the answer repeats is made once."""
        if not self._offer or (self._offer.guided and self.num_calls):
            return
        for call in calls:
            if (call.name, call.arguments) not in self._made and not (self._offer.single and self.num_calls):
                self._call = OpenCall(call.name, [call.arguments])
                self._end_call()

    def _parse_section(self) -> Waiting[None]:
        cursor = self._cursor
        form = self._form
        offer = self._offer
        assert offer
        self.stage = "calls"
        cursor.taken.clear()
        has_begin = yield from cursor.skip(form.begin)
        while (yield from form.parse(cursor, offer, self._call)) and (has_begin or self._call.name in offer.functions):
            self._end_call()
            if offer.single:
                self.stage = "done"
                return
            has_end = yield from cursor.skip(form.end)
            if not has_end and cursor.is_final and cursor.spelt(form.end).startswith(cursor.text.lstrip()):
                cursor.take(len(cursor.text))
            cursor.taken.clear()
            if has_end:
                break
        if self._is_streamed():  # what has gone out cannot be taken back, so the client sees broken arguments
            self._end_call()
            yield from cursor.pass_until([form.end], lambda _: None)
            yield from cursor.skip(form.end)
        elif failed := "".join(cursor.taken):
            self._call = OpenCall()
            self._write_content(failed.replace(BREAK, ""))
            self.stage = "content"
            return
        self.stage = "done" if offer.single else "content"
        yield from cursor.skip_newlines()

    def _parse_doubtful(self) -> Waiting[None]:
        """Without its opening tag, JSON is a call only if the closing tag follows, or the answer has no prose."""
        cursor = self._cursor
        form = self._form
        assert self._offer
        cursor.taken.clear()
        has_prose = self._num_calls_before_prose is not None
        calls: list[OpenCall] = []
        while True:
            calls.append(OpenCall())
            following = ""
            if (yield from form.parse(cursor, self._offer, calls[-1])) and calls[-1].name in self._offer.functions:
                following = yield from cursor.peek(form.end, form.doubtful_head, STOP)
            if not has_prose or following != form.doubtful_head:  # else one closing tag may vouch for several
                break
        if following != form.end and (has_prose or not following):
            return self._write_content("".join(cursor.taken).replace(BREAK, ""))
        for call in calls:
            self._call = call
            self._end_call()
            if self._offer.single:
                self.stage = "done"
                return
        yield from cursor.skip(form.end)
        yield from cursor.skip_newlines()

    def _is_streamed(self) -> bool:
        return bool(self._offer and self._offer.streams and self._call.name in self._offer.functions)

    def _send(self) -> None:
        assert self._offer
        call = self._call
        arguments = "".join(call.pieces[self._num_pieces_sent :])
        self._num_pieces_sent = len(call.pieces)
        if self._sent is None:
            call_id = self._form.call_id(call.name, self._offer.num_earlier_calls + self.num_calls)
            self._sent = Call(self.num_calls, call_id, call.name, arguments)
        elif arguments:
            self._sent = replace(self._sent, arguments=arguments, is_first=False)
        else:
            return
        self._parts.add_call(self._sent)

    def _end_call(self) -> None:
        self._send()
        self._made.add((self._call.name, self._call.arguments))
        self.num_calls += 1
        self._call = OpenCall()
        self._sent = None
        self._num_pieces_sent = 0

    def _write_reasoning(self, text: str) -> None:
        self._parts.reasoning += text

    def _write_content(self, text: str) -> None:
        self._parts.content += text
        if not text.isspace():
            self._num_calls_before_prose = self.num_calls
