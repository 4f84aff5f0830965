"""One rule: advance each request as far as the step's token budget and its first missing unit allow.

That covers chunked prefill, decode, and a prefill that overlaps its own encode. No tensors, no model names.
"""

from bisect import insort
from itertools import count
from operator import attrgetter

from llm_service.engine.scheduling.cache import CacheManager
from llm_service.engine.scheduling.handover import Exports, Imports
from llm_service.engine.scheduling.plan import Plan, Sampled
from llm_service.engine.scheduling.request import Request, reads_history
from llm_service.engine.scheduling.step import LAST_SAMPLED, Chunk, Step
from llm_service.engine.scheduling.units import UnitLedger
from protocol.generation import Logprob, Output, Span, Submit

_WORTH_A_SEAT = 64  # tokens before a missing unit; fewer are not worth a step of their own
_by_arrival = attrgetter("arrival")


class Scheduler:
    def __init__(
        self,
        caches: list[CacheManager],
        units: UnitLedger,
        *,
        num_seats: int,
        max_step_tokens: int,
        overlap: bool = True,
        num_guesses: int = 0,
        num_stages: int = 1,
    ) -> None:
        """There is one cache for each lane. With `num_guesses`, a step must be committed before the next is planned."""
        self.caches, self.units = caches, units
        self.imports, self.exports = Imports(caches), Exports(caches, max_step_tokens)
        self._max_step_tokens, self._overlap = max_step_tokens, overlap
        self._num_guesses, self._num_stages = num_guesses, num_stages
        self._free_seats = list(reversed(range(num_seats)))
        self._arrivals = count()
        self.requests: dict[str, Request] = {}
        self.running: list[Request] = []  # both oldest first
        self.waiting: list[Request] = []
        self.num_preemptions = self.num_guessed = self.num_accepted = 0

    def add(self, submit: Submit) -> None:
        request = self.requests[submit.request_id] = Request(submit, next(self._arrivals), self.caches[0].lookahead)
        if submit.export_from is not None:
            self.exports.add(request, submit.export_from)
        self._enqueue(request)

    def abort(self, request_id: str) -> None:
        if request := self.requests.get(request_id):
            self._finish(request)

    def preempt(self, request: Request) -> None:
        """Frees its pages. It starts again from whatever the prefix cache still has."""
        self.num_preemptions += 1
        self._start_over(request)

    def ask_for_units(self) -> None:
        for queue in (self.running, self.waiting):
            for request in queue:
                self.units.ask(request, must_advance=request is queue[0])

    def plan(self) -> Plan:
        plan = Plan()
        self.imports.apply(plan, self._start_over)
        self._admit(plan.step)
        chosen = []
        for request, num_new in self._share_budget().items():  # oldest first, so the evicted have no chunk yet
            start, cache = request.num_computed, self.caches[request.lane]
            while request.seat is not None and cache.room(request) <= start:
                victim = next(other for other in reversed(self.running) if other.lane == request.lane)
                plan.step.page_writes = [write for write in plan.step.page_writes if write.seat != victim.seat]
                self.preempt(victim)
            if request.seat is not None:
                stop = min(start + num_new, cache.room(request))
                cache.grow(request, stop, plan.step)
                chosen.append((request.lane, min(stop, request.num_tokens) - start > 1, request.arrival, request, stop))
        offset = 0
        for *_, request, stop in sorted(chosen):
            offset += self._add_chunk(plan, request, stop, offset)
        self.exports.plan(plan)
        for request in plan.handed_over:
            self._finish(request)
        return plan

    def commit(self, plan: Plan, sampled: Sampled) -> list[Output]:
        outputs = list(self.exports.outputs(plan, sampled.exported))
        for index, (request, chunk) in enumerate(zip(plan.requests, plan.step.chunks, strict=True)):
            if request.finished:
                continue
            if index in sampled.prompt_logprobs:
                request.prompt_logprobs[chunk.start :] = sampled.prompt_logprobs[index]
            if index in sampled.errors:
                outputs.append(Output(request.id, [], error=sampled.errors[index]))
                self._finish(request)
            elif chunk.samples:
                self.num_guessed += chunk.num_guesses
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
            expected = request.num_computed
            if (hit := self._match(request)) != expected:
                self.units.start(request, self.imports.start_of(request))
                if not self._can_start(request):
                    continue
            if (start := self.imports.start_of(request)) and self.imports.has_twin(request, start):
                continue
            request.seat = self._free_seats[-1]
            # A page is left for each running request, or this one would be preempted again at once.
            num_spare = sum(other.lane == request.lane for other in self.running)
            if not self.caches[request.lane].admit(request, step, num_spare, start):
                request.seat = None
                return
            self._free_seats.pop()
            self.waiting.remove(request)
            insort(self.running, request, key=_by_arrival)
            if not request.seconds["prefill"]:
                request.num_cached_tokens = hit
            if start:
                self.imports.reserve(request, start)
            backlog += min(half, self._num_ready(request))

    def _match(self, request: Request) -> int:
        """Finds its prefix hit, in the lane that would then hold the least that was not there already."""
        if len(self.caches) > 1:
            loads = [cache.pools[0].num_held * cache.page_size - cache.match(request) for cache in self.caches]
            request.lane = loads.index(min(loads))
        request.num_computed = self.caches[request.lane].match(request)
        return request.num_computed

    def _can_start(self, request: Request) -> bool:
        stop = min(request.num_tokens, request.num_computed + _WORTH_A_SEAT)
        first = next(request.spans_in(request.num_computed, stop), None)
        can_start = self._num_ready(request) > 0 and (first is None or self.units.reach(request, stop) > first.start)
        can_start |= request.num_computed == request.goal or self.imports.start_of(request) is not None
        request.enter("queue" if can_start else "encode_wait")
        return can_start

    def _share_budget(self) -> dict[Request, int]:
        """Decodes first. The oldest prefill is sure of half the rest, and the others go shortest first."""
        budget, shares, prefills = self._max_step_tokens, dict[Request, int](), {}
        # In a pipeline, each step takes its part of the decodes, and a token is known only when its step has ended.
        max_decodes = -(-len(self.running) // self._num_stages)
        for request in self.running:
            if request.ticket or request.num_computed == request.goal or (request.num_pending and self._num_stages > 1):
                continue
            if not self._is_prefilling(request):
                num_left = max(1, request.sampling.max_tokens) - request.num_output_tokens - request.num_pending
                guesses = self._num_guesses if self._num_guesses and not reads_history(request.sampling) else 0
                if len(shares) < max_decodes and (share := min(1 + guesses, num_left, budget)) > 0:
                    shares[request], budget = share, budget - share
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
        if request.ticket or (not self._overlap and self.units.is_encoding(request)):
            return 0
        goal = request.num_tokens if request.goal is None else request.goal
        stop = min(goal, request.num_computed + self._max_step_tokens)
        return self.units.reach(request, stop) - request.num_computed

    def _add_chunk(self, plan: Plan, request: Request, stop: int, offset: int) -> int:
        assert request.seat is not None
        start, known, cache = request.num_computed, request.token_ids, self.caches[request.lane]
        num_guesses, stop = max(0, stop - request.num_tokens), min(stop, request.num_tokens)
        token_ids = (known[start:stop] or [LAST_SAMPLED]) + [LAST_SAMPLED] * num_guesses
        chunk = Chunk(request.seat, start, token_ids, stop == request.num_tokens, 0, request.lane, num_guesses)
        if cache.lookahead:
            chunk.following = known[stop : stop + cache.lookahead]
            chunk.num_redone = max(0, start - max(0, len(known) - cache.lookahead))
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
        cache.settle(request, plan.step.snapshots)
        return len(token_ids)

    def _accept(self, request: Request, token_ids: list[int], logprobs: list[Logprob] | None) -> Output:
        sampling = request.sampling
        self.num_accepted += len(token_ids) - 1
        if len(token_ids) > 1:
            end = next((n for n, token in enumerate(token_ids, 1) if token in sampling.stop_token_ids), len(token_ids))
            token_ids, logprobs = token_ids[:end], logprobs and logprobs[:end]
            request.num_computed += end - 1
        output = Output(request.id, token_ids, logprobs)
        if request.num_output_tokens == 0:
            output.progress = request.progress()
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
        self._match(request)
        self.units.start(request, self.imports.start_of(request))
        insort(self.waiting, request, key=_by_arrival)

    def _start_over(self, request: Request) -> None:
        self._unseat(request)
        self._enqueue(request)

    def _finish(self, request: Request) -> None:
        request.finished = True
        del self.requests[request.id]
        self.units.release(request)
        self.exports.release(request)
        if request.seat is None:
            self.waiting.remove(request)
        else:
            self._unseat(request)

    def _unseat(self, request: Request) -> None:
        assert request.seat is not None
        self.running.remove(request)
        self.imports.release(request)
        self.caches[request.lane].release(request)
        self._free_seats.append(request.seat)
        request.seat = None
