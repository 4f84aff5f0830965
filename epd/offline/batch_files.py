"""The two files of a batch, in OpenAI's format: a request on each line, and a row for each of them."""

import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal

import msgspec

from epd.offline.service import ROUTES, Call, Result, without_streaming
from protocol.errors import SetupError

_ID_PREFIX = "batch_req_epd"
_ROW_START = b'{"id":"' + _ID_PREFIX.encode()


class Request(msgspec.Struct):
    custom_id: str | int
    body: dict[str, Any]
    url: str = "/v1/chat/completions"
    method: Literal["POST", "post"] = "POST"


class _Named(msgspec.Struct):
    custom_id: str | int | None = None


class Response(msgspec.Struct):
    status_code: int
    request_id: str = ""
    body: Any = None


class Row(msgspec.Struct):
    id: str
    custom_id: str | int | None
    response: Response | None
    error: Any = None

    @property
    def is_answer(self) -> bool:
        return self.response is not None and self.response.status_code == 200


@dataclass(frozen=True)
class Line:
    number: int
    offset: int
    row_id: str  # a hash of the model and the line, so that a line that was edited is answered again
    custom_id: str | int | None
    fault: str | None

    def refusal(self) -> Row:
        return Row(self.row_id, self.custom_id, None, {"code": "invalid_request", "message": self.fault})

    def row(self, result: Result) -> Row:
        row = Row(self.row_id, self.custom_id, Response(result.status, self.row_id, result.body))
        if not row.is_answer:
            error = result.body["error"]
            row.error = {"code": error.get("code") or error["type"], "message": error["message"]}
        return row


class Requests:
    """The input. It is checked whole at the start, and each body is read again when its turn comes."""

    def __init__(self, file: BinaryIO, model: str) -> None:
        self._file = file
        self.lines: dict[int, Line] = {}
        self.by_custom_id: dict[str | int | None, Line] = {}
        for number, (offset, text) in enumerate(_lines(file), 1):
            if text.strip(b" \t\r\n\xef\xbb\xbf"):
                custom_id, fault = self._check(text)
                digest = hashlib.sha256(model.encode() + b"\n" + text.strip()).hexdigest()[:32]
                line = Line(number, offset, _ID_PREFIX + digest, custom_id, fault and f"Line {number}: {fault}")
                self.lines[number] = line
                self.by_custom_id.setdefault(custom_id, line)

    def call(self, line: Line) -> Call:
        self._file.seek(line.offset)
        request = msgspec.json.decode(self._file.readline().decode("utf-8-sig"), type=Request)
        return Call(line.number, request.url, msgspec.json.encode(without_streaming(request.body)), line.row_id)

    def _check(self, data: bytes) -> tuple[str | int | None, str | None]:
        """The line's custom_id, as far as it can be read, and its fault."""
        custom_id = None
        try:
            text = data.decode("utf-8-sig")
            custom_id = msgspec.json.decode(text, type=_Named).custom_id
            request = msgspec.json.decode(text, type=Request)
        except UnicodeDecodeError:
            return None, "This is not UTF-8. Save the file in that encoding."
        except (msgspec.DecodeError, RecursionError) as error:
            return custom_id, f'{error}. Each line must be one object: {{"custom_id": …, "url": …, "body": {{…}}}}.'
        if request.url not in ROUTES:
            return custom_id, f"url must be one of {', '.join(ROUTES)}."
        if custom_id in self.by_custom_id:
            return custom_id, f"Line {self.by_custom_id[custom_id].number} has the same custom_id."
        return custom_id, None


class Rows:
    """The output. Rows are appended as they finish, and put in the input's order at the end."""

    def __init__(self, file: BinaryIO, requests: Requests) -> None:
        """`file` is open for appending. Its answers to these requests are kept, and its error rows are not."""
        self._file = file
        self.offsets: dict[int, int] = {}  # of each line's row
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"Another run is writing {file.name}.") from None
        for offset, text in _lines(file):
            is_whole = text.endswith(b"\n")
            if not is_whole and _ROW_START.startswith(text[: len(_ROW_START)]):  # cut short by an interruption
                file.truncate(offset)
                continue
            if text.strip() and (line := self._answered_line(text, requests)):
                self.offsets[line.number] = offset
            if not is_whole:
                file.write(b"\n")

    def add(self, line: Line, row: Row) -> None:
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(msgspec.json.encode(row) + b"\n")
        self._file.flush()
        self.offsets[line.number] = offset

    def sort(self) -> None:
        """Replaces the file in one move, so that an interruption loses nothing."""
        path = Path(self._file.name).resolve()
        with tempfile.TemporaryDirectory(prefix=".epd-", dir=path.parent) as folder:
            with open(Path(folder, "rows"), "wb") as ordered:
                for _, offset in sorted(self.offsets.items()):
                    self._file.seek(offset)
                    ordered.write(self._file.readline())
                ordered.flush()
                os.fsync(ordered.fileno())
            shutil.copymode(path, ordered.name)
            os.replace(ordered.name, path)

    def _answered_line(self, text: bytes, requests: Requests) -> Line | None:
        advice = "Choose another --output-file, or remove this one."
        try:
            row = msgspec.json.decode(text.decode("utf-8-sig"), type=Row)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise SetupError(f"{self._file.name} holds something other than a batch's rows. {advice}") from None
        if not row.is_answer:
            return None
        if (line := requests.by_custom_id.get(row.custom_id)) is None:
            raise SetupError(f"{self._file.name} answers {row.custom_id!r}, which the input does not ask. {advice}")
        is_stale = row.id.startswith(_ID_PREFIX) and row.id != line.row_id
        return None if is_stale else line


def _lines(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    offset = file.seek(0)
    for text in file:
        yield offset, text
        offset += len(text)
