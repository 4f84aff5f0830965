"""Replies of Chat Completions and Completions. A whole answer is written as one delta that holds everything."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from typing import Any

import msgspec

from llm_service.api.decoding import Json
from llm_service.api.errors import ApiError
from llm_service.api.scores import Scores
from llm_service.chat.choices import Choice, Delta
from llm_service.chat.generation import Generation
from llm_service.chat.request import ChatRequest, CompletionRequest, Request
from llm_service.chat.splitter import Call, Parts
from llm_service.chat.waiting import on
from processors.text.tokenizer import Tokenizer
from protocol.errors import RequestError
from protocol.generation import Logprob

MAX_HELD_SCORES = 4_000_000  # of an answer that is not streamed, whose length is known only when it ends
_MANY_SCORES = 2000  # in one choice, which is then written off the event loop
_writer = ThreadPoolExecutor(1, "reply")  # one, since each would take the interpreter from the event loop in turn
_TOLD_EARLY = ("transcripts", "notes")


class Reply(ABC):
    whole_object: str
    chunk_object: str
    names_events = False
    ending = b"data: [DONE]\n\n"

    def __init__(
        self,
        generation: Generation,
        body: Request,
        model: str,
        tokenizer: Tokenizer,
        notes: Json,
        reply_id: str | None = None,
    ) -> None:
        self._generation = generation
        self._body = body
        self._tokenizer = tokenizer
        self._notes = notes  # added to the `epd` block
        self._scores = Scores(tokenizer, as_ids=body.return_tokens_as_token_ids)
        kind = self.chunk_object if body.stream else self.whole_object
        self._head = {"id": reply_id or generation.request_id, "object": kind, "created": int(time.time())}
        self._head["model"] = model
        self._offsets: dict[int, int] = {}  # characters written so far, for each choice that has begun

    async def whole(self) -> Json:
        totals = {choice.index: Delta(choice, Parts(), [], [], None) for choice in self._generation.choices}
        choices: list[Any] = [None] * len(totals)
        opening = None
        num_scores = 0
        async with aclosing(self._generation.deltas()) as deltas:
            async for delta in deltas:
                num_scores += len(delta.logprobs) * (1 + (delta.choice.sampling.logprobs or 0))
                if num_scores > MAX_HELD_SCORES:
                    message = f"The answer has over {MAX_HELD_SCORES:,} log-probabilities. Stream it, or ask for fewer."
                    raise RequestError(message, "logprobs")
                index = delta.choice.index
                totals[index].extend(delta)
                if opening is None:
                    opening = await self._opening(delta.choice)
                if delta.finish_reason:
                    choices[index] = await self._write(totals.pop(index))
        return {**self._head, "choices": choices, "usage": self._usage(), "epd": self._epd(), **(opening or {})}

    async def chunks(self) -> AsyncGenerator[Json, None]:
        """One chunk for each step of a choice, even one with no text yet, so that clients can time tokens."""
        options = self._body.stream_options
        head = self._head | ({"usage": None} if options.include_usage else {})
        num_unfinished = len(self._generation.choices)
        async with aclosing(self._generation.deltas()) as deltas:
            async for delta in deltas:
                if delta.choice.index in self._offsets:
                    chunk = {**head, "choices": [self._choice(delta)]}
                else:
                    opening = {} if self._offsets else await self._opening(delta.choice)
                    if not self._offsets:  # known already, and of use to a client that may not stay for the end
                        opening |= {name: told for name, told in self._epd().items() if name in _TOLD_EARLY}
                    chunk = {**head, "choices": [await self._write(delta)], **opening}
                num_unfinished -= delta.finish_reason is not None
                if options.include_usage and options.continuous_usage_stats:
                    chunk["usage"] = self._usage()
                if not num_unfinished and not options.include_usage:
                    chunk["epd"] = self._epd()
                yield chunk
        if options.include_usage:
            yield {**head, "choices": [], "usage": self._usage(), "epd": self._epd()}

    def failure(self, error: ApiError) -> list[Json]:
        return [error.body()]

    @abstractmethod
    def _content(self, delta: Delta, first: bool) -> Json:
        """The fields of a choice in which the two routes differ."""

    async def _opening(self, first: Choice) -> Json:
        """What a reply says once of its prompt, if it has only one."""
        opening: Json = {}
        if len(self._generation.leaders) == 1:
            if self._body.return_token_ids:
                opening["prompt_token_ids"] = first.prompt.token_ids
            if self._body.return_prompt_text:
                opening["prompt_text"] = await on(_writer, self._tokenizer.decode, first.prompt.token_ids)
        return opening

    async def _write(self, delta: Delta) -> Json | msgspec.Raw:
        """A choice's first delta. Its prompt's scores are then dropped: as objects they are ten times as large."""
        choice = delta.choice
        num_scored = len(_prompt_scores(choice)) + len(delta.logprobs)
        num_top = max(choice.sampling.prompt_logprobs or 0, choice.sampling.logprobs or 0)
        is_large = num_scored * (1 + num_top) > _MANY_SCORES
        written = await _encoded(lambda: self._choice(delta)) if is_large else self._choice(delta)
        if choice.progress:
            choice.progress.prompt_logprobs = None
        return written

    def _choice(self, delta: Delta) -> Json:
        index = delta.choice.index
        if first := index not in self._offsets:
            self._offsets[index] = 0
        choice = {"index": index, **self._content(delta, first), "finish_reason": delta.finish_reason}
        if delta.finish_reason:
            choice["stop_reason"] = choice["matched_stop"] = delta.choice.stop_reason  # vLLM's name, and SGLang's
        if self._body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _ranked_prompt(self, choice: Choice) -> list[Json | None]:
        return self._scores.of_prompt(choice.prompt.token_ids, _prompt_scores(choice), self._body.prompt_logprobs or 0)

    def _usage(self) -> Json:
        counts = self._generation.counts()
        media = {f"{modality}_tokens": count for modality, count in counts.media.items()}
        return {
            "prompt_tokens": counts.prompt,
            "completion_tokens": counts.generated,
            "total_tokens": counts.prompt + counts.generated,
            "prompt_tokens_details": {"cached_tokens": counts.cached, **media},
            "completion_tokens_details": {"reasoning_tokens": counts.reasoning},
        }

    def _epd(self) -> Json:
        return self._generation.summary() | self._notes


class ChatReply(Reply):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _body: ChatRequest

    async def _opening(self, first: Choice) -> Json:
        opening = await super()._opening(first)
        if self._body.prompt_logprobs is not None:
            opening["prompt_logprobs"] = await _encoded(lambda: self._ranked_prompt(first))
        return opening

    def _content(self, delta: Delta, first: bool) -> Json:
        parts = delta.parts
        content = self._generation.echoed + parts.content if first else parts.content
        reasoning = (parts.reasoning or None) if self._body.include_reasoning else None
        message: Json = {"role": "assistant"} if first else {}
        # Some clients take any content in a stream, even an empty one, for the end of the reasoning.
        is_absent = parts.calls or (parts.reasoning and self._body.stream)
        message["content"] = content or (None if is_absent else "")
        message["reasoning_content"] = message["reasoning"] = reasoning
        if parts.calls:
            message["tool_calls"] = [self._call(call) for call in parts.calls]
        logprobs = None
        if delta.choice.sampling.logprobs is not None:
            logprobs = {"content": self._scores.entries(delta.token_ids, delta.logprobs)}
        return {"delta" if self._body.stream else "message": message, "logprobs": logprobs}

    def _call(self, call: Call) -> Json:
        if not call.is_first:
            return {"index": call.index, "function": {"arguments": call.arguments}}
        place = {"index": call.index} if self._body.stream else {}
        return place | {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


class CompletionReply(Reply):
    whole_object = chunk_object = "text_completion"
    _body: CompletionRequest

    def _content(self, delta: Delta, first: bool) -> Json:
        choice = delta.choice
        echoed = choice.prompt.token_ids if first and self._body.echo else []
        text = self._tokenizer.decode(echoed) + delta.parts.content if echoed else delta.parts.content
        content: Json = {"text": text, "logprobs": None}
        if choice.sampling.logprobs is not None:
            logprobs: list[Logprob | None] = [None, *_prompt_scores(choice)] if echoed else []
            content["logprobs"], self._offsets[choice.index] = self._scores.table(
                echoed + delta.token_ids, [*logprobs, *delta.logprobs], self._offsets[choice.index]
            )
        if first and self._body.return_token_ids:
            content["prompt_token_ids"] = choice.prompt.token_ids
        if first and self._body.prompt_logprobs is not None:
            content["prompt_logprobs"] = self._ranked_prompt(choice)
        return content


def _prompt_scores(choice: Choice) -> list[Logprob]:
    """Of each prompt token after the first, which nothing predicts."""
    return (choice.progress and choice.progress.prompt_logprobs) or []


async def _encoded(build: Callable[[], Any]) -> msgspec.Raw:
    return await on(_writer, lambda: msgspec.Raw(msgspec.json.encode(build())))
