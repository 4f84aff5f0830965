"""Seeded workloads against a stand-in model that reads pages as attention does, so a wrong page changes a token."""

import random
import subprocess
import sys

import pytest

from llm_service.engine.cache import CacheManager, CacheShape
from llm_service.engine.plan import Sampled
from llm_service.engine.scheduler import Scheduler
from llm_service.engine.step import LAST_SAMPLED
from llm_service.engine.units import UnitLedger
from protocol.generation import Sampling, Span, Submit

PAGE, WINDOW, PAD, STOP = 4, 6, 99, 0


def next_token(everything, last_window):
    return hash((tuple(everything), tuple(last_window))) % 23


def expected(submit):
    inputs = list(submit.token_ids)
    for span in submit.spans:
        inputs[span.start : span.start + span.count] = [(span.key[0], span.offset + i) for i in range(span.count)]
    output = []
    while len(output) < submit.sampling.max_tokens and STOP not in output:
        output.append(next_token(inputs + output, (inputs + output)[-WINDOW:]))
    return output


class World:
    """A scheduler, with lists in place of tensors and one step in flight."""

    def __init__(self, pages=64, window_pages=64, seats=8, step_tokens=16, rows=1000, overlap=True):
        cache = CacheManager(CacheShape(PAGE, {None: pages, WINDOW: window_pages}))
        self.scheduler = Scheduler(
            [cache], UnitLedger(rows), num_seats=seats, max_step_tokens=step_tokens, overlap=overlap
        )
        self.step_tokens = step_tokens
        self.tables, self.memory, self.last_sampled, self.units = {}, {}, {}, set()
        self.in_flight, self.needs, self.outputs, self.first = None, [], {}, {}

    def provide(self, need):
        if self.scheduler.units.arrive(need.key):
            self.units.add(need.key)

    def turn(self):
        units = self.scheduler.units
        self.units -= set(units.dropped)
        units.dropped.clear()
        self.scheduler.ask_for_units()
        self.needs += units.needs
        units.needs.clear()
        plan = self.scheduler.plan()
        earlier, self.in_flight = self.in_flight, (plan, self.run(plan.step))
        for output in self.scheduler.commit(*earlier) if earlier else []:
            self.outputs.setdefault(output.request_id, []).extend(output.token_ids)
            self.first.setdefault(output.request_id, output.progress)
        return plan

    def finish(self):
        for _ in range(5_000):
            while self.needs:
                self.provide(self.needs.pop())
            if not self.scheduler.requests:
                return self.turn()
            self.turn()
        pytest.fail("the scheduler is stuck")

    def run(self, step):
        for write in step.page_writes:
            for index, page in enumerate(write.pages, write.first):
                self.tables[write.pool, write.seat, index] = page
        inputs = [self.last_sampled[c.seat] if t == LAST_SAMPLED else t for c in step.chunks for t in c.token_ids]
        assert len(inputs) <= self.step_tokens
        for span in step.spans:
            assert span.key in self.units
            inputs[span.start : span.start + span.count] = [(span.key[0], span.offset + i) for i in range(span.count)]
        for chunk in step.chunks:
            for position in range(chunk.start, chunk.start + len(chunk.token_ids)):
                self.memory[self.slot(0, chunk, position)] = self.memory[self.slot(1, chunk, position)] = inputs.pop(0)
        sampled = Sampled()
        for index, chunk in enumerate(step.chunks):
            if chunk.samples:
                positions = range(chunk.start + len(chunk.token_ids))
                seen = [
                    [self.memory[self.slot(pool, chunk, p)] for p in positions[first:]] for pool, first in self.VIEWS
                ]
                sampled.token_ids[index] = [next_token(*seen)]
                self.last_sampled[chunk.seat] = sampled.token_ids[index][0]
        return sampled

    VIEWS = ((0, 0), (1, -WINDOW))

    def slot(self, pool, chunk, position):
        return pool, self.tables[pool, chunk.seat, position // PAGE], position % PAGE


def request(name, *pieces, max_tokens=4, salt=""):
    """A piece is a list of tokens, or (unit name, rows)."""
    token_ids, spans = [], []
    for piece in pieces:
        if isinstance(piece, tuple):
            spans.append(Span(piece[0].encode(), len(token_ids), 0, piece[1], piece[1]))
        token_ids += [PAD] * piece[1] if isinstance(piece, tuple) else piece
    return Submit(name, token_ids, spans, Sampling(max_tokens, stop_token_ids=frozenset([STOP])), salt)


@pytest.mark.parametrize("seed", range(60))
def test_random_workload_gives_each_request_its_own_answer(seed):
    rng = random.Random(seed)
    world = World(
        pages=rng.choice([24, 40, 200]),
        window_pages=rng.choice([4, 9, 100]),
        seats=rng.choice([1, 3, 8]),
        step_tokens=rng.choice([1, 5, 32]),
        rows=rng.choice([1, 20, 1000]),
        overlap=rng.random() < 0.8,
    )
    pieces = [[rng.randrange(1, 9) for _ in range(rng.randrange(1, 14))] for _ in range(4)]
    pieces += [(name, 7) for name in "abc"] + [("d", 15)]
    submits = [
        request(str(i), *rng.choices(pieces, k=rng.randint(1, 4)), max_tokens=rng.randint(1, 30)) for i in range(40)
    ]
    aborted = set()
    for submit in submits:
        world.scheduler.add(submit)
        for _ in range(rng.randrange(6)):
            if world.needs and rng.random() < 0.6:
                world.provide(world.needs.pop(rng.randrange(len(world.needs))))
            if world.scheduler.requests and rng.random() < 0.04:
                aborted.add(victim := rng.choice(list(world.scheduler.requests)))
                world.scheduler.abort(victim)
            world.turn()
    world.finish()
    for submit in submits:
        got, want = world.outputs.get(submit.request_id, []), expected(submit)
        assert got == (want[: len(got)] if submit.request_id in aborted else want)
    assert [pool.num_held for pool in world.scheduler.caches[0].pools] == [0, 0]
    assert world.scheduler.units.num_rows == 0 and not world.units


def test_a_prefix_hit_skips_the_units_under_it_and_only_those():
    world = World()
    world.scheduler.add(request("first", [1, 2], ("red", 10), [3, 4, 5]))
    world.finish()
    world.scheduler.add(request("again", [1, 2], ("red", 10), [3, 4, 5, 60], ("blue", 5), [7]))
    world.scheduler.add(request("other", [1, 2], ("green", 10), [3, 4, 5]))
    world.scheduler.add(request("salted", [1, 2], ("red", 10), [3, 4, 5], salt="x"))
    world.turn()
    assert [(need.request_id, need.key) for need in world.needs] == [
        ("again", b"blue"),
        ("other", b"green"),
        ("salted", b"red"),
    ]
    world.finish()
    assert [world.first[name].num_cached_tokens for name in ("again", "other", "salted")] == [12, 0, 0]


@pytest.mark.parametrize(("overlap", "num_tokens"), [(True, 12), (False, 0)])
def test_prefill_runs_up_to_the_first_missing_unit(overlap, num_tokens):
    world = World(overlap=overlap)
    world.scheduler.add(request("video", [1], ("a", 10), [2], ("b", 10), [3]))
    assert not world.turn().requests
    world.provide(world.needs[0])
    assert sum(len(chunk.token_ids) for chunk in world.turn().step.chunks) == num_tokens


def test_a_short_request_passes_a_long_prefill_and_one_that_waits_for_media():
    world = World(pages=200)
    world.scheduler.add(request("stuck", [1], ("never", 10)))
    world.scheduler.add(request("long", [2] * 400))
    world.turn()
    world.scheduler.add(request("short", [3, 4, 5], max_tokens=1))
    world.turn(), world.turn()
    assert list(world.outputs) == ["short"]


def test_pages_behind_a_window_are_freed():
    world = World(pages=100)
    world.scheduler.add(request("long", [1] * 300))
    for _ in range(15):
        world.turn()
        assert world.scheduler.caches[0].pools[1].num_held <= 3
    assert world.scheduler.caches[0].pools[0].num_held == 75


def test_the_scheduler_needs_no_torch():
    code = "import sys, llm_service.engine.scheduler; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
