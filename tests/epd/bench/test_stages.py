"""Busy shares and the advice on encoders: the arithmetic, and the real pool and scheduler in virtual time."""

from collections import defaultdict
from unittest import mock

import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import simulation
from benchmarks.simulated import Costs, Deployment, run_virtually
from epd.bench import stages
from llm_service.front.busy import BusyClock

# A request has 1,024 tokens, so its prefill takes 100 ms and its tower 250. Decoding is all but free.
COSTS = Costs(decode_ms={1: 0.01}, prefill_ms={0: 0, 10_240: 1000}, unit_rows=896, unit_ms=250, row_bytes=2)


def assess(**after):
    names = {"prefill": "epd_step_seconds_total:prefill", "decode": "epd_step_seconds_total:decode"}
    reading = defaultdict(float, {names.get(name, f"epd_{name}"): value for name, value in after.items()})
    reading |= {"epd_tokens_total:generated": 400, "epd_steps_total": 100}
    return stages.assess(defaultdict(float), reading, seconds=10, concurrency=16)


def test_decode_steps_that_are_a_quarter_full_count_for_a_quarter():
    report = assess(prefill=2, decode=8, pool_busy_seconds_total=18, pool_encoders=6)
    assert report["busy"] == {"language model": 1, "encoders": 0.3}
    assert stages.describe(report) == {
        "Busy": "language model 100% (20% in steps with a prefill), encoders 30%",
        "Encoders": "6 connected; 5 would keep up with the language model on this load",
    }


def test_encoders_that_are_always_busy_are_never_called_enough():
    report = assess(prefill=10, pool_busy_seconds_total=19, pool_encoders=2)
    assert stages.describe(report)["Encoders"] == "2 connected; they are the limit. Use at least 3, and measure again"


@pytest.mark.parametrize("other", ["local_busy_seconds_total", "prefill_busy_seconds_total"])
def test_there_is_no_advice_when_others_have_encoded_too(other):
    assert "balancing_encoders" not in assess(prefill=2, pool_busy_seconds_total=9, **{other: 1})


def test_another_servers_metrics_are_not_read():
    assert stages.read(text_string_to_metric_families("vllm:num_requests_running 1\n")) is None


def test_jobs_that_overlap_are_counted_once_and_idle_time_not_at_all():
    counted = []
    clock = BusyClock(counted.append)
    with mock.patch("time.monotonic", side_effect=[10, 11, 13, 14, 20, 22]):
        with clock.running(), clock.running():
            pass
        with clock.running():
            pass
    assert sum(counted) == 4 + 2


@pytest.mark.parametrize("num_encoders", [0, 1])
def test_a_lone_simulated_request_takes_its_tower_and_its_prefill(num_encoders):
    async def ask():
        async with Deployment(COSTS, num_encoders) as deployment:
            return await deployment.ask(num_units=1)

    trace = run_virtually(ask())
    assert trace.times[0] - trace.sent == pytest.approx(0.35, abs=0.002)


def test_the_advice_is_the_count_beyond_which_encoders_add_nothing():
    reports = {count: run_virtually(simulation.closed_loop(COSTS, count, 1, num_requests=128)) for count in (1, 2, 4)}
    assert [report["advised_encoders"] for report in reports.values()] == [3, 3, 3]
    assert [report["requests_per_s"] for report in reports.values()] == pytest.approx([4, 8, 10], rel=0.1)
