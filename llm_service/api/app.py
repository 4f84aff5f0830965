"""The OpenAI-compatible routes."""

import hmac
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from llm_service.api.errors import ApiError, explain
from llm_service.api.exchange import Exchange, read_body
from llm_service.api.gate import Gate
from llm_service.api.openapi import describe
from llm_service.api.options import ApiOptions
from llm_service.api.page import show_page
from llm_service.api.replies import ChatReply, CompletionReply, Json, Reply
from llm_service.api.schema import B, ChatBody, CompletionBody, parse
from llm_service.chat.choices import Generation
from llm_service.chat.prompts import Prompts
from llm_service.chat.sampling import SamplingRules
from llm_service.front.service import LanguageService, Tally
from protocol.errors import RequestError


class _Routes:
    def __init__(self, service: LanguageService, options: ApiOptions) -> None:
        self._service, self._options = service, options
        self._name = options.served_model_name or service.checkpoint.name
        self._created = int(time.time())
        self._prompts = Prompts(service, options.max_media_parts)
        self._tokenizer = self._prompts.tokenizer
        self._rules = SamplingRules(service, self._tokenizer.stop_token_ids)

    @asynccontextmanager
    async def lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        yield
        await self._prompts.close()

    async def chat(self, request: Request) -> Response:
        body = await self._read(request, ChatBody)
        return Exchange(partial(self._prepare_chat, request.state.request_id, body), body.stream)

    async def completion(self, request: Request) -> Response:
        body = await self._read(request, CompletionBody)
        return Exchange(partial(self._prepare_completion, request.state.request_id, body), body.stream)

    async def models(self, request: Request) -> Json:
        return {"object": "list", "data": [await self.model(request, self._name)]}

    async def model(self, request: Request, name: str) -> Json:
        self._check_key(request)
        self._check_name(name)
        card = {"id": self._name, "object": "model", "created": self._created, "owned_by": "epd"}
        return card | {"max_model_len": self._service.max_model_len}

    async def health(self) -> Json:
        if (reason := self._service.why_not_healthy()) is not None:
            raise ApiError(503, reason)
        return {"status": "alive"}

    async def ready(self) -> Json:
        if (reason := self._service.why_not_ready()) is not None:
            raise ApiError(503, reason)
        pool = self._service.prefillers
        workers = {"prefillers": len(pool.fleet.ready())} if pool else {}
        return {"status": "ready", "encoders": self._service.num_encoders, **workers}

    async def metrics(self) -> Response:
        return Response(generate_latest(self._service.registry), media_type=CONTENT_TYPE_LATEST)

    async def _prepare_chat(self, request_id: str, body: ChatBody) -> Reply:
        tally = Tally()
        prompt, form, transcripts = await self._prompts.chat(request_id, body, tally)
        body.messages.clear()  # their base64 would otherwise be held until the last token
        prompts = [(prompt, self._rules.resolve(body, len(prompt.token_ids), form.grammar))]
        generation = Generation(self._service, self._tokenizer, request_id, body, prompts, tally, form.new_splitter)
        notes = {"transcripts": transcripts} if transcripts else {}
        return ChatReply(generation, body, self._name, self._tokenizer, notes)

    async def _prepare_completion(self, request_id: str, body: CompletionBody) -> Reply:
        tally, prompts = Tally(), []
        for prompt in await self._prompts.completion(body, tally):
            prompts.append((prompt, self._rules.resolve(body, len(prompt.token_ids))))
            self._rules.check_ids(prompt.token_ids, "prompt")
        generation = Generation(self._service, self._tokenizer, request_id, body, prompts, tally)
        return CompletionReply(generation, body, self._name, self._tokenizer, {})

    async def _read(self, request: Request, kind: type[B]) -> B:
        self._check_key(request)
        limits = self._options
        body = parse(
            await read_body(request, limits.max_body_bytes, limits.max_json_values), kind, limits.max_json_depth
        )
        self._check_name(body.model or self._name)
        return body

    def _check_key(self, request: Request) -> None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        key = self._options.api_key
        if key and not (scheme.lower() == "bearer" and hmac.compare_digest(token.encode("latin-1"), key.encode())):
            raise ApiError(401, "The API key is missing or wrong.", code="invalid_api_key")

    def _check_name(self, name: str) -> None:
        if name != self._name:
            message = f"The model {name[:200]!r} is not served here. This server has {self._name!r}."
            raise ApiError(404, message, "model", "model_not_found")


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = ApiError(error.status_code, error.detail).response()
        response.headers.update(error.headers or {})
        return response
    return explain(error).response()


def create_app(service: LanguageService, options: ApiOptions) -> FastAPI:
    routes = _Routes(service, options)
    app = FastAPI(title="epd", lifespan=routes.lifespan, docs_url=None, redoc_url=None)
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/completions")(routes.completion)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.get("/", include_in_schema=False)(show_page)
    app.get("/health")(routes.health)
    app.get("/ready")(routes.ready)
    app.get("/metrics")(routes.metrics)
    app.add_middleware(Gate, service.admission, service.registry, options.max_body_bytes)
    for kind in (HTTPException, ApiError, RequestError, Exception):
        app.add_exception_handler(kind, _refuse)
    describe(app.openapi(), bool(options.api_key))
    return app
