"""Uploaded files: a bounded cache in a folder, with an index in SQLite, so that several processes can share it."""

import hashlib
import logging
import secrets
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import astuple, dataclass
from pathlib import Path

from llm_service.front.scratch import scratch_folder
from processors.media.kinds import Kind
from protocol.errors import RequestError, Unavailable

log = logging.getLogger(__name__)

_LAYOUT = "files-v1"  # the folder within the operator's. A new layout of the index or of the files takes a new name
_LEAST_BYTES = 1 << 16  # that a file counts as, which bounds their number
_SWEEP_SECONDS = 60
_COLUMNS = "id, blob, num_bytes, salt, created_at, expires_at, filename, purpose, kind, fault"
_TABLE = f"CREATE TABLE IF NOT EXISTS files ({_COLUMNS}, used_at, PRIMARY KEY (id))"


class FileGone(RequestError):
    """No file has this id or uuid, or none has any more."""


@dataclass
class StoredFile:
    """A row of the index."""

    id: str
    blob: str  # the name of its bytes in the folder, which never change under it
    num_bytes: int
    salt: str  # a hash of the `cache_salt` that it came with
    created_at: float
    expires_at: float
    filename: str = ""
    purpose: str = ""  # none for media that came in a request, under a uuid
    kind: Kind | None = None  # once it is known
    fault: str | None = None  # why the model cannot be shown it


