"""An engine on a stand-in model without tensors. It reads pages as attention does, so a wrong one changes a token."""

import random
from array import array
from collections import defaultdict
from dataclasses import dataclass
from types import SimpleNamespace

from msgspec.structs import replace

from llm_service.engine.engine import Engine
from llm_service.engine.scheduling.cache import CacheManager, CacheShape
from llm_service.engine.scheduling.plan import Sampled
from llm_service.engine.scheduling.scheduler import Scheduler
from llm_service.engine.scheduling.step import LAST_SAMPLED
from llm_service.engine.scheduling.units import UnitLedger
from protocol.generation import Logprob, Provide, Sampling, Span, Submit

PAGE, PAD, STOP = 4, 99, 0


@dataclass(frozen=True)
class Model:
    """What two engines must share to exchange pages."""

    window: int = 6
    recurrent: bool = False
    num_guesses: int = 0
    lookahead: int = 0
    margin: int = 0

    def next_token(self, everything, last_window, state):
        return hash((tuple(everything), tuple(last_window), state * self.recurrent)) % 23

    def expected(self, submit):
        """The answer, and what is predicted after each prompt token but the last."""
        inputs, predicted, state = embed(submit.token_ids, submit.spans), [], 0
        for stop in range(1, len(inputs) + submit.sampling.max_tokens + 1):
            if stop > len(inputs):
                inputs.append(predicted[-1])
            state = hash((state, inputs[stop - 1]))
            predicted.append(self.next_token(inputs[:stop], inputs[:stop][-self.window :], state))
        scores, answer = predicted[: len(submit.token_ids) - 1], inputs[len(submit.token_ids) :]
        stops = (count for count, token in enumerate(answer, 1) if token in submit.sampling.stop_token_ids)
        return answer[: next(stops, None)], scores


def embed(token_ids, spans):
    inputs = list(token_ids)
    for span in spans:
        inputs[span.start : span.start + span.count] = [(span.key[0], span.offset + i) for i in range(span.count)]
    return inputs


def request(name, *pieces, max_tokens=4, salt="", **sampling):
    """A piece is a list of tokens, or (unit name, rows)."""
    token_ids, spans = [], []
    for piece in pieces:
        if isinstance(piece, tuple):
            spans.append(Span(piece[0].encode(), len(token_ids), 0, piece[1], piece[1]))
        token_ids += [PAD] * piece[1] if isinstance(piece, tuple) else piece
    return Submit(
        name, token_ids, spans, Sampling(max_tokens, **{"stop_token_ids": frozenset([STOP])} | sampling), salt
    )


