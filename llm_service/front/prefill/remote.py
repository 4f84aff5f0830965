"""One connected prefill worker: the prompts that it owes us, and the check of every page that it sends."""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from processors.layout import Prompt
from protocol.errors import RequestError
from protocol.framing import ProtocolError
from protocol.generation import PageRun, Pages
from protocol.link import Link
from protocol.messages import Piece, Prefill, Prefilled, PrefillOrder, Taken
from protocol.remote import Call, RemoteWorker, Reply
from protocol.units import MediaError

KIND = "prefill"  # of work, whose cost is in tokens


@dataclass
class _PromptCall(Call):
    prompt: Prompt
    missing: list[PageRun]  # by pool
    deliver: Callable[[Pages], None]


class RemotePrefiller(RemoteWorker[_PromptCall]):
    def __init__(self, link: Link, page_bytes: tuple[int, ...]) -> None:
        super().__init__(link)
        self._page_bytes = page_bytes

    @property
    def has_credit(self) -> bool:
        return self._has_job_credit

    async def prefill(
        self,
        request_id: str,
        prompt: Prompt,
        salt: str,
        runs: list[PageRun],
        deliver: Callable[[Pages], None],
        priority: int = 0,
    ) -> Prefilled:
        """Returns only once every page of `runs` has been delivered. Raises `Lost`, or `RequestError` for bad media."""
        order = PrefillOrder(
            token_ids=prompt.token_ids,
            spans=prompt.spans,
            units=[(work.unit, work.part) for work in prompt.work.values()],
            cache_salt=salt,
            first_page=runs[0].first,
            priority=priority,
            rotary_positions=prompt.rotary_positions,
        )
        call = _PromptCall(prompt, list(runs), deliver, kind=KIND, cost=len(prompt.token_ids))
        with self._calling(call) as number:
            self.link.send(Prefill(number, request_id[:256]), msgspec.msgpack.encode(order))
            try:
                return await call.future
            except MediaError as error:  # its message begins with the content part
                raise RequestError(str(error), param=str(error).partition(": ")[0]) from None

    def _find_source(self, name: bytes) -> bytes | None:
        works = (work for call in self._calls.values() for work in call.prompt.work.values())
        return next((work.source for work in works if work.unit.source == name), None)

    def _on_reply(self, call: _PromptCall, reply: Reply, payload: memoryview | None) -> None:
        if isinstance(reply, Piece):
            self._take(call, reply.run, payload or memoryview(b""))
            self.link.send(Taken(reply.job, reply.run.count))
        elif not isinstance(reply, Prefilled):
            raise ProtocolError(f"a prefill worker does not send {type(reply).__name__}")
        elif any(run.count for run in call.missing) or len(reply.origins) != len(call.prompt.work):
            raise ProtocolError("it called a prefill finished before sending all of it")
        else:
            call.future.set_result(reply)

    def _take(self, call: _PromptCall, run: PageRun, data: memoryview) -> None:
        missing = call.missing[run.pool] if 0 <= run.pool < len(call.missing) else None
        if missing is None or run.first != missing.first or not 0 < run.count <= missing.count:
            raise ProtocolError("it sent pages that were not the next ones wanted")
        if len(data) != run.count * self._page_bytes[run.pool]:
            raise ProtocolError(f"{len(data)} bytes are not {run.count} pages")
        call.missing[run.pool] = PageRun(run.pool, first=run.first + run.count, count=missing.count - run.count)
        call.deliver(Pages(run, data))
