"""The bound on running streams' gaps, on a clock that a step's tokens advance."""

from types import SimpleNamespace

import pytest

from llm_service.engine import engine
from llm_service.engine.scheduling.budget import PrefillPacer
from llm_service.engine.scheduling.step import Chunk, Step
from tests.llm_service.engine.scheduling.worlds import Model, World, request

STEP_TOKENS = 256
clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)


@pytest.fixture(autouse=True)
def stepped_clock(monkeypatch):
    monkeypatch.setattr(engine, "time", clock)


class TimedWorld(World):
    def __init__(self, max_seconds, token_seconds):
        self.token_seconds = token_seconds
        self.steps = []  # the seconds and the tokens of each
        pacer = PrefillPacer(max_seconds, STEP_TOKENS)
        super().__init__(pages=4096, window_pages=4096, step_tokens=STEP_TOKENS, pacer=pacer)
        self._start = self.stand_in.start
        self.stand_in.start = self._start_timed

    def _start_timed(self, plan):
        results = self._start(plan)
        num_tokens = sum(len(chunk.token_ids) for chunk in plan.step.chunks)

        def wait():
            seconds = 0.01 + self.token_seconds * num_tokens
            clock.now += seconds
            self.steps.append((seconds, num_tokens))
            return results()

        return wait

    def stream(self):
        self.receive(request("stream", [1], max_tokens=900, stop_token_ids=frozenset()))
        self.turn()

    def prefill(self, name, length=1500):
        """Returns its steps."""
        self.steps = []
        submit = request(name, [1 + place % 20 for place in range(length)], max_tokens=1, salt=name)
        self.receive(submit)
        while not self.tokens(name):
            self.turn()
        assert self.tokens(name) == Model().expected(submit)[0]
        return self.steps


@pytest.mark.parametrize("token_seconds", [0.0004, 0.001])
def test_steps_beside_a_stream_keep_the_bound_and_use_most_of_it(token_seconds):
    world = TimedWorld(max_seconds=0.08, token_seconds=token_seconds)
    world.stream()
    assert 0.05 < max(world.prefill("long"))[0] <= 0.08


def test_the_share_follows_a_step_that_becomes_slower():
    world = TimedWorld(max_seconds=0.08, token_seconds=0.0002)
    world.stream()
    world.prefill("cheap")
    world.token_seconds = 0.001
    late = [seconds for seconds, _ in world.prefill("dear") if seconds > 0.08]
    assert 0 < len(late) <= 3


def test_a_prefill_advances_under_a_bound_that_decoding_alone_misses():
    world = TimedWorld(max_seconds=0.001, token_seconds=0.001)
    world.stream()
    assert len(world.prefill("long", length=320)) < 25


def test_a_prefill_alone_takes_whole_steps():
    world = TimedWorld(max_seconds=0.08, token_seconds=0.001)
    assert [num_tokens for _, num_tokens in world.prefill("long", length=512)] == [256, 256]


def test_the_bound_holds_beside_a_tower_that_comes_and_goes():
    world = TimedWorld(max_seconds=0.08, token_seconds=0.0008)
    world.stream()
    world.prefill("first spell", length=700)
    seconds = []
    for spell in range(4):
        world.token_seconds = 0.0008 if spell % 2 else 0.0003
        seconds += [taken for taken, _ in world.prefill(f"spell {spell}", length=1200)]
    assert 0.06 < max(seconds) <= 0.08


def test_one_slow_step_is_forgotten():
    world = TimedWorld(max_seconds=0.08, token_seconds=0.01)
    world.stream()
    world.prefill("held up", length=64)
    world.token_seconds = 0.0004
    assert max(world.prefill("later", length=4000))[0] > 0.06


def test_paced_steps_fill_a_graph():
    world = TimedWorld(max_seconds=0.08, token_seconds=0.0005)
    world.stream()
    sizes = [num_tokens for _, num_tokens in world.prefill("long") if num_tokens > 1]
    assert len(set(sizes)) > 2 and all(size % (STEP_TOKENS // 32) == 0 for size in sizes[:-1])


def test_the_size_recovers_beside_decodes_that_take_most_of_the_bound():
    pacer = PrefillPacer(0.08, 8192)
    for index in range(300):
        size = pacer.room_beside(100, is_encoding=False)
        seconds = 0.2 if index < 3 else 0.06 + 12e-6 * size
        pacer.observe(Step([Chunk(seat=0, start=0, token_ids=[0] * size, samples=False)]), seconds)
    assert 0.068 < seconds <= 0.08
