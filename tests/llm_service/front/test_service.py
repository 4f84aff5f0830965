"""The service and its watchdog over an engine that the test plays."""

import asyncio
import os
import subprocess
import sys
import tempfile
from contextlib import aclosing, closing
from unittest.mock import Mock

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from llm_service.engine.launch import EngineProcesses
from llm_service.engine.options import EngineOptions
from llm_service.front import generation, watchdog
from llm_service.front.service import LanguageService
from llm_service.front.tally import Tally
from llm_service.stage import Stage
from modeling.options import ModelOptions
from processors.layout import Prompt
from protocol.errors import Expired, Overloaded, SetupError, Unavailable
from protocol.generation import Abort, Load, Logprob, Output, Pause, Ready, Report, Sampling
from tests.stand_ins import in_loop, until


class Rig:
    def __init__(self, **options):
        self.sent, self.registry, self.tally = [], CollectorRegistry(), Tally()
        self.service = LanguageService(
            Mock(), Mock(), Mock(), EngineOptions(**options), Ready(9999, 9), self.sent.append, Mock(), self.registry
        )
        self.metric = self.registry.get_sample_value

    async def begin(self, prompt=None, **keywords):
        """A generation whose first token has been read."""
        outputs = self.service.generate("a", prompt or Prompt([1]), Sampling(9000), self.tally, **keywords)
        asyncio.get_running_loop().call_soon(self.step)
        await anext(outputs)
        return outputs

    def step(self, count=1):
        for _ in range(count):
            self.service.on_report(Report([Output("a", [5])], [], Load()))


@in_loop
async def test_priority_and_rotary_positions_reach_the_engine():
    rig = Rig()
    async with aclosing(await rig.begin(Prompt([1], rotary_positions=bytes(12)), priority=-3)):
        assert (rig.sent[0].priority, rig.sent[0].rotary_positions) == (-3, bytes(12))


@pytest.mark.parametrize(("finish_reason", "outcome"), [("stop", "stop"), (None, "aborted")])
@in_loop
async def test_an_answer_that_its_reader_ends_at_a_stop_string_is_not_aborted(finish_reason, outcome):
    rig = Rig()
    async with aclosing(await rig.begin()):
        rig.tally.finish_reason = finish_reason
    assert rig.metric("epd_requests_total", {"outcome": outcome}) == 1
    assert rig.sent[-1] == Abort("a")


@in_loop
async def test_an_unread_answer_is_paused_until_it_is_read(monkeypatch):
    monkeypatch.setattr(generation, "MAX_UNREAD_OUTPUTS", 20)
    rig = Rig()
    async with aclosing(await rig.begin()) as outputs:
        rig.step(19)
        assert rig.sent[1:] == []
        rig.step(3)
        assert rig.sent[1:] == [Pause("a", True)]
        assert (await anext(outputs)).token_ids == [5] * 22
        rig.step(19)
        assert rig.sent[1:] == [Pause("a", True), Pause("a", False)]


@in_loop
async def test_outputs_that_wait_are_read_as_one():
    rig = Rig()
    async with aclosing(await rig.begin()) as outputs:
        scores = [Logprob(-1.0, []), Logprob(-2.0, [])]
        steps = [Output("a", [6], scores[:1]), Output("a", [7], scores[1:], finish_reason="stop")]
        rig.service.on_report(Report(steps, [], Load()))
        assert [output async for output in outputs] == [Output("a", [6, 7], scores, finish_reason="stop")]
    assert rig.metric("epd_tokens_total", {"kind": "generated"}) == 3


@in_loop
async def test_an_answer_that_stays_unread_is_ended(monkeypatch):
    monkeypatch.setattr(generation, "MAX_UNREAD_SECONDS", 0.05)
    rig = Rig()
    outputs = await rig.begin()
    rig.step(generation.MAX_UNREAD_OUTPUTS)
    await until(lambda: rig.sent[1:] == [Pause("a", True), Abort("a")])
    with pytest.raises(Expired, match="not read"):
        await anext(outputs)


@in_loop
async def test_the_choices_of_one_request_do_not_refuse_an_admitted_other():
    rig = Rig(max_queued_requests=1)
    many = rig.service.generate("many", Prompt([1]), Sampling(1), Tally())
    running = asyncio.create_task(anext(many))
    await asyncio.sleep(0)
    with pytest.raises(Overloaded):
        await rig.begin()
    async with rig.service.admission.admit("a"), aclosing(await rig.begin()):
        running.cancel()


@in_loop
async def test_the_histograms_resolve_a_p99_and_the_gateway_finds_its_gauges(monkeypatch):
    clock = Mock(return_value=100.0)
    monkeypatch.setattr(generation, "time", Mock(perf_counter=clock))
    rig = Rig()
    rig.tally.timings_ms["plan"] = 45
    async with aclosing(await rig.begin()):
        for gap in [0.011] * 98 + [0.07, 0.09]:
            clock.return_value += gap
            rig.step()

    def counts(name, *bounds):
        return [rig.metric(f"epd_{name}_seconds_bucket", {"le": bound}) for bound in bounds]

    assert counts("time_to_first_token", "0.04", "0.05") == [0, 1]
    assert counts("inter_token_latency", "0.01", "0.0125", "0.063", "0.08", "0.1") == [0, 98, 98, 99, 100]
    rig.service.on_report(Report([], [], Load(num_running=2, num_waiting=3, num_pages=8, num_pages_in_use=2)))
    assert {"vllm:num_requests_running 2.0", "vllm:num_requests_waiting 3.0", "vllm:kv_cache_usage_perc 0.25"} <= set(
        generate_latest(rig.registry).decode().splitlines()
    )


@pytest.mark.parametrize(
    ("program", "reason"), [("while True: pass", "--step-timeout"), ("input()", "frozen")], ids=["spins", "blocks"]
)
@in_loop
async def test_an_engine_that_finishes_no_step_fails_health_and_then_ends_the_stage(program, reason, monkeypatch):
    monkeypatch.setattr(watchdog, "BEAT_SECONDS", 0.02)
    if "pass" in program:  # however little of a busy machine it gets
        monkeypatch.setattr(watchdog, "IDLE_CPU_SHARE", 0)
    rig = Rig(step_timeout=0.2 if "pass" in program else 60)
    service, drained = rig.service, asyncio.Event()
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE) as rank:
        try:
            stage = Stage(service, Mock(), Mock(pids=[rank.pid], listen=lambda _: asyncio.Future()), None)
            status = asyncio.create_task(stage.supervise(drained.wait(), drained.set))
            with pytest.raises(Unavailable, match=reason):
                async with service.admission.admit("running"):
                    await asyncio.sleep(30)
            assert reason in service.why_not_healthy()
            rig.step()
            await until(lambda: service.why_not_healthy() is None)
            assert await asyncio.wait_for(status, 30) == os.EX_TEMPFAIL and reason in service.why_not_healthy()
        finally:
            rank.kill()


def test_an_unwritable_temporary_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(SetupError, match="TMPDIR"):
        EngineProcesses(2)


@in_loop
async def test_the_reason_of_a_rank_that_fails_before_the_front_is_ready_is_kept(tmp_path):
    model = ModelOptions(str(tmp_path / "absent"), device="cpu")
    with closing(EngineProcesses(1)) as ranks:
        ranks.load(model, EngineOptions())
        os.waitid(os.P_PID, ranks.pids[0], os.WEXITED | os.WNOWAIT)
        with pytest.raises(SetupError, match="No model found"):
            await ranks.start(model, EngineOptions())
