"""The table of routes, and those that only describe the server."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from llm_service.api.decoding import Json
from llm_service.api.door import Door
from llm_service.api.errors import ApiError
from llm_service.api.files import FileRoutes
from llm_service.api.gate import Gate
from llm_service.api.generating import GeneratingRoutes
from llm_service.api.openapi import describe
from llm_service.api.options import ApiOptions
from llm_service.api.page import show_page
from llm_service.api.settings import read_settings
from llm_service.api.transcriptions import TranscriptionRoutes
from llm_service.api.visit import visit_of
from llm_service.chat.service import ChatService
from llm_service.front.service import LanguageService
from protocol.errors import RequestError


def create_app(service: LanguageService, options: ApiOptions) -> FastAPI:
    chats = ChatService(service, options.max_media_parts, read_settings(options))
    door = Door(options, service.checkpoint.name)
    generating = GeneratingRoutes(chats, door, service.max_model_len)
    speech = TranscriptionRoutes(chats, door, service.checkpoint.options.speech_to_text)
    files = FileRoutes(chats.uploads, door)
    status = _StatusRoutes(service, door)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        await chats.close()

    app = FastAPI(title="epd", lifespan=lifespan, docs_url=None, redoc_url=None, root_path=options.root_path or "")
    app.post("/v1/chat/completions")(generating.chat)
    app.post("/v1/completions")(generating.completion)
    app.post("/v1/responses")(generating.response)
    app.post("/v1/responses/input_tokens")(generating.count_response_tokens)
    app.post("/v1/messages")(generating.message)
    app.post("/v1/messages/count_tokens")(generating.count_message_tokens)
    app.post("/v1/audio/transcriptions")(speech.transcription)
    app.post("/v1/files")(files.upload)
    app.get("/v1/files")(files.files)
    app.get("/v1/files/{file_id}")(files.file)
    app.get("/v1/files/{file_id}/content")(files.content)
    app.delete("/v1/files/{file_id}")(files.delete)
    app.post("/tokenize")(generating.tokenize)
    app.post("/detokenize")(generating.detokenize)
    app.post("/v1/tokenize", include_in_schema=False)(generating.tokenize)  # where SGLang has these two
    app.post("/v1/detokenize", include_in_schema=False)(generating.detokenize)
    app.post("/v1/chat/completions/render")(generating.render_chat)
    app.post("/v1/completions/render")(generating.render_completion)
    app.get("/v1/models")(status.models)
    app.get("/v1/models/{name:path}")(status.model)
    app.get("/", include_in_schema=False)(show_page)
    app.get("/health")(status.health)
    app.get("/ready")(status.ready)
    app.get("/metrics")(status.metrics)

    app.add_middleware(Gate, service.admission, service.registry, options.max_body_bytes, options.access_log)
    if options.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=options.allowed_methods or ("*",),
            allow_headers=options.allowed_headers or ("*",),
            allow_credentials=options.allow_credentials,
            expose_headers=("x-request-id", "request-id", "retry-after"),
        )
    for kind in (HTTPException, ApiError, RequestError, Exception):
        app.add_exception_handler(kind, _refuse)
    describe(app.openapi(), bool(options.api_key))
    return app


class _StatusRoutes:
    def __init__(self, service: LanguageService, door: Door) -> None:
        self._service = service
        self._door = door
        self._created = int(time.time())

    async def models(self, request: Request) -> Json:
        return {"object": "list", "data": [await self.model(request, name) for name in self._door.names]}

    async def model(self, request: Request, name: str) -> Json:
        self._door.check_key(request)
        self._door.check_name(name)
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "epd"}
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
        return Response(await self._service.scrape(), media_type=CONTENT_TYPE_LATEST)


async def _refuse(request: Request, error: Exception) -> Response:
    visit = visit_of(request.scope)
    if isinstance(error, HTTPException):
        response = visit.refusal(ApiError(error.status_code, error.detail))
        response.headers.update(error.headers or {})
        return response
    return visit.refusal(visit.explain(error))
