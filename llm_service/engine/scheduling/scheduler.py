"""The scheduler. It advances each request as far as the step's token budget and its first missing unit allow.

That one rule covers chunked prefill, decode, and a prefill that overlaps its own encode. No tensors, no model names.
"""

from bisect import insort
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from llm_service.engine.scheduling.budget import PrefillPacer, share_among_prefills
from llm_service.engine.scheduling.cache import CacheManager
from llm_service.engine.scheduling.drafting import DraftGovernor
from llm_service.engine.scheduling.handover import Exports, Imports
from llm_service.engine.scheduling.plan import Plan, Sampled
from llm_service.engine.scheduling.request import Request
from llm_service.engine.scheduling.step import Step
from llm_service.engine.scheduling.units import UnitLedger
from protocol.generation import Logprob, Output, Span, Submit

_WORTH_A_SLOT = 64  # tokens before a missing unit; fewer are not worth a step of their own
_by_precedence = attrgetter("precedence")


class _Advance(NamedTuple):
    """How far a request goes in this step. The first three fields sort as the step's chunks must."""

    lane: int
    is_long: bool
    arrival: int
    request: Request
    stop: int  # draft tokens included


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
        governor: DraftGovernor | None = None,
        pacer: PrefillPacer | None = None,
    ) -> None:
        """There is one cache for each data-parallel rank. Without a `governor`, drafting never stops."""
        self.caches = caches
        self.units = units
        self.imports = Imports(caches)
        self.exports = Exports(caches, max_step_tokens)
        self.governor = governor
        self.settles_late = False  # set by a caller that starts each planned step, and then calls `settle` itself
        self.pacer = pacer
        self._max_step_tokens = max_step_tokens
        self._overlap = overlap
        self._num_draft_tokens = num_guesses
        self._num_stages = num_stages
        self._free_seats = list(reversed(range(num_seats)))
        self._arrivals = count()
        self.requests: dict[str, Request] = {}
        self.running: list[Request] = []  # both by priority, then oldest first
        self.waiting: list[Request] = []
        self.num_preemptions = 0
        self.num_guessed = 0
        self.num_accepted = 0

    def add(self, submit: Submit) -> None:
        request = Request(submit, next(self._arrivals), self.caches[0].lookahead)
        self.requests[request.id] = request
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
            active = (request for request in queue if not request.paused)
            for place, request in enumerate(active):
                self.units.ask(request, must_advance=place == 0)

    def plan(self) -> Plan:
        plan = Plan()
        self.imports.apply(plan, self._start_over)
        self._admit(plan.step)
        # In order of precedence, so a request that is preempted for another has no chunk yet.
        advances = [self._reserve(request, num_new, plan.step) for request, num_new in self._share_budget().items()]
        first_row = 0
        for advance in sorted(filter(None, advances)):
            first_row += self._add_chunk(plan, advance.request, advance.stop, first_row)
        self.exports.plan(plan)
        if not self.settles_late:
            self.settle(plan)
        return plan

    def settle(self, plan: Plan) -> None:
        """The part of planning that the device need not wait for. Hashing a long prompt takes milliseconds."""
        for request in plan.requests:
            self.caches[request.lane].share_pages(request)
        for request in plan.handed_over:
            self._finish(request)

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
                request.num_unverified -= chunk.num_guesses
                outputs.append(self._accept(request, sampled.token_ids[index], sampled.logprobs.get(index)))
        if self.governor:
            self.governor.observe(plan.step, sampled)
        return outputs

    def _admit(self, step: Step) -> None:
        """Gives slots to waiting requests, in order, until there is a step's worth of prefill to do."""
        if not self.waiting or not self._free_seats:
            return
        half = -(-self._max_step_tokens // 2)  # a long prompt counts for half, so a short one can join it
        backlog = sum(min(half, self._num_ready(request)) for request in self.running if request.is_prefilling)
        for request in list(self.waiting):
            if backlog >= self._max_step_tokens or not self._free_seats:
                return
            if request.paused or request.num_pending or not self._can_start(request):
                continue
            expected_hit = request.num_computed
            hit = self._match(request)
            remote_stop = self.imports.start_of(request)  # a prefill worker computes it up to here
            if hit != expected_hit:
                self.units.start(request, remote_stop)
                if not self._can_start(request):
                    continue
            if remote_stop and self.imports.has_twin(request, remote_stop):
                continue
            if not self._seat(request, step, remote_stop):
                return
            if not request.seconds["prefill"]:
                request.num_cached_tokens = hit
            if remote_stop:
                self.imports.reserve(request, remote_stop)
            backlog += min(half, self._num_ready(request))

    def _seat(self, request: Request, step: Step, remote_stop: int | None) -> bool:
        """Whether the cache had room for it."""
        # A page is left for each running request, or this one would be preempted again at once.
        num_spare = sum(other.lane == request.lane for other in self.running)
        request.seat = self._free_seats[-1]
        if not self.caches[request.lane].admit(request, step, num_spare, remote_stop):
            request.seat = None
            return False
        self._free_seats.pop()
        step.admits = True
        request.num_admissions += 1
        self.waiting.remove(request)
        insort(self.running, request, key=_by_precedence)
        return True

    def _match(self, request: Request) -> int:
        """Finds its prefix hit, on the data-parallel rank that would then hold the least that was not there already."""
        if len(self.caches) > 1:
            loads = [cache.pools[0].num_held * cache.page_size - cache.match(request) for cache in self.caches]
            request.lane = loads.index(min(loads))
        request.num_computed = self.caches[request.lane].match(request)
        return request.num_computed

    def _can_start(self, request: Request) -> bool:
        stop = min(request.num_tokens, request.num_computed + _WORTH_A_SLOT)
        first_span = next(request.spans_in(request.num_computed, stop), None)
        has_first_unit = first_span is None or self.units.reach(request, stop) > first_span.start
        can_compute = has_first_unit and self._num_ready(request) > 0
        needs_no_step = request.num_computed == request.goal or self.imports.start_of(request) is not None
        if can_compute or needs_no_step:
            request.enter("queue")
            return True
        request.enter("encode_wait")
        return False

    def _share_budget(self) -> dict[Request, int]:
        """The new tokens of each request that advances. Decodes go first."""
        budget = self._max_step_tokens
        shares: dict[Request, int] = {}
        prefills: dict[Request, int] = {}
        # In a pipeline, each step takes its part of the decodes, and a token is known only when its step has ended.
        max_decodes = -(-len(self.running) // self._num_stages)
        for request in self.running:
            is_in_pipeline = request.num_pending and self._num_stages > 1
            if request.paused or request.ticket or request.num_computed == request.goal or is_in_pipeline:
                continue
            if not request.is_prefilling:
                share = min(self._num_decoded(request), budget)
                if share > 0 and len(shares) < max_decodes:
                    shares[request] = share
                    budget -= share
            elif num_ready := self._num_ready(request):
                prefills[request] = num_ready
            else:
                request.enter("encode_wait")
        if self.pacer and shares:
            budget = min(budget, self.pacer.room_beside(sum(shares.values()), is_encoding=self.units.awaits_any))
        shares |= share_among_prefills(prefills, budget)
        return {request: shares[request] for request in self.running if shares.get(request)}

    def _num_decoded(self, request: Request) -> int:
        """Its last token and its draft tokens. Even if all in flight are accepted, `max_tokens` is not passed."""
        if request.num_unverified and request.num_computed < self.caches[0].lookahead:
            return 0  # how many draft rows to redo is not yet known
        num_promised = request.num_output_tokens + request.num_pending + request.num_unverified
        num_left = max(1, request.sampling.max_tokens) - num_promised
        if request.sampling.is_constrained or (self.governor and not self.governor.is_drafting):
            return min(1, num_left)
        return min(1 + self._num_draft_tokens, num_left)

    def _num_ready(self, request: Request) -> int:
        if request.paused or request.ticket or (not self._overlap and self.units.is_encoding(request)):
            return 0
        goal = request.num_tokens if request.goal is None else request.goal
        stop = min(goal, request.num_computed + self._max_step_tokens)
        return self.units.reach(request, stop) - request.num_computed

    def _reserve(self, request: Request, num_new: int, step: Step) -> _Advance | None:
        """Takes pages for up to `num_new` tokens, preempting the last in precedence if there is room for none."""
        cache = self.caches[request.lane]
        start = request.num_computed
        while request.seat is not None and (room := cache.room(request) - request.num_unverified) <= start:
            if request.num_unverified:  # there may be room once its draft tokens are settled
                return None
            victim = next(other for other in reversed(self.running) if other.lane == request.lane)
            step.page_writes = [write for write in step.page_writes if write.seat != victim.seat]
            self.preempt(victim)
        if request.seat is None:
            return None
        stop = min(start + num_new, room)
        cache.grow(request, stop + request.num_unverified, step)
        is_long = min(stop, request.num_tokens) - start > 1
        return _Advance(request.lane, is_long, request.arrival, request, stop)

    def _add_chunk(self, plan: Plan, request: Request, stop: int, first_row: int) -> int:
        """Returns the number of rows that it adds to the step."""
        chunk = request.take_chunk(stop)
        plan.requests.append(request)
        plan.step.chunks.append(chunk)
        if chunk.start < request.num_prompt_tokens:
            request.enter("prefill")
            for span in request.spans_in(chunk.start, request.num_computed):
                row = first_row + span.start - chunk.start
                plan.step.spans.append(Span(span.key, start=row, offset=span.offset, count=span.count, num_rows=0))
            self.units.advance(request)
        self.caches[request.lane].plan_snapshot(request, plan.step.snapshots)
        return len(chunk.token_ids)

    def _accept(self, request: Request, token_ids: list[int], logprobs: list[Logprob] | None) -> Output:
        self.num_accepted += len(token_ids) - 1
        output = request.accept(token_ids, logprobs)
        if output.finish_reason:
            self._finish(request)
        return output

    def _enqueue(self, request: Request) -> None:
        self._match(request)
        self.units.start(request, self.imports.start_of(request))
        insort(self.waiting, request, key=_by_precedence)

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
