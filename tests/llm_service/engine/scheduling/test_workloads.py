"""Seeded workloads on a language service's engine and a prefill worker's, with a front that is slow and unreliable."""

import random
from collections import deque
from dataclasses import dataclass, field
from itertools import count

import pytest
from msgspec.structs import replace

from protocol.generation import Abort, Delivered, Fill, Filled, Output, Reserved, Sampling
from tests.llm_service.engine.scheduling.worlds import PAGE, STOP, Model, World, request

MAX_TURNS = 5_000


@dataclass
class Transfer:
    reserved: Reserved
    name: str  # on the worker
    missing: set[tuple[int, int]]
    in_transit: deque[Output] = field(default_factory=deque)


class Front:
    def __init__(self, rng, decoder, worker):
        self.rng, self.decoder, self.worker = rng, decoder, worker
        self.submits, self.transfers, self.aborted, self.numbers = {}, {}, set(), count()

    def submit(self, submit):
        self.submits[submit.request_id] = submit
        self.decoder.receive(submit)

    def turn(self, *, faults):
        rng = self.rng
        for world in (self.decoder, self.worker):
            if world.needs and rng.random() < 0.6:
                world.provide(world.needs.pop(rng.randrange(len(world.needs))))
            if faults and world.scheduler.running and rng.random() < 0.03:
                world.preempt(rng.choice(world.scheduler.running))
        if faults and self.decoder.scheduler.requests and rng.random() < 0.03:
            self.aborted.add(victim := rng.choice(list(self.decoder.scheduler.requests)))
            self.decoder.receive(Abort(victim))
        for reserved in self.decoder.turn().reservations:
            self.begin(reserved)
        for output in self.worker.turn().outputs:
            for transfer in self.transfers.values():
                transfer.in_transit += [output] * (transfer.name == output.request_id)
        for transfer in list(self.transfers.values()):
            if faults and rng.random() < 0.03:
                self.begin(transfer.reserved) if rng.random() < 0.5 else self.end(transfer, complete=False)
            elif transfer.in_transit and rng.random() < 0.6:
                self.deliver(transfer, transfer.in_transit.popleft())

    def begin(self, reserved):
        if earlier := self.transfers.get(reserved.request_id):
            self.worker.receive(Abort(earlier.name))
        name, submit = str(next(self.numbers)), self.submits[reserved.request_id]
        missing = {(run.pool, run.first + index) for run in reserved.runs for index in range(run.count)}
        self.transfers[reserved.request_id] = Transfer(reserved, name, missing)
        order = {"sampling": Sampling(0), "min_remote_tokens": None, "export_from": reserved.runs[0].first}
        self.worker.receive(replace(submit, request_id=name, **order))

    def deliver(self, transfer, output):
        if output.finish_reason:
            assert not transfer.missing
            return self.end(transfer, complete=True)
        run = output.pages.run
        for index in range(run.count):
            transfer.missing.remove((run.pool, run.first + index))
        self.decoder.receive(Fill(transfer.reserved.ticket, output.pages))
        self.worker.receive(Delivered(transfer.name, run.count))

    def end(self, transfer, *, complete):
        del self.transfers[transfer.reserved.request_id]
        self.worker.receive(Abort(transfer.name))
        self.decoder.receive(Filled(transfer.reserved.ticket, complete))

    def finish(self):
        for _ in range(MAX_TURNS):
            self.turn(faults=False)
            if all(world.is_idle and not world.scheduler.requests for world in (self.decoder, self.worker)):
                return
        pytest.fail("a scheduler is stuck")


def random_model(rng):
    window, guesses = rng.choice([1, 4, 6, 9, 17]), rng.randint(1, 3)
    mtp, eagle = Model(window, False, guesses, guesses), Model(window, False, 2 * guesses, 1, 2 * guesses - 1)
    return rng.choice([Model(window), Model(window, recurrent=True), mtp, eagle])


def random_world(rng, model, max_len, wire):
    """The smallest pools are the least that `shape_cache` gives."""
    pages = -(-(max_len + model.margin) // PAGE)
    window_pages = -(-(model.window + model.lookahead + model.margin) // PAGE) + 2
    return World(
        model,
        pages=pages + rng.choice([0, 1, 8, 200]),
        window_pages=window_pages + rng.choice([0, 1, 5, 100]),
        slots=rng.choice([1, 2, 5, 30]),
        seats=rng.choice([1, 3, 8]),
        step_tokens=rng.choice([1, 2, 5, 32]),
        rows=rng.choice([1, 20, 1000]),
        overlap=rng.random() < 0.8,
        reuse=rng.random() < 0.9,
        lanes=1 if model.lookahead else rng.choice([1, 1, 2, 3]),
        stages=1 if model.lookahead else rng.choice([1, 1, 2, 4]),
        ahead=rng.random() < 0.5,
        wire=wire,
    )


def random_submits(rng, max_len):
    pieces = [[rng.randrange(1, 9) for _ in range(rng.randrange(1, 14))] for _ in range(4)]
    pieces += [(name, 7) for name in "abc"] + [("d", 15)]
    least = rng.choice([None, 0, 0, 10])
    for number in range(20):
        prompt = rng.choices(pieces, k=rng.randint(1, max_len // 15))
        room = max_len - len(request("", *prompt).token_ids)
        submit = request(
            "",
            *prompt,
            max_tokens=min(room, rng.choice([0, 1, 2, rng.randrange(30), room])),
            stop_token_ids=frozenset([STOP] * rng.randrange(2)),
            prompt_logprobs=0 if rng.random() < 0.15 else None,
            presence_penalty=float(rng.random() < 0.1),
        )
        submit.min_remote_tokens = least if submit.sampling.prompt_logprobs is None else None
        for choice in range(rng.choice([1, 1, 1, 3])):
            yield replace(submit, request_id=f"{number}.{choice}")


@pytest.mark.parametrize("seed", range(80))
def test_each_request_gets_its_own_answer_and_nothing_stays_held(seed):
    rng, wire = random.Random(seed), []
    model, max_len = random_model(rng), rng.choice([16, 32, 45, 60])
    decoder, worker = (random_world(rng, model, max_len, wire) for _ in range(2))
    front = Front(rng, decoder, worker)
    for submit in random_submits(rng, max_len):
        front.submit(submit)
        for _ in range(rng.choice([0, 1, 5, 20])):
            front.turn(faults=True)
    front.finish()

    for name, submit in front.submits.items():
        outputs, (answer, scores) = decoder.outputs[name], model.expected(submit)
        tokens = decoder.tokens(name)
        assert tokens == answer[: len(tokens) if name in front.aborted else None]
        assert not any(output.finish_reason for output in outputs[:-1])
        if name not in front.aborted:
            assert outputs[-1].finish_reason == ("stop" if submit.sampling.stop_token_ids & {*answer} else "length")
            if submit.sampling.prompt_logprobs is not None:
                assert [score.value for score in outputs[0].progress.prompt_logprobs] == scores
    for world in (decoder, worker):
        load = world.engine.load()
        assert load.num_pages_in_use == load.embedding_bytes == world.scheduler.units.num_rows == 0
        assert not world.scheduler.running and not world.scheduler.waiting
