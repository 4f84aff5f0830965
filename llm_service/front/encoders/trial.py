"""Decodes a suspect unit in a process that can be spared, before it goes to more encoders or to this service.

When an encoder dies or hangs, any unit that it held may be the cause. The process is started ahead of need, because
the innocent ones wait for it.
"""

import asyncio
import contextlib
import logging
import os
import signal
import sys
from collections import deque
from collections.abc import Callable
from subprocess import PIPE

import msgspec

from modeling.options import ModelOptions
from processors.layout import Work
from processors.options import MediaLimits
from protocol.units import MediaError, Unit

logger = logging.getLogger(__name__)

DECODE_SECONDS = 120
IDLE_SECONDS = 2.0  # after the last trial, until a new process takes over: the old one may hold whole clips
REFUSAL = "This file crashes or hangs the media decoder."


class _Order(msgspec.Struct):
    number: int
    unit: Unit
    source: bytes | None = None  # None for the last order's


class DecodeTrial:
    def __init__(self, command: list[str]) -> None:
        """`command` runs `answer_trials`."""
        self._command = command
        self._process: asyncio.subprocess.Process | None = None
        self._is_loaded = False
        self._last_source = b""  # which the process keeps, so that a video crosses the pipe once
        self._num_orders = 0
        self._renewals: set[asyncio.Task[None]] = set()
        self._lock = asyncio.Lock()
        self._guilty: deque[bytes] = deque(maxlen=256)

    @classmethod
    def for_model(cls, model: ModelOptions, dtype: str, limits: MediaLimits) -> "DecodeTrial":
        return cls([sys.executable, "-P", "-m", __name__, msgspec.json.encode((model, dtype, limits)).decode()])

    async def start(self) -> None:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # with -P: not the working directory's
        self._process = await asyncio.create_subprocess_exec(*self._command, stdin=PIPE, stdout=PIPE, env=environment)
        self._is_loaded = False
        self._last_source = b""

    async def close(self) -> None:
        for renewal in self._renewals:
            renewal.cancel()
        await asyncio.gather(*self._renewals, return_exceptions=True)
        await self._stop()

    def refuse_if_known(self, work: Work) -> None:
        if work.unit.source in self._guilty:
            raise MediaError(REFUSAL)

    async def decode(self, work: Work, request_id: str) -> None:
        """Raises `MediaError` if the unit ends the process twice: once may be someone else's doing."""
        async with self._lock:
            self.refuse_if_known(work)
            for _ in range(2):
                if await self._survives(work):
                    return
                was_loaded = self._is_loaded
                await self._stop()
                await self.start()
            if not was_loaded:
                logger.error("%s: the trial decoder does not start, so a unit goes on untested", request_id)
                return
            logger.error("%s: %s crashes or hangs the media decoder", request_id, work.part)
            self._guilty.append(work.unit.source)
            raise MediaError(REFUSAL)

    async def _survives(self, work: Work) -> bool:
        assert self._process and self._process.stdin and self._process.stdout
        self._num_orders += 1
        order = _Order(self._num_orders, work.unit)
        renewal = asyncio.create_task(self._renew_after(order.number))
        self._renewals.add(renewal)
        renewal.add_done_callback(self._renewals.discard)
        if work.unit.source != self._last_source:
            order.source = work.source
        packed = msgspec.msgpack.encode(order)
        self._process.stdin.write(len(packed).to_bytes(8, "big") + packed)
        self._last_source = work.unit.source
        while line := await self._process.stdout.readline():  # past "loaded", and the answers to cancelled trials
            self._is_loaded = True
            if line == b"%d\n" % order.number:
                return True
        return False

    async def _renew_after(self, number: int) -> None:
        """Replaces the process, unless another order follows this one soon."""
        await asyncio.sleep(IDLE_SECONDS)
        async with self._lock:
            if number == self._num_orders:
                await self._stop()
                await self.start()

    async def _stop(self) -> None:
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()
            await self._process.wait()


def answer_trials(load_decoder: Callable[[], Callable[[Unit, bytes], object]]) -> None:
    """The child's side. It ends with its parent's pipe, or by the alarm."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # whatever a library prints is not an answer
    signal.alarm(DECODE_SECONDS)
    decode = load_decoder()
    source = b""
    signal.alarm(0)
    with contextlib.suppress(BrokenPipeError):
        answers.write(b"loaded\n")
        while size := int.from_bytes(sys.stdin.buffer.read(8), "big"):
            order = msgspec.msgpack.decode(sys.stdin.buffer.read(size), type=_Order)
            if order.source is not None:
                source = order.source
            signal.alarm(DECODE_SECONDS)
            with contextlib.suppress(Exception):  # harmless: the encoder that gets the unit will report it
                decode(order.unit, source)
            signal.alarm(0)
            answers.write(b"%d\n" % order.number)


def _load_decoder() -> Callable[[Unit, bytes], object]:
    from modeling.loading.checkpoint import Checkpoint
    from processors.base import load_processor

    model, dtype, limits = msgspec.json.decode(sys.argv[1], type=tuple[ModelOptions, str, MediaLimits])
    return load_processor(Checkpoint(model), dtype, limits).load


if __name__ == "__main__":
    answer_trials(_load_decoder)
