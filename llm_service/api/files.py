"""OpenAI's routes for files."""

import asyncio
from typing import Annotated, Literal

from fastapi import Request, Response
from fastapi.responses import FileResponse
from msgspec import Meta, Struct, field
from starlette.datastructures import UploadFile

from llm_service.api.decoding import Json, convert
from llm_service.api.door import Door
from llm_service.chat.uploads import Uploads
from llm_service.front.files import StoredFile
from protocol.errors import RequestError

_FORM_BYTES = 1 << 16  # room for the fields beside the file
_DOWNLOAD_HEADERS = {"Content-Disposition": "attachment", "X-Content-Type-Options": "nosniff"}

Salt = Annotated[str, Meta(max_length=1024)]


class UploadForm(Struct):
    purpose: Annotated[str, Meta(min_length=1, max_length=64)] = "user_data"
    anchor: Literal["created_at"] = field(default="created_at", name="expires_after[anchor]")
    seconds: Annotated[int, Meta(ge=1, lt=2**31)] | None = field(default=None, name="expires_after[seconds]")
    cache_salt: Salt = ""


class ListQuery(Struct):
    purpose: str | None = None
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 10_000
    order: Literal["asc", "desc"] = "desc"
    cache_salt: Salt = ""


class FileRoutes:
    def __init__(self, uploads: Uploads, door: Door) -> None:
        self._uploads = uploads
        self._store = uploads.store
        self._door = door

    async def upload(self, request: Request) -> Json:
        self._door.check_key(request)
        self._uploads.check_size(int(request.headers.get("content-length", 0)) - _FORM_BYTES)
        form = await self._door.read_form(request)
        try:
            fields = convert({name: value for name, value in form.items() if name != "file"}, UploadForm)
            if not isinstance(sent := form.get("file"), UploadFile):
                raise RequestError("The form needs a file named file.", "file")
            self._uploads.check_size(sent.size or 0)
            data = await sent.read()
        finally:
            await form.close()
        filename = (sent.filename or "")[:1024]
        file = await self._uploads.add(
            data, fields.cache_salt, filename=filename, purpose=fields.purpose, seconds=fields.seconds
        )
        return _describe(file)

    async def files(self, request: Request) -> Json:
        self._door.check_key(request)
        query = convert(dict(request.query_params), ListQuery)
        files = await asyncio.to_thread(self._store.uploads, query.cache_salt)
        if query.order == "desc":
            files.reverse()
        if query.after:
            # A client may delete each page as it goes. Whatever is left then follows it.
            ids = [file.id for file in files]
            files = files[ids.index(query.after) + 1 :] if query.after in ids else files
        files = [file for file in files if query.purpose in (None, file.purpose)]
        page = [_describe(file) for file in files[: query.limit]]
        ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {"first_id": None, "last_id": None}
        return {"object": "list", "data": page, "has_more": len(files) > len(page), **ends}

    async def file(self, request: Request, file_id: str) -> Json:
        self._door.check_key(request)
        return _describe(await asyncio.to_thread(self._store.find_upload, file_id))

    async def content(self, request: Request, file_id: str) -> Response:
        self._door.check_key(request)
        file = await asyncio.to_thread(self._store.find_upload, file_id)
        return FileResponse(self._store.path(file), media_type="application/octet-stream", headers=_DOWNLOAD_HEADERS)

    async def delete(self, request: Request, file_id: str) -> Json:
        self._door.check_key(request)
        await self._uploads.delete(file_id)
        return {"id": file_id, "object": "file", "deleted": True}


def _describe(file: StoredFile) -> Json:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.num_bytes,
        "created_at": int(file.created_at),
        "expires_at": int(file.expires_at),
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "error" if file.fault else "processed",
        "status_details": file.fault,
    }
