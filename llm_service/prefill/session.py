"""One language service's prompts on a prefill worker."""

from collections.abc import Iterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Protocol

import msgspec

from llm_service.front.generation import Export
from llm_service.front.service import LanguageService
from llm_service.front.tally import Tally
from processors.layout import Prompt, Work
from protocol.errors import RequestError, Unavailable
from protocol.framing import ProtocolError
from protocol.generation import Sampling
from protocol.listener import Send
from protocol.messages import Credit, Message, Piece, Prefill, Prefilled, PrefillOrder, Taken
from protocol.session import Ending, Host, JobSession
from protocol.units import MediaError

CREDIT = Credit(num_jobs=1024, num_bytes=0)  # media is sent only when asked for
_POSITION_BYTES = 3 * 4  # a token's M-RoPE position: an int32 on each axis


class PrefillHost(Host, Protocol):
    service: LanguageService

    @property
    def numbers(self) -> Iterator[int]: ...

    def measure(self, num_tokens: int, tally: Tally) -> None: ...


@dataclass
class _Job:
    name: str  # in this worker's engine, where callers' request ids may repeat
    order: PrefillOrder


class Session(JobSession[_Job]):
    def __init__(self, server: PrefillHost, send: Send) -> None:
        super().__init__(server, send, CREDIT)
        self._server = server
        self._service = server.service

    @property
    def num_tokens(self) -> int:
        return sum(len(job.order.token_ids) for job in self.jobs.values())

    def handle(self, message: Message, payload: memoryview | None) -> None:
        match message:
            case Prefill(job=number) if payload is not None:
                name = f"{message.request_id}/{next(self._server.numbers)}"
                order = _read_order(payload, self._service.vocab_size)
                self._start(number, _Job(name, order), name)
                for unit, _ in order.units:
                    self.sources.hold(unit.source, number)
            case Taken(job=number):
                if number in self.jobs:
                    self._service.delivered(self.jobs[number].name, message.num_pages)
            case _:
                super().handle(message, payload)

    async def _run(self, number: int, job: _Job) -> Ending:
        order = job.order
        tally = Tally()
        work = {unit.key: Work(unit, source=b"", part=part) for unit, part in order.units}
        outputs = self._service.generate(
            job.name,
            Prompt(order.token_ids, order.spans, work, rotary_positions=order.rotary_positions),
            Sampling(max_tokens=0),
            tally,
            order.cache_salt,
            Export(order.first_page, self._load),
            priority=order.priority,
        )
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    if output.pages:
                        self._send(Piece(number, output.pages.run), output.pages.data)
                    if output.progress:
                        self._server.measure(len(order.token_ids) - output.progress.num_cached_tokens, tally)
        except RequestError as error:
            if error.param is None:  # such as a prompt beyond this worker's own --max-model-len
                raise Unavailable(str(error)) from None
            raise MediaError(str(error)) from None
        origins = [tally.origins[unit.key] for unit, _ in order.units]
        return Ending("prefilled", Prefilled(number, origins, encode_wait=tally.timings_ms["encode_wait"] / 1000))

    async def _load(self, work: Work) -> Work:
        return Work(work.unit, await self.sources.load(work.unit.source), work.part)


def _read_order(payload: memoryview, vocab_size: int) -> PrefillOrder:
    """Anything out of range would reach the model as an index."""
    try:
        order = msgspec.msgpack.decode(payload, type=PrefillOrder)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ProtocolError(f"a prompt is malformed: {str(error)[:200]}") from None
    num_tokens = len(order.token_ids)
    num_rows = {unit.key: unit.num_rows for unit, _ in order.units}
    end = 0
    for span in order.spans:
        fits = 0 <= span.offset < span.offset + span.count <= span.num_rows == num_rows.get(span.key)
        if span.start < end or not fits:
            raise ProtocolError("a prompt's spans overlap, or do not match its units")
        end = span.start + span.count
    if order.first_page >= num_tokens or end > num_tokens or max(order.token_ids) >= vocab_size:
        raise ProtocolError("a prompt's tokens, spans or pages are out of range")
    if len(order.rotary_positions) not in (0, num_tokens * _POSITION_BYTES):
        raise ProtocolError("a prompt's rotary positions do not match its tokens")
    return order
