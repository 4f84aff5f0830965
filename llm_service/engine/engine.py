"""The engine's main loop: plan, run, commit."""

import time
from collections import deque
from collections.abc import Callable
from concurrent import futures
from typing import Any

from llm_service.engine.running.executor import Executor
from llm_service.engine.scheduling.plan import Plan, Sampled
from llm_service.engine.scheduling.scheduler import Scheduler
from protocol.generation import (
    Abort,
    Delivered,
    Fill,
    Filled,
    Load,
    Need,
    Output,
    Pause,
    Provide,
    Report,
    Submit,
    ToEngine,
)

_CENSUS_SECONDS = 1.0
_COMPILE_WAIT_SECONDS = 0.02  # of an idle engine, before it looks for messages again


class Engine:
    def __init__(self, scheduler: Scheduler, executor: Executor, *, plan_ahead: bool, num_stages: int = 1) -> None:
        """With `plan_ahead`, the next step is planned and queued while the device still runs this one.

        A pipeline instead keeps one step in each stage.
        """
        self.scheduler = scheduler
        scheduler.settles_late = True
        self.executor = executor
        self.plan_ahead = plan_ahead
        self._num_stages = num_stages
        self._embeddings = executor.runner.embeddings
        self._in_flight: deque[tuple[Plan, Callable[[], Sampled]]] = deque()
        self.num_steps = self._num_steps_counted = 0
        self._census_at = 0.0
        self._step_seconds = {"prefill": 0.0, "decode": 0.0}
        self._busy_since = 0.0  # the end of the last step, or of the last idle spell
        self._expert_tokens: list[int] | None = None
        self._compiling: dict[str, futures.Future[Any]] = {}  # the grammar that each request waits for, paused

    def receive(self, message: ToEngine) -> None:
        match message:
            case Submit():
                self.scheduler.add(message)
                if message.sampling.grammar and (request := self.scheduler.requests.get(message.request_id)):
                    self._compiling[request.id] = self.executor.grammars.prepare(request)
                    self._hold_until_compiled()
            case Abort():
                self.scheduler.abort(message.request_id)
            case Pause() if request := self.scheduler.requests.get(message.request_id):
                request.paused = message.paused
            case Provide() if self.scheduler.units.arrive(message.key):
                self._embeddings[message.key] = message.data
            case Fill() | Filled():
                self.scheduler.imports.receive(message)
            case Delivered() if request := self.scheduler.requests.get(message.request_id):
                self.scheduler.exports.delivered(request, message.num_pages)

    def take_needs(self) -> list[Need]:
        """The units to be encoded next. Best sent before `step`, so that the encoders work meanwhile."""
        units = self.scheduler.units
        for key in units.dropped:
            self._embeddings.pop(key, None)
        units.dropped.clear()
        self.scheduler.ask_for_units()
        needs = units.needs
        units.needs = []
        return needs

    def step(self) -> list[Output] | None:
        """None if nothing can advance until a message arrives."""
        if not self._in_flight:
            self._busy_since = time.monotonic()
        self._hold_until_compiled()
        num_preemptions = self.scheduler.num_preemptions
        plan = self.scheduler.plan()
        self.num_steps += bool(plan.requests)
        plan.step.census = self._is_census_due(plan)
        if plan.step or plan.handed_over:
            self._in_flight.append((plan, self.executor.start(plan)))
            self.scheduler.settle(plan)
            num_left_running = self._num_steps_ahead(plan)
        elif self._in_flight:
            num_left_running = len(self._in_flight) - 1
        elif self._compiling:
            futures.wait(self._compiling.values(), _COMPILE_WAIT_SECONDS, futures.FIRST_COMPLETED)
            return []
        else:  # the next plan can use what a preemption has freed
            return None if self.scheduler.num_preemptions == num_preemptions else []
        outputs = []
        while len(self._in_flight) > num_left_running:
            plan, wait = self._in_flight.popleft()
            sampled = wait()
            self._count_time(plan)
            self._expert_tokens = sampled.expert_tokens or self._expert_tokens
            outputs += self.scheduler.commit(plan, sampled)
        return outputs

    def report(self, outputs: list[Output], needs: list[Need]) -> Report:
        imports = self.scheduler.imports
        report = Report(outputs, needs, self.load(), imports.reservations, self._expert_tokens)
        imports.reservations = []
        self._expert_tokens = None
        return report

    def load(self) -> Load:
        scheduler = self.scheduler
        pools = [pool for cache in scheduler.caches for pool in (*cache.pools, cache.slots)]
        return Load(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting),
            num_pages=sum(pool.size for pool in pools),
            num_pages_in_use=sum(pool.num_held for pool in pools),
            embedding_bytes=sum(map(len, self._embeddings.values())),
            num_preemptions=scheduler.num_preemptions,
            num_steps=self.num_steps,
            num_guessed=scheduler.num_guessed,
            num_accepted=scheduler.num_accepted,
            prefill_seconds=self._step_seconds["prefill"],
            decode_seconds=self._step_seconds["decode"],
        )

    def _count_time(self, plan: Plan) -> None:
        now = time.monotonic()
        kind = "prefill" if any(chunk.is_long for chunk in plan.step.chunks) else "decode"
        seconds = now - self._busy_since
        self._busy_since = now
        self._step_seconds[kind] += seconds
        if self.scheduler.pacer:
            self.scheduler.pacer.observe(plan.step, seconds)

    def _hold_until_compiled(self) -> None:
        for request_id, compiled in list(self._compiling.items()):
            if request := self.scheduler.requests.get(request_id):
                request.paused = not compiled.done()
            if not request or not request.paused:
                del self._compiling[request_id]

    def _num_steps_ahead(self, plan: Plan) -> int:
        """How many steps may still be running when the next is planned."""
        if self._num_stages > 1:
            return self._num_stages - 1
        if any(request.sampling.is_constrained for request in plan.requests):
            return 0
        return int(self.plan_ahead)

    def _is_census_due(self, plan: Plan) -> bool:
        """Once a second, and when the work runs out: then while its last step still runs, unless in a pipeline."""
        if self.num_steps == self._num_steps_counted or not self.executor.runner.model.sizes.num_experts:
            return False
        has_work = self.scheduler.requests if self._num_stages > 1 else plan.requests
        if has_work and time.monotonic() < self._census_at:
            return False
        self._num_steps_counted = self.num_steps
        self._census_at = time.monotonic() + _CENSUS_SECONDS
        return True
