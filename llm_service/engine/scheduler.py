"""One rule: advance each request as far as the step's token budget and its first missing unit allow.

That covers chunked prefill, decode, and a prefill that overlaps its own encode. No tensors, no model names.
"""

from bisect import insort
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from llm_service.engine.cache import CacheManager
from llm_service.engine.request import Request
from llm_service.engine.step import LAST_SAMPLED, Chunk, Step
from llm_service.engine.units import UnitLedger
from protocol.generation import Logprob, Output, Progress, Span, Submit

_WORTH_A_SEAT = 64  # tokens before a missing unit; fewer are not worth a step of their own
_by_arrival = attrgetter("arrival")


@dataclass
class Plan:
    step: Step = field(default_factory=Step)
    requests: list[Request] = field(default_factory=list)  # one for each chunk


@dataclass
class Sampled:
    """A step's results, by the index of the chunk."""

    token_ids: dict[int, list[int]] = field(default_factory=dict)
    logprobs: dict[int, list[Logprob]] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[Logprob]] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)


class Scheduler:
    def __init__(
        self, cache: CacheManager, units: UnitLedger, *, num_seats: int, max_step_tokens: int, overlap: bool = True
    ) -> None:
        self.cache, self.units = cache, units
        self._max_step_tokens, self._overlap = max_step_tokens, overlap
        self._free_seats = list(reversed(range(num_seats)))
        self._arrivals = count()
        self.requests: dict[str, Request] = {}
        self.running: list[Request] = []  # both oldest first
        self.waiting: list[Request] = []
        self.num_preemptions = 0

    def add(self, submit: Submit) -> None:
        request = self.requests[submit.request_id] = Request(submit, next(self._arrivals))
        self._enqueue(request)

    def abort(self, request_id: str) -> None:
        if request := self.requests.get(request_id):
            self._finish(request)

    def preempt(self, request: Request) -> None:
        """Frees its pages. It starts again from whatever the prefix cache still has."""
        self.num_preemptions += 1
        self._unseat(request)
        self._enqueue(request)

    def ask_for_units(self) -> None:
        for queue in (self.running, self.waiting):
            for request in queue:
                self.units.ask(request, must_advance=request is queue[0])

    def plan(self) -> Plan:
        plan = Plan()
        self._admit(plan.step)
        chosen = []
        for request, num_new in self._share_budget().items():  # oldest first, so the evicted have no chunk yet
            start = request.num_computed
            while request.seat is not None and self.cache.room(request) <= start:
                victim = self.running[-1]
                plan.step.page_writes = [write for write in plan.step.page_writes if write.seat != victim.seat]
                self.preempt(victim)
            if request.seat is not None:
                stop = min(start + num_new, self.cache.room(request))
                self.cache.grow(request, stop, plan.step)
                chosen.append((request, stop))
        offset = 0
        for request, stop in sorted(chosen, key=lambda pair: pair[1] - pair[0].num_computed > 1):
            offset += self._add_chunk(plan, request, stop, offset)
        return plan

    def commit(self, plan: Plan, sampled: Sampled) -> list[Output]:
        outputs = []
        for index, (request, chunk) in enumerate(zip(plan.requests, plan.step.chunks, strict=True)):
            if request.finished:
                continue
            if index in sampled.prompt_logprobs:
                request.prompt_logprobs[chunk.start :] = sampled.prompt_logprobs[index]
            if index in sampled.errors:
                outputs.append(Output(request.id, [], error=sampled.errors[index]))
                self._finish(request)
            elif chunk.samples:
                outputs.append(self._accept(request, sampled.token_ids[index], sampled.logprobs.get(index)))
        return outputs

    def _admit(self, step: Step) -> None:
        """Seats waiting requests, oldest first, until there is a step's worth of prefill to do."""
        if not self.waiting or not self._free_seats:
            return
        half = -(-self._max_step_tokens // 2)  # a long prompt counts for half, so a short one can join it
        backlog = sum(min(half, self._num_ready(request)) for request in self.running if self._is_prefilling(request))
        for request in list(self.waiting):
            if backlog >= self._max_step_tokens or not self._free_seats:
                return
            if request.num_pending or not self._can_start(request):
                continue
            if (hit := self.cache.match(request)) != request.num_computed:
                request.num_computed = hit
                self.units.start(request)
                if not self._can_start(request):
                    continue
            request.seat = self._free_seats[-1]
            # A page is left for each running request, or this one would be preempted again at once.
            if not self.cache.admit(request, step, num_spare=len(self.running)):
                request.seat = None
                return
            self._free_seats.pop()
            self.waiting.remove(request)
            insort(self.running, request, key=_by_arrival)
            if not request.seconds["prefill"]:
                request.num_cached_tokens = hit
            backlog += min(half, self._num_ready(request))

    def _can_start(self, request: Request) -> bool:
        stop = min(request.num_tokens, request.num_computed + _WORTH_A_SEAT)
        first = next(request.spans_in(request.num_computed, stop), None)
        can_start = self._num_ready(request) > 0 and (first is None or self.units.reach(request, stop) > first.start)
        request.enter("queue" if can_start else "encode_wait")
        return can_start

    def _share_budget(self) -> dict[Request, int]:
        """Decodes first. The oldest prefill is sure of half the rest, and the others go shortest first."""
        budget, shares, prefills = self._max_step_tokens, {}, {}
        for request in self.running:
            if not self._is_prefilling(request):
                if budget and request.num_output_tokens + request.num_pending < max(1, request.sampling.max_tokens):
                    shares[request], budget = 1, budget - 1
            elif num_ready := self._num_ready(request):
                prefills[request] = num_ready
            else:
                request.enter("encode_wait")
        if prefills:
            oldest = next(iter(prefills))
            shares[oldest] = min(prefills[oldest], -(-budget // 2))
            budget -= shares[oldest]
            for request in sorted(prefills, key=lambda request: request.num_tokens - request.num_computed):
                more = min(budget, prefills[request] - shares.get(request, 0))
                shares[request], budget = shares.get(request, 0) + more, budget - more
        return {request: shares[request] for request in self.running if shares.get(request)}

    def _is_prefilling(self, request: Request) -> bool:
        return request.num_computed < max(request.num_prompt_tokens, request.num_tokens - 1)

    def _num_ready(self, request: Request) -> int:
        if not self._overlap and self.units.is_encoding(request):
            return 0
        stop = min(request.num_tokens, request.num_computed + self._max_step_tokens)
        return self.units.reach(request, stop) - request.num_computed

    def _add_chunk(self, plan: Plan, request: Request, stop: int, offset: int) -> int:
        assert request.seat is not None
        start = request.num_computed
        chunk = Chunk(request.seat, start, request.token_ids[start:stop] or [LAST_SAMPLED], stop == request.num_tokens)
        plan.requests.append(request)
        plan.step.chunks.append(chunk)
        request.num_computed = stop
        request.num_pending += chunk.samples
        if start < request.num_prompt_tokens:
            request.enter("prefill")
            for span in request.spans_in(start, stop):
                plan.step.spans.append(Span(span.key, offset + span.start - start, span.offset, span.count, 0))
            self.units.advance(request)
            scored_to = min(stop, request.num_prompt_tokens - 1)
            if request.sampling.prompt_logprobs is not None and scored_to > request.num_scored:
                chunk.num_scored, request.num_scored = scored_to - start, scored_to
        self.cache.settle(request, plan.step)
        return stop - start

    def _accept(self, request: Request, token_ids: list[int], logprobs: list[Logprob] | None) -> Output:
        sampling = request.sampling
        output = Output(request.id, token_ids, logprobs)
        if request.num_output_tokens == 0:
            request.enter("queue")
            queue, encode_wait, prefill = (seconds * 1000 for seconds in request.seconds.values())
            scores = None if sampling.prompt_logprobs is None else request.prompt_logprobs
            output.progress = Progress(request.num_cached_tokens, queue, encode_wait, prefill, scores)
        request.num_pending -= 1
        request.token_ids += token_ids
        if sampling.max_tokens == 0:
            output.token_ids, output.logprobs, output.finish_reason = [], None, "length"
        elif token_ids[-1] in sampling.stop_token_ids:
            output.finish_reason = "stop"
        elif request.num_output_tokens == sampling.max_tokens:
            output.finish_reason = "length"
        if output.finish_reason:
            self._finish(request)
        return output

    def _enqueue(self, request: Request) -> None:
        request.num_computed = self.cache.match(request)
        self.units.start(request)
        insort(self.waiting, request, key=_by_arrival)

    def _finish(self, request: Request) -> None:
        request.finished = True
        del self.requests[request.id]
        self.units.release(request)
        if request.seat is None:
            self.waiting.remove(request)
        else:
            self._unseat(request)

    def _unseat(self, request: Request) -> None:
        assert request.seat is not None
        self.running.remove(request)
        self.cache.release(request)
        self._free_seats.append(request.seat)
        request.seat = None
