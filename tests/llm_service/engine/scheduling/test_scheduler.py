"""The scheduler's rules, one at a time."""

import subprocess
import sys
from array import array

import pytest

from protocol.generation import Pause
from tests.llm_service.engine.scheduling.worlds import Model, World, request


def test_a_prefix_hit_skips_the_units_under_it_and_only_those():
    world = World()
    world.receive(request("first", [1, 2], ("red", 10), [3, 4, 5]))
    world.finish()
    world.receive(request("again", [1, 2], ("red", 10), [3, 4, 5, 60], ("blue", 5), [7]))
    world.receive(request("other", [1, 2], ("green", 10), [3, 4, 5]))
    world.receive(request("salted", [1, 2], ("red", 10), [3, 4, 5], salt="x"))
    world.turn()
    assert [(need.request_id, need.key) for need in world.needs] == [
        ("again", b"blue"),
        ("other", b"green"),
        ("salted", b"red"),
    ]
    world.finish()
    assert [world.outputs[name][0].progress.num_cached_tokens for name in ("again", "other", "salted")] == [12, 0, 0]


@pytest.mark.parametrize(("overlap", "num_tokens"), [(True, 12), (False, 0)])
def test_prefill_runs_up_to_the_first_missing_unit(overlap, num_tokens):
    world = World(overlap=overlap)
    world.receive(request("video", [1], ("a", 10), [2], ("b", 10), [3]))
    world.turn()
    assert world.stand_in.num_tokens == 0
    world.provide(world.needs[0])
    world.turn()
    assert world.stand_in.num_tokens == num_tokens


def test_a_short_request_passes_a_long_prefill_and_one_that_waits_for_media():
    world = World(pages=200)
    world.receive(request("stuck", [1], ("never", 10)))
    world.receive(request("long", [2] * 400))
    world.turn()
    world.receive(request("short", [3, 4, 5], max_tokens=1))
    world.turn(), world.turn()
    assert list(world.outputs) == ["short"]


def test_pages_behind_a_window_are_freed():
    world = World(pages=100)
    world.receive(request("long", [1] * 300))
    for _ in range(15):
        world.turn()
        assert world.scheduler.caches[0].pools[1].num_held <= 3
    assert world.scheduler.caches[0].pools[0].num_held == 75


def test_a_request_that_has_sampled_is_not_sent_to_a_worker_after_preemption():
    world, submit = World(reuse=False), request("short", [1, 2, 3], max_tokens=20, stop_token_ids=frozenset())
    submit.min_remote_tokens = 8
    world.receive(submit)
    while len(world.tokens("short")) < 10:
        world.turn()
    world.preempt(world.scheduler.running[0])
    assert not any(world.turn().reservations for _ in range(3))
    world.finish()
    assert world.tokens("short") == Model().expected(submit)[0]


@pytest.mark.parametrize(("reuse", "asked"), [(True, ["a"]), (False, ["a", "b"])])
def test_an_equal_prompt_waits_for_a_transfer_only_if_it_can_share_it(reuse, asked):
    world = World(reuse=reuse)
    for name in "ab":
        submit = request(name, [1] * 10)
        submit.min_remote_tokens = 0
        world.receive(submit)
    assert [reserved.request_id for reserved in world.turn().reservations] == asked


def test_a_prefix_hit_is_admitted_to_the_smallest_window_pool():
    model = Model(window=17)
    world, longer = World(model, window_pages=7), request("longer", [1] * 21, [2] * 20)
    for submit in (request("first", [1] * 21, max_tokens=1), longer):
        world.receive(submit)
        world.finish()
    assert world.outputs["longer"][0].progress.num_cached_tokens == 20
    assert world.tokens("longer") == model.expected(longer)[0]


def test_the_engine_does_not_sleep_after_a_plan_that_only_preempts():
    world = World(pages=5, step_tokens=1, ahead=False)
    world.receive(request("older", [1], ("a", 2), ("late", 4)))
    world.turn()
    world.provide(world.needs[0])
    world.receive(request("younger", [2], max_tokens=18, stop_token_ids=frozenset()))
    while not world.scheduler.num_preemptions:
        assert not world.is_idle
        world.turn()
    assert not world.is_idle


def test_the_scheduler_needs_no_torch():
    code = "import sys, llm_service.engine.scheduling.scheduler; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_lower_priority_number_runs_first_and_is_preempted_last():
    world = World(seats=1)
    for name, priority in (("first", 0), ("urgent", -1), ("idle", 5), ("second", 0)):
        submit = request(name, [1, 2, 3], stop_token_ids=frozenset())
        submit.priority = priority
        world.receive(submit)
    world.finish()
    assert list(world.outputs) == ["urgent", "first", "second", "idle"]

    world, finished = World(pages=6, reuse=False), []
    for name, priority in (("older", 1), ("urgent", 0)):
        submit = request(name, [1], max_tokens=20, stop_token_ids=frozenset())
        submit.priority = priority
        world.receive(submit)
        world.turn()
    while len(finished) < 2:
        finished += [output.request_id for output in world.turn().outputs if output.finish_reason]
    assert finished == ["urgent", "older"] and world.scheduler.num_preemptions


def test_a_paused_request_gets_no_steps_and_then_goes_on():
    world, submit = World(), request("slow", [1, 2, 3], max_tokens=20, stop_token_ids=frozenset())
    world.receive(submit)
    world.turn()
    world.receive(Pause("slow", paused=True))
    for _ in range(5):
        world.turn()
    assert world.is_idle and len(world.tokens("slow")) == 1
    world.receive(Pause("slow", paused=False))
    world.finish()
    assert world.tokens("slow") == Model().expected(submit)[0]


def test_equal_tokens_at_other_rotary_positions_are_no_prefix_hit():
    world = World()
    for name, step in (("first", 1), ("again", 1), ("other", 2)):
        submit = request(name, [1] * 10)
        submit.rotary_positions = array("i", [p if p < 4 else p * step for p in range(10) for _ in range(3)]).tobytes()
        world.receive(submit)
        world.finish()
    assert [outputs[0].progress.num_cached_tokens for outputs in world.outputs.values()] == [0, 8, 4]
