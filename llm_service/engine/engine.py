"""The main loop: plan, run, commit."""

from collections.abc import Callable

from llm_service.engine.executor import Executor
from llm_service.engine.sampler import reads_history
from llm_service.engine.scheduler import Plan, Sampled, Scheduler
from protocol.generation import Abort, Load, Need, Output, Provide, Submit, ToEngine


class Engine:
    def __init__(self, scheduler: Scheduler, executor: Executor, *, plan_ahead: bool) -> None:
        """With `plan_ahead`, the next step is planned and queued while the device still runs this one."""
        self.scheduler, self.executor, self._plan_ahead = scheduler, executor, plan_ahead
        self._embeddings = executor.runner.embeddings
        self._in_flight: tuple[Plan, Callable[[], Sampled]] | None = None
        self.num_steps = 0

    def receive(self, message: ToEngine) -> None:
        match message:
            case Submit():
                self.scheduler.add(message)
            case Abort():
                self.scheduler.abort(message.request_id)
            case Provide() if self.scheduler.units.arrive(message.key):
                self._embeddings[message.key] = message.data

    def take_needs(self) -> list[Need]:
        """The units to be encoded next. Best sent before `step`, so that the encoders work meanwhile."""
        units = self.scheduler.units
        for key in units.dropped:
            self._embeddings.pop(key, None)
        units.dropped.clear()
        self.scheduler.ask_for_units()
        needs, units.needs = units.needs, []
        return needs

    def step(self) -> list[Output] | None:
        """None if nothing can advance until a message arrives."""
        plan = self.scheduler.plan()
        if not plan.requests and not self._in_flight:
            return None
        earlier, self._in_flight = self._in_flight, (plan, self.executor.start(plan)) if plan.requests else None
        self.num_steps += bool(plan.requests)
        outputs = self.scheduler.commit(earlier[0], earlier[1]()) if earlier else []
        if self._in_flight and not (self._plan_ahead and not any(reads_history(r.sampling) for r in plan.requests)):
            outputs += self.scheduler.commit(plan, self._in_flight[1]())
            self._in_flight = None
        return outputs

    def load(self) -> Load:
        scheduler, pools = self.scheduler, [*self.scheduler.cache.pools, self.scheduler.cache.slots]
        return Load(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting),
            num_pages=sum(pool.size for pool in pools),
            num_pages_in_use=sum(pool.num_held for pool in pools),
            embedding_bytes=sum(map(len, self._embeddings.values())),
            num_preemptions=scheduler.num_preemptions,
            num_steps=self.num_steps,
        )
