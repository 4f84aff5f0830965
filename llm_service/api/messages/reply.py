"""An answer as a message with content blocks, or as the events that build one."""

import hashlib
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

import msgspec

from llm_service.api.decoding import Json
from llm_service.api.errors import ApiError
from llm_service.chat.blocks import Block, BlockEvent, Blocks
from llm_service.chat.choices import Delta
from llm_service.chat.generation import Generation
from llm_service.chat.request import ChatRequest

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# The type of a block's delta, and the key of its text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply:
    names_events = True
    ending = b""

    def __init__(self, generation: Generation, body: ChatRequest, model: str, reply_id: str) -> None:
        self._generation = generation
        self._blocks = Blocks(shows_reasoning=body.include_reasoning)
        self._head = {"id": reply_id, "type": "message", "role": "assistant", "model": model}

    async def whole(self) -> Json:
        content = []
        async with aclosing(self._generation.deltas()) as deltas:
            async for delta in deltas:
                content += [_content(event.block) for event in self._blocks.advance(delta) if event.step == "end"]
        accounts = {"usage": self._usage(), "epd": self._generation.summary()}
        return self._head | {"content": content} | _stop(delta) | accounts

    async def chunks(self) -> AsyncGenerator[Json, None]:
        has_begun = False
        async with aclosing(self._generation.deltas()) as deltas:
            async for delta in deltas:
                if not has_begun:
                    has_begun = True
                    empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
                    yield {"type": "message_start", "message": self._head | empty}
                for event in self._blocks.advance(delta):
                    for chunk in _events_of(event):
                        yield chunk
        yield {
            "type": "message_delta",
            "delta": _stop(delta),
            "usage": self._usage(),
            "epd": self._generation.summary(),
        }
        yield {"type": "message_stop"}

    def failure(self, error: ApiError) -> list[Json]:
        return [error.anthropic_body()]

    def _usage(self) -> Json:
        """In this protocol, `input_tokens` leaves out those that were read from the cache."""
        counts = self._generation.counts()
        return {
            "input_tokens": counts.prompt - counts.cached,
            "cache_read_input_tokens": counts.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": counts.generated,
        }


def _events_of(event: BlockEvent) -> Iterator[Json]:
    block = event.block
    if event.step == "start":
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}
    elif event.step == "grow":
        kind, key = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: event.piece}}
    else:
        if block.kind == "reasoning":
            signed = {"type": "signature_delta", "signature": _signature(block)}
            yield {"type": "content_block_delta", "index": block.index, "delta": signed}
        yield {"type": "content_block_stop", "index": block.index}


def _content(block: Block) -> Json:
    if call := block.call:
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": msgspec.Raw(block.text or "{}")}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _signature(block) if block.pieces else ""}
    return {"type": "text", "text": block.text}


def _signature(block: Block) -> str:
    """Never checked. Clients send back only the thinking that has one."""
    return hashlib.sha256(block.text.encode()).hexdigest()


def _stop(last: Delta) -> Json:
    if last.finish_reason == "stop" and isinstance(stop := last.choice.stop_reason, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": stop}
    return {"stop_reason": _STOP_REASONS[last.finish_reason or "stop"], "stop_sequence": None}