class FileStore:
    """Blocking and thread-safe. When it is full, the files that were used longest ago make room."""

    def __init__(self, max_bytes: int, max_seconds: float, folder: str | None = None) -> None:
        """Without a `folder`, the files are in a temporary one, and go with `close`."""
        self._max_bytes = max_bytes
        self._max_seconds = max_seconds
        self._folder = Path(folder) / _LAYOUT if folder else None
        self._scratch = ExitStack()
        self._lock = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._sweep, name="files", daemon=True).start()

    def add(
        self, data: bytes, cache_salt: str, *, filename: str, purpose: str, seconds: float | None = None
    ) -> StoredFile:
        file_id = f"file-{secrets.token_hex(16)}"
        file = self._describe(file_id, file_id, data, cache_salt, seconds)
        file.filename = filename
        file.purpose = purpose
        self._write(file, data)
        return file

    def add_under_uuid(self, data: bytes, uuid: str, cache_salt: str) -> None:
        """The request has its data anyway, so it is no failure if they cannot be kept."""
        name = _hash(uuid, cache_salt)
        blob = _hash(name, hashlib.sha256(data).hexdigest())
        with suppress(RequestError, Unavailable):
            self._write(self._describe(name, blob, data, cache_salt), data)

    def find_upload(self, file_id: str) -> StoredFile:
        """Never media under a uuid, which only its own salt may reach."""
        file = self._find(file_id) if file_id.isascii() else None
        if file is None or not file.purpose:
            raise _gone(file_id)
        return file

    def find_under_uuid(self, uuid: str, cache_salt: str) -> StoredFile:
        file = self._find(_hash(uuid, cache_salt))
        if file is None:
            raise FileGone(f"No media is kept under the uuid {uuid[:100]!r}. Send its data with it.")
        return file

    def uploads(self, cache_salt: str) -> list[StoredFile]:
        """Those that were made with this salt, the oldest first."""
        query = f"SELECT {_COLUMNS} FROM files WHERE purpose != '' AND salt = ? AND expires_at > ? ORDER BY created_at"
        with self._index() as index:
            return [StoredFile(*row) for row in index.execute(query, (_hash(cache_salt), time.time()))]

    def path(self, file: StoredFile) -> Path:
        return self._open_folder() / file.blob

    def read(self, file: StoredFile) -> bytes:
        try:
            return self.path(file).read_bytes()
        except FileNotFoundError:
            raise _gone(file.id) from None

    def save_findings(self, file: StoredFile) -> None:
        with self._index() as index:
            index.execute("UPDATE files SET kind = ?, fault = ? WHERE id = ?", (file.kind, file.fault, file.id))

    def delete(self, file_id: str) -> None:
        file = self.find_upload(file_id)
        with self._index() as index:
            self._drop(index, [file.blob])

    def delete_expired(self) -> None:
        with self._index() as index:
            rows = index.execute("SELECT blob FROM files WHERE expires_at <= ?", (time.time(),))
            self._drop(index, [blob for (blob,) in rows])

    def check_size(self, num_bytes: int) -> None:
        if num_bytes > self._max_bytes:
            raise RequestError(f"The file is larger than {self._max_bytes:,} bytes (--file-cache-bytes).", "file")

    def close(self) -> None:
        self._closed.set()
        self._scratch.close()

    def _sweep(self) -> None:
        while not self._closed.wait(_SWEEP_SECONDS):
            if self._folder:
                with suppress(Unavailable):
                    self.delete_expired()

    def _find(self, file_id: str) -> StoredFile | None:
        now = time.time()
        with self._index() as index:
            index.execute("UPDATE files SET used_at = ? WHERE id = ?", (now, file_id))
            rows = index.execute(f"SELECT {_COLUMNS} FROM files WHERE id = ? AND expires_at > ?", (file_id, now))
            files = [StoredFile(*row) for row in rows]
            return next((file for file in files if self.path(file).exists()), None)

    def _describe(self, name: str, blob: str, data: bytes, cache_salt: str, seconds: float | None = None) -> StoredFile:
        self.check_size(len(data))
        now = time.time()
        expires_at = now + min(seconds or self._max_seconds, self._max_seconds)
        return StoredFile(name, blob, len(data), salt=_hash(cache_salt), created_at=now, expires_at=expires_at)

    def _write(self, file: StoredFile, data: bytes) -> None:
        """The row comes first, so that the disk never holds more than the index has made room for."""
        with self._index() as index:
            replaced = index.execute("SELECT blob FROM files WHERE id = ? AND blob != ?", (file.id, file.blob))
            self._drop(index, [blob for (blob,) in replaced])
            index.execute(f"REPLACE INTO files VALUES ({', '.join('?' * 11)})", (*astuple(file), time.time()))
            self._make_room(index, file)
        with _storing():
            path = self.path(file)
            if path.exists():
                return
            partial = path.with_suffix(f".{secrets.token_hex(4)}")
            try:
                partial.write_bytes(data)
                partial.replace(path)
            except OSError:
                partial.unlink(missing_ok=True)
                with self._index() as index:
                    self._drop(index, [file.blob])
                raise
        if self._find(file.id) is None:  # it made room for another while it was being written
            path.unlink(missing_ok=True)

    def _make_room(self, index: sqlite3.Connection, newcomer: StoredFile) -> None:
        weight = f"max(num_bytes, {_LEAST_BYTES})"
        (total,) = index.execute(f"SELECT sum({weight}) FROM files").fetchone()
        if total <= self._max_bytes:
            return
        dropped = []
        for blob, size in index.execute(f"SELECT blob, {weight} FROM files ORDER BY used_at").fetchall():
            if total <= self._max_bytes or blob == newcomer.blob:
                break
            dropped.append(blob)
            total -= size
        self._drop(index, dropped)

    def _drop(self, index: sqlite3.Connection, blobs: list[str]) -> None:
        for blob in blobs:
            index.execute("DELETE FROM files WHERE blob = ?", (blob,))
            (self._open_folder() / blob).unlink(missing_ok=True)

    @contextmanager
    def _index(self) -> Iterator[sqlite3.Connection]:
        """One transaction. It is opened afresh, since something may have cleaned the folder away."""
        with _storing(), closing(sqlite3.connect(self._open_folder() / "index.sqlite", timeout=30)) as index, index:
            index.execute("PRAGMA synchronous = OFF")
            index.execute("BEGIN IMMEDIATE")
            index.execute(_TABLE)
            index.execute("CREATE INDEX IF NOT EXISTS by_blob ON files (blob)")
            yield index

    def _open_folder(self) -> Path:
        with self._lock:
            if self._folder is None:
                self._folder = self._scratch.enter_context(scratch_folder()) / _LAYOUT
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self._folder


@contextmanager
def _storing() -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        log.warning("The folder for uploaded files cannot be used: %s", error)
        raise Unavailable("The folder for uploaded files is full or cannot be used (--file-cache-dir).") from None


def _hash(*texts: str) -> str:
    return hashlib.sha256(ascii(texts).encode()).hexdigest()


def _gone(file_id: str) -> FileGone:
    return FileGone(
        f"The file {file_id[:100]!r} is not here: it has expired, was deleted or dropped to make room, or was "
        "uploaded to another server. Upload it again."
    )