class StandIn:
    """An executor. A page lists its inputs and then the draft's rows; pool 2 is the recurrent slots."""

    def __init__(self, model, step_tokens, wire):
        """A page's bytes are its index in `wire`."""
        self.model, self.step_tokens, self.wire = model, step_tokens, wire
        self.runner = SimpleNamespace(embeddings={}, model=SimpleNamespace(sizes=SimpleNamespace(num_experts=0)))
        self.memory, self.tables, self.last_sampled = defaultdict(lambda: [0] * 2 * PAGE), {}, {}
        self.rng, self.num_tokens = random.Random(0), 0
        self.num_accepted, self.unreported = {}, defaultdict(list)  # by slot; by request

    def start(self, plan):
        step, sampled = plan.step, Sampled()
        for write in step.page_writes:
            for index, page in enumerate(write.pages, write.first):
                self.tables[write.pool, write.seat, index] = page
        for copy, data in zip(step.imports, plan.imported, strict=True):
            for page, index in zip(copy.pages, data.cast("q"), strict=True):
                self.memory[copy.lane, copy.pool, page] = list(self.wire[index])
        self.copy_states(step.restores)
        self.compute(plan, sampled)
        self.copy_states(step.snapshots)
        for copy in step.exports:
            self.wire += [list(self.memory[copy.lane, copy.pool, page]) for page in copy.pages]
            indices = range(len(self.wire) - len(copy.pages), len(self.wire))
            sampled.exported.append(memoryview(array("q", indices)).cast("B"))

        def wait():
            for index, tokens in sampled.token_ids.items():
                del self.unreported[plan.requests[index]][: len(tokens)]
            return sampled

        return wait

    def copy_states(self, copies):
        for copy in copies:
            self.memory[copy.lane, 2, copy.target] = list(self.memory[copy.lane, 2, copy.source])

    def compute(self, plan, sampled):
        chunks = [replace(c, start=c.start + (c.max_shift and self.num_accepted[c.seat])) for c in plan.step.chunks]
        order = [(chunk.lane, chunk.is_long) for chunk in chunks]
        inputs = embed([token for chunk in chunks for token in chunk.token_ids], plan.step.spans)
        assert order == sorted(order) and len(inputs) <= self.step_tokens
        assert all(span.key in self.runner.embeddings for span in plan.step.spans)
        self.num_tokens += len(inputs)
        for chunk in chunks:  # a step writes all its rows before it attends
            for position in range(chunk.start, chunk.start + len(chunk.token_ids)):
                value = inputs.pop(0)
                if value == LAST_SAMPLED:
                    value = self.last_sampled[chunk.seat] if position == chunk.start else "a wrong guess"
                self.write(chunk, position, value)
        for index, (chunk, held) in enumerate(zip(chunks, plan.requests, strict=True)):
            stop, tokens = chunk.start + len(chunk.token_ids) - chunk.num_guesses, []
            for position in range(chunk.start, stop):
                if self.model.recurrent:
                    state = self.state(chunk)
                    state[0] = hash((state[0] if position else 0, self.read(0, chunk, position)))
                if position - chunk.start < chunk.num_scored:
                    sampled.prompt_logprobs.setdefault(index, []).append(Logprob(self.predict(chunk, position + 1), []))
            if chunk.samples:
                tokens = sampled.token_ids[index] = [self.predict(chunk, stop)]
                for position in range(stop, stop + self.rng.randint(0, chunk.num_guesses)):
                    self.write(chunk, position, tokens[-1])
                    tokens.append(self.predict(chunk, position + 1))
                self.last_sampled[chunk.seat], self.num_accepted[chunk.seat] = tokens[-1], len(tokens) - 1
                self.unreported[held] += tokens
            if self.model.lookahead:
                self.draft(chunk, held.token_ids + self.unreported[held])

    def draft(self, chunk, known):
        """A row is the tokens that follow it. One that was written too early is short, and must be redone."""
        model, first, stop = self.model, chunk.start - chunk.num_redone, chunk.start + len(chunk.token_ids)
        for pool, oldest in enumerate([0, max(0, first - model.window + 1)]):
            for position in range(oldest, first):
                assert self.read(pool, chunk, position, PAGE) == known[position + 1 :][: model.lookahead]
        for position in range(first, stop + model.margin * chunk.samples):
            self.write(chunk, position, known[position + 1 :][: model.lookahead] if position < stop else None, PAGE)

    def predict(self, chunk, stop):
        views = range(stop), range(stop)[-self.model.window :]
        seen = [[self.read(pool, chunk, position) for position in view] for pool, view in enumerate(views)]
        return self.model.next_token(*seen, self.state(chunk)[0] if self.model.recurrent else 0)

    def state(self, chunk):
        return self.page(2, chunk, 0)

    def page(self, pool, chunk, position):
        return self.memory[chunk.lane, pool, self.tables[pool, chunk.seat, position // PAGE]]

    def read(self, pool, chunk, position, offset=0):
        return self.page(pool, chunk, position)[offset + position % PAGE]

    def write(self, chunk, position, value, offset=0):
        for pool in (0, 1):
            self.page(pool, chunk, position)[offset + position % PAGE] = value


class World:
    """An engine, turned as its process turns it."""

    def __init__(
        self,
        model=None,
        *,
        pages=64,
        window_pages=64,
        slots=4,
        seats=8,
        step_tokens=16,
        rows=1000,
        overlap=True,
        reuse=True,
        lanes=1,
        stages=1,
        ahead=True,
        wire=None,
        pacer=None,
    ):
        model = model or Model()
        num_pages = {None: pages, model.window: window_pages}
        shape = CacheShape(PAGE, num_pages, slots * model.recurrent, model.lookahead, model.margin)
        self.scheduler = Scheduler(
            [CacheManager(shape, reuse=reuse) for _ in range(lanes)],
            UnitLedger(rows),
            num_seats=seats,
            max_step_tokens=step_tokens,
            overlap=overlap,
            num_guesses=model.num_guesses,
            num_stages=stages,
            pacer=pacer,
        )
        self.stand_in = StandIn(model, step_tokens, [] if wire is None else wire)
        self.engine = Engine(self.scheduler, self.stand_in, plan_ahead=ahead, num_stages=stages)
        self.needs, self.outputs, self.is_idle = [], defaultdict(list), False

    def receive(self, message):
        self.is_idle = False
        self.engine.receive(message)

    def provide(self, need):
        self.receive(Provide(need.key, memoryview(b"rows")))

    def preempt(self, request):
        self.is_idle = False
        self.scheduler.preempt(request)

    def turn(self):
        needs = self.engine.take_needs()
        outputs = self.engine.step()
        late = self.engine.take_needs() if outputs is None else []
        was_idle, self.is_idle = self.is_idle, outputs is None and not late
        assert not was_idle or (self.is_idle and not needs), "its process would have slept with work to do"
        self.needs += [need for need in needs + late if not need.present]
        for output in outputs or []:
            self.outputs[output.request_id].append(output)
        return self.engine.report(outputs or [], [])

    def finish(self):
        for _ in range(5_000):
            while self.needs:
                self.provide(self.needs.pop())
            self.turn()
            if self.is_idle and not self.scheduler.requests:
                return
        raise AssertionError("the scheduler is stuck")

    def tokens(self, name):
        return [token for output in self.outputs[name] for token in output.token_ids]
