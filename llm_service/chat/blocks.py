"""One choice's deltas as a sequence of blocks (reasoning, text, a call), each of which starts, grows and ends."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from llm_service.chat.choices import Delta
from llm_service.chat.splitter import Call

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call: Call | None = None  # its first piece, which has its id and name
    pieces: list[str] = field(default_factory=list)  # of the text, or of a call's arguments

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass(frozen=True, slots=True)
class BlockEvent:
    step: Literal["start", "grow", "end"]
    block: Block
    piece: str = ""
    is_cut: bool = False  # the token limit ended the block


class Blocks:
    def __init__(self, *, shows_reasoning: bool) -> None:
        self.blocks: list[Block] = []
        self._shows_reasoning = shows_reasoning

    def advance(self, delta: Delta) -> Iterator[BlockEvent]:
        """An answer that has nothing to show ends with one empty text."""
        parts = delta.parts
        if parts.reasoning and self._shows_reasoning:
            yield from self._write("reasoning", parts.reasoning)
        start = 0
        for call, place in zip(parts.calls, parts.call_places, strict=True):
            if place > start:
                yield from self._write("text", parts.content[start:place])
            yield from self._write("call", call.arguments, call)
            start = place
        if parts.content[start:] or (delta.finish_reason and not self.blocks):
            yield from self._write("text", parts.content[start:])
        if delta.finish_reason:
            yield BlockEvent("end", self.blocks[-1], is_cut=delta.finish_reason == "length")

    def _is_open(self, kind: Kind, call: Call | None) -> bool:
        if not self.blocks or (last := self.blocks[-1]).kind != kind:
            return False
        return last.call is None or call is None or last.call.index == call.index

    def _write(self, kind: Kind, piece: str, call: Call | None = None) -> Iterator[BlockEvent]:
        if not self._is_open(kind, call):
            if self.blocks:
                yield BlockEvent("end", self.blocks[-1])
            self.blocks.append(Block(len(self.blocks), kind, call))
            yield BlockEvent("start", self.blocks[-1])
        if piece:
            self.blocks[-1].pieces.append(piece)
            yield BlockEvent("grow", self.blocks[-1], piece)
