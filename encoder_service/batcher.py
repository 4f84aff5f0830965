"""The encoder's batcher: decode threads feed the tower threads, in batches that cross requests."""

import atexit
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from encoder_service.cache import EmbeddingCache
from encoder_service.fair_queue import FairQueue
from processors.inputs import Pixels, Samples
from protocol.errors import Unavailable
from protocol.units import Encoded, MediaError, Unit

log = logging.getLogger(__name__)

Media = Pixels | Samples
Outcome = memoryview | Exception

CLOSE_SECONDS = 4.0  # with the 25 of a drain, inside the 30 that orchestrators allow by default
_THREADS_A_CLIP = 2  # its decoder serves one at a time, while the other converts and resizes its frames


@dataclass(eq=False, slots=True)
class _Job:
    unit: Unit
    source: bytes
    is_from_clip: bool  # the units of a clip take turns at one decoder
    waiters: dict[Future[Encoded], str] = field(default_factory=dict)  # each with its owner
    media: Media | None = None


class Batcher:
    """A job stands in `_undecoded`, is with a decode thread, stands in `_decoded`, then is with a tower thread.

    One lock guards all state. Futures are completed outside it, because their callbacks may come back in.
    """

    def __init__(
        self,
        decode: Callable[[Unit, bytes], Media],
        encode: Callable[[list[Unit], list[Media]], list[Outcome]],
        cache: EmbeddingCache,
        *,
        num_threads: int,
        batch_cost: int,
        max_decoded_bytes: int,
        num_tower_threads: int = 1,
        num_batches_ahead: int = 2,
        decode_niceness: int = 0,
        is_from_clip: Callable[[Unit], bool] = lambda unit: False,
    ) -> None:
        self.queued_cost = 0
        self.decoded_bytes = 0  # passes its limit by at most one unit a decode thread
        self._decode = decode
        self._encode = encode
        self._cache = cache
        self._batch_cost = batch_cost
        self._max_decoded_bytes = max_decoded_bytes
        self._cost_ahead = num_batches_ahead * batch_cost
        self._is_from_clip = is_from_clip
        self._most_busy_to_share = max(1, num_threads // 4)  # more clips may be about to come
        self._jobs: dict[bytes, _Job] = {}
        self._decoding: set[_Job] = set()
        self._undecoded = FairQueue()
        self._decoded = FairQueue()
        self._closed = False
        self._lock = threading.RLock()
        self._can_decode = threading.Condition(self._lock)
        self._can_encode = threading.Condition(self._lock)
        self._threads = [self._start_thread("tower", self._encode_next) for _ in range(num_tower_threads)]
        self._threads += [self._start_thread("decode", self._decode_next, decode_niceness) for _ in range(num_threads)]

    def submit(self, unit: Unit, source: bytes, owner: str) -> Future[Encoded]:
        future: Future[Encoded] = Future()
        is_from_clip = self._is_from_clip(unit)
        with self._lock:
            if self._closed:
                future.set_exception(Unavailable("The encoder is shutting down."))
            elif (data := self._cache.get(unit.key)) is not None:
                future.set_result(Encoded(data, cached=True))
            else:
                job = self._enqueue(unit, source, owner, is_from_clip)
                job.waiters[future] = owner
                future.add_done_callback(partial(self._leave, unit.key))
        return future

    def close(self) -> None:
        """Lets the threads finish what they hold, and fails the rest. A hung thread is left behind."""
        with self._lock:
            self._closed = True
            self._can_decode.notify_all()
            self._can_encode.notify_all()
        deadline = time.monotonic() + CLOSE_SECONDS
        for thread in self._threads:
            thread.join(deadline - time.monotonic())
        atexit.register(_exit_if_alive, [thread for thread in self._threads if thread.is_alive()])
        for job in list(self._jobs.values()):
            self._finish(job, Unavailable("The encoder is shutting down."))

    def _start_thread(self, name: str, step: Callable[[], None], niceness: int = 0) -> threading.Thread:
        thread = threading.Thread(target=self._repeat, args=[step, niceness], name=name, daemon=True)
        thread.start()
        return thread

    def _enqueue(self, unit: Unit, source: bytes, owner: str, is_from_clip: bool) -> _Job:
        """A unit that is already queued also joins this owner's line."""
        if unit.key not in self._jobs:
            self._jobs[unit.key] = _Job(unit, source, is_from_clip)
            self.queued_cost += unit.cost
            self._undecoded.add(unit, owner)
        job = self._jobs[unit.key]
        for queue in (self._undecoded, self._decoded):
            if unit in queue:
                queue.add(job.unit, owner)
        self._can_decode.notify()
        return job

    def _repeat(self, step: Callable[[], None], niceness: int) -> None:
        os.nice(niceness)  # on Linux, of this thread alone
        # A step is a call of its own, so that an idle thread holds no media from the last one.
        while not self._closed:
            step()

    def _decode_next(self) -> None:
        with self._lock:
            if (unit := self._pop_undecoded()) is None:
                if not self._closed:
                    self._can_decode.wait()
                return
            job = self._jobs[unit.key]
            self._decoding.add(job)
            self._can_decode.notify()  # where there was room for one, there may be for the next
        try:
            self._decode_job(job)
        finally:
            with self._lock:
                self._decoding.remove(job)

    def _pop_undecoded(self) -> Unit | None:
        """Threads spread over clips, so that none waits and a thread a core is enough. Only spare ones share a clip."""
        if self.decoded_bytes >= self._max_decoded_bytes:
            return None
        threads_on = Counter(job.unit.source for job in self._decoding if job.is_from_clip)

        def pop(most_threads: int) -> Unit | None:
            return self._undecoded.pop(
                # An owner gets only a few batches ahead of the tower, which leaves room for a newcomer.
                among=lambda owner: self._decoded.cost(owner) < self._cost_ahead,
                skips=lambda unit: threads_on[unit.source] >= most_threads,
            )

        unit = pop(most_threads=1)
        if unit is None and 0 < len(self._decoding) <= self._most_busy_to_share:
            return pop(most_threads=_THREADS_A_CLIP)
        return unit

    def _decode_job(self, job: _Job) -> None:
        unit = job.unit
        try:
            media = self._decode(unit, job.source)
        except (MediaError, Unavailable) as error:
            # A copy: the original's traceback would keep the half-decoded media alive.
            return self._finish(job, type(error)(*error.args))
        except MemoryError:
            return self._finish(job, Unavailable("The encoder ran out of memory while decoding."))
        except Exception:
            log.exception("Decoding failed for %s", self._owners(job))
            return self._finish(job, MediaError("The media could not be decoded."))
        with self._lock:
            job.media = media
            job.source = b""
            self.decoded_bytes += _num_bytes(media)
            for owner in job.waiters.values():
                self._decoded.add(unit, owner)
            if not job.waiters:
                self._forget(job)
            self._can_encode.notify()

    def _encode_next(self) -> None:
        with self._lock:
            if (first := self._decoded.pop()) is None:
                if not self._closed:
                    self._can_encode.wait()
                return
            batch = self._fill_batch(first)
            self._can_decode.notify()
        self._run(batch)

    def _fill_batch(self, first: Unit) -> list[_Job]:
        batch = [self._jobs[first.key]]
        if first.tower == "speech":  # transcribed a window at a time, so a batch of it would only delay the others
            return batch
        room = self._batch_cost - first.cost

        def fits(unit: Unit) -> bool:
            return unit.tower == first.tower and unit.cost <= room

        while (unit := self._decoded.pop(fits=fits)) is not None:
            batch.append(self._jobs[unit.key])
            room -= unit.cost
        return batch

    def _run(self, batch: list[_Job]) -> None:
        """Halves a batch that fails, for lack of memory or over one bad unit, until the cause stands alone."""
        outcomes: list[Outcome] | None = None
        try:
            outcomes = self._encode([job.unit for job in batch], [job.media for job in batch if job.media])
        except Exception as error:
            if len(batch) > 1:
                log.warning("Splitting a batch for %s after %s", self._owners(*batch), type(error).__name__)
            else:
                log.exception("The %s tower failed for %s", batch[0].unit.tower, self._owners(batch[0]))
                outcomes = [Unavailable(f"The {batch[0].unit.tower} tower failed on this media.")]
        if outcomes is None:
            # Not inside the handler, where the traceback still holds the failed attempt's tensors.
            middle = len(batch) // 2
            self._run(batch[:middle])
            self._run(batch[middle:])
            return
        for job, outcome in zip(batch, outcomes, strict=True):
            self._finish(job, outcome)
        for job in batch:
            self._cache.settle(job.unit.key)

    def _finish(self, job: _Job, outcome: Outcome) -> None:
        with self._lock:
            if isinstance(outcome, memoryview):
                self._cache.put(job.unit.key, outcome)
            self._forget(job)
            waiters = job.waiters
            job.waiters = {}  # a thread that outlasts `close` finishes its job again
        for future in waiters:
            if not future.set_running_or_notify_cancel():
                continue
            if isinstance(outcome, memoryview):
                future.set_result(Encoded(outcome, cached=False))
            else:
                future.set_exception(outcome)

    def _leave(self, key: bytes, future: Future[Encoded]) -> None:
        """Drops a queued job with its last waiter. One that a thread holds runs to the end of that step."""
        with self._lock:
            if (job := self._jobs.get(key)) is None or job.waiters.pop(future, None) is None:
                return
            if not job.waiters and (job.unit in self._undecoded or job.unit in self._decoded):
                self._forget(job)
        future.set_running_or_notify_cancel()  # wakes `concurrent.futures.wait`

    def _forget(self, job: _Job) -> None:
        if self._jobs.pop(job.unit.key, None) is None:
            return
        self._undecoded.remove(job.unit)
        self._decoded.remove(job.unit)
        self.queued_cost -= job.unit.cost
        if job.media:
            self.decoded_bytes -= _num_bytes(job.media)
        job.media = None
        self._can_decode.notify()

    def _owners(self, *jobs: _Job) -> str:
        with self._lock:
            return ", ".join(sorted({owner for job in jobs for owner in job.waiters.values()}))


def _exit_if_alive(threads: list[threading.Thread]) -> None:
    """Python's own exit aborts the process if a thread is inside torch."""
    if names := {thread.name for thread in threads if thread.is_alive()}:
        log.warning("Exiting without waiting for the %s thread.", " or ".join(sorted(names)))
        os._exit(1)


def _num_bytes(media: Media) -> int:
    if isinstance(media, Pixels):
        return media.frames.nbytes
    return media.values.nbytes
