"""The routes that generate, or that count what would be generated from. Each is a thin layer over `ChatService`."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Generic

import msgspec
from fastapi import Request, Response

from llm_service.api.decoding import Json, convert
from llm_service.api.door import Door
from llm_service.api.exchange import Exchange, json_response
from llm_service.api.history import check_length
from llm_service.api.messages import request as messages
from llm_service.api.messages.reply import MessagesReply
from llm_service.api.replies import ChatReply, CompletionReply
from llm_service.api.responses import request as responses
from llm_service.api.responses.reply import ResponsesReply, repeated_fields
from llm_service.api.schema import B, read_request
from llm_service.api.scores import spell
from llm_service.api.visit import Answer, Visit, visit_of
from llm_service.chat.generation import Generation
from llm_service.chat.request import ChatRequest, CompletionRequest, Index
from llm_service.chat.service import ChatService


class DetokenizeBody(msgspec.Struct):
    tokens: Annotated[list[Index], msgspec.Meta(max_length=1 << 21)]
    skip_special_tokens: bool | None = None


@dataclass(frozen=True)
class _Asked(Generic[B]):
    visit: Visit
    body: B
    model: str  # the name that it was asked under
    ignored: list[str]


class GeneratingRoutes:
    def __init__(self, chats: ChatService, door: Door, max_model_len: int) -> None:
        self._chats = chats
        self._tokenizer = chats.tokenizer
        self._door = door
        self._max_model_len = max_model_len

    async def chat(self, request: Request) -> Response:
        asked = await self._read(request, ChatRequest)

        def reply(generation: Generation) -> Answer:
            return ChatReply(generation, asked.body, asked.model, self._tokenizer, {}, asked.visit.reply_id)

        return self._exchange(asked, reply)

    async def completion(self, request: Request) -> Response:
        asked = await self._read(request, CompletionRequest)

        def reply(generation: Generation) -> Answer:
            return CompletionReply(generation, asked.body, asked.model, self._tokenizer, {}, asked.visit.reply_id)

        return self._exchange(asked, reply)

    async def response(self, request: Request) -> Response:
        repeated: Json = {}

        def translate(fields: Json, renames: dict[str, str]) -> Json:
            repeated.update(repeated_fields(fields))
            return responses.as_chat(fields, renames)

        asked = await self._read(request, ChatRequest, translate)

        def reply(generation: Generation) -> Answer:
            return ResponsesReply(generation, asked.body, asked.model, asked.visit.reply_id, repeated)

        return self._exchange(asked, reply)

    async def message(self, request: Request) -> Response:
        asked = await self._read(request, ChatRequest, messages.as_chat)

        def reply(generation: Generation) -> Answer:
            return MessagesReply(generation, asked.body, asked.model, asked.visit.reply_id)

        return self._exchange(asked, reply)

    async def count_response_tokens(self, request: Request) -> Response:
        asked = await self._read(request, ChatRequest, responses.as_chat)
        return self._count(asked, lambda tokens: {"object": "response.input_tokens", "input_tokens": len(tokens)})

    async def count_message_tokens(self, request: Request) -> Response:
        asked = await self._read(request, ChatRequest, messages.as_chat)
        return self._count(asked, lambda tokens: {"input_tokens": len(tokens)})

    async def render_chat(self, request: Request) -> Response:
        """For routers, which choose a replica by the prompt's tokens."""
        return self._count(await self._read(request, ChatRequest), lambda tokens: {"token_ids": tokens})

    async def render_completion(self, request: Request) -> Response:
        asked = await self._read(request, CompletionRequest)

        async def prepare() -> Response:
            return json_response([{"token_ids": tokens} for tokens in await self._chats.tokenize_each(asked.body)])

        return Exchange(prepare, stream=False)

    async def tokenize(self, request: Request) -> Response:
        def interpret(fields: Json) -> tuple[_Asked[ChatRequest] | _Asked[CompletionRequest], bool]:
            spells = convert(fields.pop("return_token_strs", None) or False, bool, "return_token_strs")
            if fields.get("messages") is None:
                return self._interpret(request, fields, CompletionRequest), spells
            return self._interpret(request, fields, ChatRequest), spells

        def describe(tokens: list[int]) -> Json:
            spelt = [spell(self._tokenizer, token_id) for token_id in tokens] if spells else None
            return {"count": len(tokens), "max_model_len": self._max_model_len, "tokens": tokens, "token_strs": spelt}

        asked, spells = await self._door.read(request, interpret)
        return self._count(asked, describe)

    async def detokenize(self, request: Request) -> Response:
        def interpret(fields: Json) -> str:
            body = convert(fields, DetokenizeBody)
            self._chats.rules.check_ids(body.tokens, "tokens")
            skipped = self._tokenizer.special_ids if body.skip_special_tokens else ()
            return self._tokenizer.decode(token_id for token_id in body.tokens if token_id not in skipped)

        text = await self._door.read(request, interpret)
        return json_response({"prompt": text, "text": text})  # vLLM's name, and SGLang's

    async def _read(
        self, request: Request, kind: type[B], translate: Callable[[Json, dict[str, str]], Json] | None = None
    ) -> _Asked[B]:
        def interpret(fields: Json) -> _Asked[B]:
            if translate:
                for name in ("input", "system", "messages"):
                    check_length(fields.get(name), name)
                renames: dict[str, str] = {}
                fields = translate(fields, renames)
                visit_of(request.scope).renames = renames  # only now: its own errors have the caller's names already
            return self._interpret(request, fields, kind)

        return await self._door.read(request, interpret)

    def _interpret(self, request: Request, fields: Json, kind: type[B]) -> _Asked[B]:
        body, ignored = read_request(fields, kind, is_strict=self._door.options.strict_requests)
        visit = visit_of(request.scope)
        visit.take_client_id(body.request_id)
        return _Asked(visit, body, body.model or self._door.names[0], ignored)

    def _exchange(
        self, asked: _Asked[ChatRequest] | _Asked[CompletionRequest], reply: Callable[[Generation], Answer]
    ) -> Exchange:
        async def prepare() -> Answer:
            if isinstance(asked.body, ChatRequest):
                generation = await self._chats.chat(asked.visit.request_id, asked.body)
            else:
                generation = await self._chats.complete(asked.visit.request_id, asked.body)
            if asked.ignored:
                generation.notes["ignored"] = asked.ignored
            asked.visit.generation = generation
            return reply(generation)

        return Exchange(prepare, asked.body.stream)

    def _count(
        self, asked: _Asked[ChatRequest] | _Asked[CompletionRequest], describe: Callable[[list[int]], Json]
    ) -> Exchange:
        async def prepare() -> Response:
            tokens = await self._chats.tokenize(asked.visit.request_id, asked.body)
            return json_response(await asyncio.to_thread(describe, tokens))

        return Exchange(prepare, stream=False)
