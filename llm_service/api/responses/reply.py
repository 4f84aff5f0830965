"""An answer as a response with output items, or as the events that build one."""

import time
import uuid
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from itertools import count
from typing import Any

from llm_service.api.decoding import Json
from llm_service.api.errors import ApiError
from llm_service.chat.blocks import Block, BlockEvent, Blocks
from llm_service.chat.generation import Generation
from llm_service.chat.request import ChatRequest

# A response repeats these fields of its request.
_REPEATED: Json = {
    "instructions": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "truncation": "disabled",
}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


def repeated_fields(fields: Json) -> Json:
    return {name: default if fields.get(name) is None else fields[name] for name, default in _REPEATED.items()}


class ResponsesReply:
    names_events = True
    ending = b""

    def __init__(self, generation: Generation, body: ChatRequest, model: str, reply_id: str, repeated: Json) -> None:
        self._generation = generation
        self._blocks = Blocks(shows_reasoning=body.include_reasoning)
        self._items: list[Json] = []  # those that are done
        self._item_key = uuid.uuid4().hex
        self._sequence = count()
        sampling = generation.choices[0].sampling
        self._head = repeated | {
            "id": reply_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "max_output_tokens": body.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "previous_response_id": None,
            "store": False,
        }

    async def whole(self) -> Json:
        async with aclosing(self._generation.deltas()) as deltas:
            async for delta in deltas:
                for event in self._blocks.advance(delta):
                    if event.step == "end":
                        self._finish_item(event)
        return self._final(delta.finish_reason)

    async def chunks(self) -> AsyncGenerator[Json, None]:
        has_begun = False
        async with aclosing(self._generation.deltas()) as deltas:
            async for delta in deltas:
                if not has_begun:
                    has_begun = True
                    yield self._event("created", response=self._response("in_progress"))
                    yield self._event("in_progress", response=self._response("in_progress"))
                for event in self._blocks.advance(delta):
                    for chunk in self._events_of(event):
                        yield chunk
        response = self._final(delta.finish_reason)
        yield self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> list[Json]:
        """Clients look for the cause in any one of these three places."""
        cause = {"code": error.code or "server_error", "message": error.message}
        event = {"type": "error", "sequence_number": next(self._sequence), **cause, "param": error.param}
        return [event | error.body(), self._event("failed", response=self._response("failed") | {"error": cause})]

    def _events_of(self, event: BlockEvent) -> Iterator[Json]:
        block = event.block
        name = _EVENT_NAMES[block.kind]
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        if block.kind != "call":
            place["content_index"] = 0
        scores: Json = {"logprobs": []} if block.kind == "text" else {}
        if event.step == "grow":
            yield self._event(f"{name}.delta", **place, delta=event.piece, **scores)
        elif event.step == "start":
            yield self._event("output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
            if block.kind != "call":
                yield self._event("content_part.added", **place, part=_part(block))
        else:
            if block.call:
                yield self._event(f"{name}.done", **place, name=block.call.name, arguments=block.text)
            else:
                yield self._event(f"{name}.done", **place, text=block.text, **scores)
                yield self._event("content_part.done", **place, part=_part(block))
            yield self._event("output_item.done", output_index=block.index, item=self._finish_item(event))

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields}

    def _finish_item(self, event: BlockEvent) -> Json:
        self._items.append(self._item(event.block, "incomplete" if event.is_cut else "completed"))
        return self._items[-1]

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": self._item_id(block), "status": status}
        if call := block.call:
            return item | {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": block.text}
        item["content"] = [] if status == "in_progress" else [_part(block)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._item_key}{block.index}"

    def _response(self, status: str) -> Json:
        unknown = dict.fromkeys(("error", "incomplete_details", "usage"))
        return self._head | unknown | {"status": status, "output": list(self._items)}

    def _final(self, finish_reason: str | None) -> Json:
        counts = self._generation.counts()
        response = self._response("completed")
        if finish_reason == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        response["usage"] = {
            "input_tokens": counts.prompt,
            "input_tokens_details": {"cached_tokens": counts.cached, "cache_write_tokens": 0},
            "output_tokens": counts.generated,
            "output_tokens_details": {"reasoning_tokens": counts.reasoning},
            "total_tokens": counts.prompt + counts.generated,
        }
        return response | {"epd": self._generation.summary()}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
