"""Draws the pages of PDFs in processes of their own.

A page is a program, so a small file can take any time and memory to draw, and PDFium cannot be interrupted.
"""

import ctypes
import os
import resource
import signal
import socket
import subprocess
import sys
import weakref
from contextlib import closing, suppress
from operator import itemgetter
from queue import LifoQueue
from typing import Any

import msgspec
from PIL import Image

from processors.media.pdf import fit_page, open_pdf, reading_pdf
from processors.memo import Memo
from protocol import pipe
from protocol.errors import Unavailable
from protocol.units import MediaError

NUM_DRAWERS = 4
_KEPT_BYTES = 512 << 20  # of the files that a drawer keeps open, so that a page does not pay for its whole document
_MEMORY_BYTES = 2 << 30  # that a drawer may take, beside the file itself

_Opened = tuple[Any, int]  # PDFium's document, and the bytes of its file


class _Order(msgspec.Struct):
    name: bytes  # of the file
    num_bytes: int
    index: int
    seconds: float


class _Reply(msgspec.Struct):
    """Unless it asks for the file or refuses, the rows of pixels follow."""

    needs_file: bool = False
    refusal: str | None = None
    size: tuple[int, int] = (0, 0)
    mode: str = ""
    stride: int = 0


class PdfDrawers:
    """Thread-safe. A process starts when it is first needed, and again after it has died."""

    def __init__(self, seconds: float) -> None:
        """`seconds` of CPU are allowed for a page."""
        self._seconds = seconds
        self._idle = LifoQueue[_Drawer | None]()
        for _ in range(NUM_DRAWERS):
            self._idle.put(None)

    def draw(self, name: bytes, data: bytes, index: int) -> Image.Image:
        drawer = self._idle.get()
        try:
            if drawer is None or not drawer.is_alive():
                drawer = _Drawer()
            return drawer.draw(_Order(name, len(data), index, self._seconds), data)
        finally:
            self._idle.put(drawer)


class _Drawer:
    """Its process ends with it, or when its socket closes."""

    def __init__(self) -> None:
        self._connection, theirs = socket.socketpair()
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
        with theirs:
            command = [sys.executable, "-P", "-m", __name__]
            self._process = subprocess.Popen(command, env=environment, stdin=theirs.fileno())
        self._stop = weakref.finalize(self, _stop, self._process, self._connection)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def draw(self, order: _Order, data: bytes) -> Image.Image:
        try:
            reply = self._exchange(pipe.frame(order))
            if reply.needs_file:
                reply = self._exchange(data)
            rows = bytearray(reply.stride * reply.size[1])
            pipe.receive_into(self._connection, memoryview(rows))
        except (EOFError, OSError):
            self._stop()
            raise self._explain_death(order) from None
        if reply.refusal:
            raise MediaError(reply.refusal)
        return Image.frombytes("RGB", reply.size, rows, "raw", reply.mode, reply.stride)

    def _exchange(self, message: bytes | bytearray) -> _Reply:
        self._connection.sendall(message)
        return msgspec.msgpack.decode(pipe.receive(self._connection), type=_Reply)

    def _explain_death(self, order: _Order) -> Exception:
        status = self._process.returncode
        if status >= 0 or status == -signal.SIGKILL:
            return Unavailable("The process that was drawing this page has ended.")
        page = f"Page {order.index + 1} of the PDF"
        if status == -signal.SIGPROF:
            return MediaError(f"{page} takes over {order.seconds:g} seconds to draw (--max-page-seconds).")
        return MediaError(f"{page} is damaged, or takes too much memory to draw.")


def _stop(process: subprocess.Popen[bytes], connection: socket.socket) -> None:
    process.kill()
    process.wait()
    connection.close()


def _serve_one(connection: socket.socket, documents: Memo[_Opened]) -> None:
    order = msgspec.msgpack.decode(pipe.receive(connection), type=_Order)

    def open_document() -> _Opened:
        connection.sendall(pipe.frame(_Reply(needs_file=True)))
        data = (ctypes.c_char * order.num_bytes)()
        pipe.receive_into(connection, memoryview(data))
        document = open_pdf(data)
        document.init_forms()  # or filled-in fields stay blank
        return document, order.num_bytes

    _limit(resource.RLIMIT_DATA, _MEMORY_BYTES + order.num_bytes)
    signal.setitimer(signal.ITIMER_PROF, order.seconds)  # whose signal ends the process
    try:
        with reading_pdf():
            document, _ = documents.get(order.name, open_document)
            _, scale = fit_page(document, order.index)
            with closing(document[order.index]) as page:
                bitmap = page.render(scale, rev_byteorder=True)
    except MediaError as error:
        connection.sendall(pipe.frame(_Reply(refusal=str(error))))
        return
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    with closing(bitmap):
        reply = _Reply(size=(bitmap.width, bitmap.height), mode=bitmap.mode, stride=bitmap.stride)
        connection.sendall(pipe.frame(reply))
        connection.sendall(bitmap.buffer)


def _limit(kind: int, limit: int) -> None:
    with suppress(ValueError, OSError):  # macOS refuses RLIMIT_DATA, and the hard limit may be lower
        resource.setrlimit(kind, (limit, resource.getrlimit(kind)[1]))


def _serve() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # which a whole group may get, while the stage still drains
        signal.signal(number, signal.SIG_IGN)
    _limit(resource.RLIMIT_CORE, 0)
    connection = socket.socket(fileno=sys.stdin.fileno())
    documents = Memo[_Opened](max_items=8, max_bytes=_KEPT_BYTES, weigh=itemgetter(1))
    with suppress(EOFError, ConnectionError):
        while True:
            _serve_one(connection, documents)


if __name__ == "__main__":
    _serve()
