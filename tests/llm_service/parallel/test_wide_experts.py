"""All-to-all dispatch, the balancer and two-batch overlap."""

from dataclasses import asdict, replace

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from llm_service.engine.running import lanes
from llm_service.models.load import check_layout
from llm_service.parallel import placement
from llm_service.parallel.balance import imbalance, rebalance
from llm_service.parallel.balancer import Balancer
from llm_service.parallel.group import Group
from llm_service.parallel.layout import EplbConfig, ParallelLayout
from llm_service.parallel.overlap import give_way, take_turns
from llm_service.parallel.placement import Placement
from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from protocol.errors import SetupError
from tests.goldens import TEXT_GOLDENS
from tests.llm_service import engines, groups, recording
from tests.llm_service.parallel.test_replays import DBO, DP, EPLB, EVERYTHING
from tests.paths import KIMI

CPU = torch.device("cpu")
ALL_TO_ALL = {"dp_attention": True, "all2all_backend": "all_to_all"}


def serve(engine, golden):
    """Checks the tokens. Returns each step's choices of experts, and how many steps were halved."""
    start, runner, chosen, halved = engine.executor.start, engine.executor.runner, [], []

    def watch(plan):
        wait = start(plan)
        if plan.step.chunks and runner.model.expert_layers:
            assert len(runner.chosen) == sum(len(chunk.token_ids) for chunk in plan.step.chunks)
            chosen.append(runner.chosen.sort().values.tolist())
        return wait

    engine.executor.start = watch
    lanes.take_turns = lambda tasks: halved.append(1) or take_turns(tasks)
    assert [answer.token_ids for answer in engines.run(engine, golden.submits, golden.embeddings)] == golden.expected
    return chosen, len(halved)


def test_every_way_of_dispatch_reports_the_same_choices():
    """The first way's steps are below the default thresholds."""
    layouts = ParallelLayout(**DP, enable_dbo=True), ParallelLayout(**DP, **DBO), EVERYTHING
    whole, *halved = (groups.on_every_golden(way, serve, only=["mimo"], enforce_eager=True)["mimo"] for way in layouts)
    assert whole[1] == 0
    for chosen, num_halved in halved:
        assert chosen == whole[0] and num_halved > len(chosen) / 2


@pytest.mark.usefixtures("reports_absent_goldens")
def test_the_text_goldens_hold_with_every_flag():
    seen = groups.on_every_golden(EVERYTHING, serve, only=list(TEXT_GOLDENS), enforce_eager=True)
    assert all(chosen and num_halved for chosen, num_halved in seen.values())


def test_every_flag_holds_in_a_pipeline():
    assert groups.on_every_golden(replace(EVERYTHING, pp=2), serve, only=["kimi"])["kimi"][1]


def crowd_one_rank(ranks):
    """Every request goes to the first rank, whose graphs hold four."""
    lanes._LEAST_ROOM = 1
    recording.install(pytest.MonkeyPatch())
    (golden,) = groups.every_golden(["kimi"])
    engine = engines.start(golden.folder, ranks, **groups.SMALL | asdict(ranks.layout))
    if ranks.control.rank:
        return engine.executor.follow()
    engine.scheduler.caches[1:] = []
    submits = [msgspec.structs.replace(golden.submits[0], request_id=str(index)) for index in range(5)]
    replays = []
    for count in (5, 4):
        before = recording.Recorder.num_replays
        answers = engines.run(engine, submits[:count], golden.embeddings)
        assert [answer.token_ids for answer in answers] == golden.expected[:1] * count
        replays.append(recording.Recorder.num_replays - before)
    engine.executor.announce("stop")
    return replays


def test_a_rank_with_far_more_than_its_share_runs_without_a_graph():
    crowded, fitting = groups.on_ranks(ParallelLayout(tp=4, dp_attention=True), crowd_one_rank, device="cpu")[0]
    assert crowded < fitting - 2


def test_halves_carry_recurrent_state_and_rotary_positions(reference):
    names = ["qwen3.5-tiny", "qwen3-vl-tiny"]
    seen = groups.on_every_golden(ParallelLayout(**DP, **DBO), serve, only=names, enforce_eager=True)
    assert all(seen[name][1] for name in names)


def test_experts_that_are_cut_between_ranks_are_reached_and_moved():
    layout = ParallelLayout(tp=4, ep=2, **ALL_TO_ALL, **EPLB)
    assert groups.on_every_golden(layout, serve, only=["kimi"], max_num_batched_tokens=256)["kimi"][0]


def test_tasks_take_turns():
    events = []

    def task(name, count):
        for step in range(count):
            events.append(f"{name}{step}")
            give_way()
        return name

    assert take_turns([lambda: task("a", 3), lambda: task("b", 2)]) == ["a", "b"]
    assert events == ["a0", "b0", "a1", "b1", "a2"]


