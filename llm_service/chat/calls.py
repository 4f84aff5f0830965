"""Base class of the tool call formats: reading a call as it is written, and the grammar that forces one."""

import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from llm_service.chat.conversation import Function
from llm_service.chat.cursor import Cursor, Waiting
from llm_service.chat.lark import Lark


@dataclass(frozen=True)
class Offer:
    """The tools of one request."""

    functions: dict[str, Function]
    guided: bool  # a grammar is in force
    single: bool  # the answer ends with its first call
    num_earlier_calls: int
    streams: bool = False  # calls are passed on in pieces


@dataclass
class OpenCall:
    """What is certain of the call that is being read. Nothing in it is ever taken back."""

    name: str = ""
    pieces: list[str] = field(default_factory=list)  # of the arguments, as a JSON object

    @property
    def arguments(self) -> str:
        return "".join(self.pieces)


Reading = tuple[str, str] | None  # the function's name, and its arguments as a JSON object


class CallFormat(ABC):
    """A section is `begin`, `lead`, one or more calls each followed by `gap`, and `end`."""

    begin: str
    end: str
    call_end: str  # the last characters of a call, which may also occur inside one
    heads: tuple[str, ...]  # a call starts with one of these
    stands_alone = False  # a head is distinct enough to count without `begin`
    doubtful_head = ""  # starts a call that lacks `begin`, but may also start prose
    lead = gap = "\n"
    inner_tags: tuple[str, ...] = ()
    shares_section = True  # parallel calls stand in one section
    ends_reasoning = False  # `begin` is never a mere mention

    @abstractmethod
    def parse(self, cursor: Cursor, offer: Offer, call: OpenCall) -> Waiting[bool]:
        """Reads one call into `call`, and says whether it was whole."""

    @abstractmethod
    def rule(self, lark: Lark, function: Function) -> str: ...

    def read(self, text: str, offer: Offer) -> Reading:
        """None unless `text` is exactly one whole call."""
        cursor = Cursor()
        cursor.text = text
        cursor.is_final = cursor.is_cut = True
        call = OpenCall()
        try:
            next(self.parse(cursor, offer, call))
        except StopIteration as outcome:
            if outcome.value and not cursor.text.strip():
                return call.name, call.arguments
        return None

    def call_id(self, name: str, number: int) -> str:
        return f"call_{uuid.uuid4().hex[:24]}"