class Numbered:
    """A layer whose weights are their expert's number."""

    def __init__(self, group, num_experts, num_redundant):
        self.placement = Placement(num_experts, group, num_redundant, CPU)
        self.weights = torch.tensor(self.placement.own_experts)[:, None, None] + torch.arange(35.0).view(5, 7) / 64

    def expert_tensors(self):
        return [self.weights]


def follow_shifting_loads(ranks):
    placement._MOVED_AT_ONCE = 500
    layers = [Numbered(ranks.tp, 32, 8) for _ in range(3)]
    counts, generator, ratios = torch.zeros(3, 32, dtype=torch.int64), torch.Generator().manual_seed(0), []
    balancer = Balancer(layers, counts, ranks.tp, EplbConfig(step_interval=8, window_size=4))

    def step(popularity, num_tokens=1000):
        chosen = [torch.multinomial(weights.expand(num_tokens, -1), 2, generator=generator) for weights in popularity]
        for layer, row, experts in zip(layers, counts, chosen, strict=True):
            row += experts.flatten().bincount(minlength=32)
            slots = layer.placement.slots(experts)
            assert torch.equal(torch.tensor(layer.placement.experts)[slots], experts)
        balancer.after_step()
        loads = [layer.placement.slots(experts).flatten() // 10 for layer, experts in zip(layers, chosen, strict=True)]
        return max(load.bincount().max().item() / (num_tokens / 2) for load in loads)

    for _ in range(3):
        popularity = (1.5 * torch.randn(3, 32, generator=generator)).exp()
        seen = [step(popularity) for _ in range(11)]
        ratios.append((seen[0], step(popularity, 20_000)))  # enough tokens for chance to matter little
        for _ in range(4):
            step(popularity)
        for layer in layers:
            own = torch.tensor(layer.placement.own_experts)
            assert torch.equal(layer.weights, own[:, None, None] + torch.arange(35.0).view(5, 7) / 64)
    return ratios


def test_the_balancer_follows_skewed_loads_with_the_right_weights():
    for before, after in groups.on_ranks(ParallelLayout(tp=4), follow_shifting_loads, device="cpu")[0]:
        assert before > 1.3 and after < 1.1


@pytest.mark.parametrize(("num_experts", "num_sets"), [(256, 8), (256, 32), (384, 32)])
def test_published_sizes_come_within_a_tenth_of_the_mean(num_experts, num_sets):
    random, experts = np.random.default_rng(0), Placement(num_experts, Group(0, num_sets), 32, CPU).experts
    for _ in range(5):
        loads = (1000 * random.lognormal(0, 1, num_experts)).astype(int)
        experts = rebalance(experts, loads, num_sets)
        assert imbalance(experts, loads, num_sets) < 1.1
        assert rebalance(experts, loads, num_sets) == experts


@given(st.lists(st.integers(0, 10**6), min_size=12, max_size=12), st.sampled_from([2, 3, 12]), st.integers(0, 4))
def test_a_plan_keeps_every_expert_and_is_never_worse(loads, num_sets, spare_each):
    before = Placement(12, Group(0, num_sets), spare_each * num_sets, CPU).experts
    after = rebalance(before, np.array(loads), num_sets)
    assert len(after) == len(before) and set(after) == set(range(12))
    assert imbalance(after, np.array(loads), num_sets) <= imbalance(before, np.array(loads), num_sets)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dp_attention": True, "ep": 1, "all2all_backend": "all_to_all"}, "needs --dp-attention and an --ep above 1"),
        ({"all2all_backend": "all_to_all"}, "needs --dp-attention"),
        ({"enable_dbo": True}, "--enable-dbo needs --dp-attention"),
        ({"enable_eplb": True, "ep": 1}, "--enable-eplb needs an --ep above 1"),
        ({"eplb_config": "{}"}, "needs --enable-eplb"),
        ({"enable_eplb": True, "eplb_config": "{step_interval: 5}"}, "must be a JSON object"),
        ({"enable_eplb": True, "eplb_config": '{"interval": 5}'}, "unknown field `interval`"),
        ({"enable_eplb": True, "eplb_config": '{"step_interval": 0}'}, ">= 1.*step_interval"),
        ({"enable_eplb": True, "eplb_config": '{"num_redundant_experts": 3}'}, "a multiple of --ep 2"),
        ({"enable_eplb": True, "eplb_config": '{"num_redundant_experts": 14}'}, "at most 12"),
    ],
)
def test_what_cannot_work_is_refused(options, reason):
    with pytest.raises(SetupError, match=reason):
        check_layout(Checkpoint(ModelOptions(str(KIMI))), ParallelLayout(**{"tp": 2, "ep": 2} | options))
