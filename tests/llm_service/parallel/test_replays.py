"""The goldens on two ranks with graphs. GPUs run these through NCCL, even with one card; CPUs through gloo."""

import importlib
from collections import Counter
from dataclasses import asdict

import pytest
import torch
import torch.distributed as dist

from llm_service.engine.options import EngineOptions
from llm_service.engine.running import lanes
from llm_service.engine.running.graphs import DecodeGraphs
from llm_service.engine.warming import warm_and_measure
from llm_service.parallel.layout import ParallelLayout
from tests.llm_service import engines, groups
from tests.paths import MIMO_CHECKPOINT

NCCL = {"disable_custom_all_reduce": True}
EPLB = {"enable_eplb": True, "eplb_config": '{"step_interval": 5, "num_redundant_experts": 2}'}
DBO = {"enable_dbo": True, "dbo_decode_token_threshold": 2, "dbo_prefill_token_threshold": 8}
DP = {"tp": 2, "dp_attention": True}
EVERYTHING = ParallelLayout(**DP, ep=2, all2all_backend="all_to_all", **EPLB, **DBO, **NCCL)
CASES = {
    "tp": ("mimo", ParallelLayout(tp=2, **NCCL)),
    "pp": ("mimo", ParallelLayout(pp=2)),
    "ep-eplb": ("kimi", ParallelLayout(tp=2, ep=2, **EPLB, **NCCL)),
    "dp": ("kimi", ParallelLayout(**DP, **NCCL)),
    "dp-all_to_all-eplb-dbo": ("kimi", EVERYTHING),
}
SHORT = 100  # tokens; ranks that share a card take turns on it, so each step is slow


def serve(engine, golden):
    """Checks the short cases' tokens, and counts what served them."""
    seen, model = Counter(), engine.executor.runner.model
    before = [layer.placement.experts for layer in model.expert_layers]
    wanted = [
        (s, tokens) for s, tokens in zip(golden.submits, golden.expected, strict=True) if len(s.token_ids) < SHORT
    ]
    submits, expected = zip(*wanted, strict=True)
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in ((DecodeGraphs, "replay"), (lanes, "take_turns")):
            call = getattr(owner, name)
            patch.setattr(owner, name, lambda *args, call=call, name=name: seen.update([name]) or call(*args))
        answers = engines.run(engine, submits, golden.embeddings)
    assert tuple(answer.token_ids for answer in answers) == expected and len(answers) > 1
    seen["moved"] = before != [layer.placement.experts for layer in model.expert_layers]
    seen["drafted"] = engine.load().num_guessed
    backend = dist.get_backend(engine.executor._ranks.world.handle)
    assert backend == ("nccl" if model.device.type == "cuda" else "gloo")
    return seen


@pytest.mark.parametrize("name", CASES)
def test_goldens_hold(name):
    family, layout = CASES[name]
    seen = groups.on_every_golden(layout, serve, only=[family], graphs=True)[family]
    assert seen["replay"] > 3
    assert (bool(seen["moved"]), bool(seen["take_turns"])) == (layout.enable_eplb, layout.enable_dbo)


@pytest.fixture
def drafts():
    """Each rank imports this file, and need not import transformers with it."""
    return importlib.import_module("tests.llm_service.drafts")


@pytest.fixture
def eagle3(drafts, tmp_path):
    draft = drafts.Eagle3(tmp_path, 192, 768, eagle_aux_hidden_state_layer_ids=[0, 1, 2])
    return {"speculative": "eagle3", "draft_model": str(draft.folder)}


def test_goldens_hold_with_eagle3(eagle3):
    options = eagle3 | {"num_speculative_tokens": 2}
    seen = groups.on_every_golden(ParallelLayout(tp=2, **NCCL), serve, only=["kimi"], graphs=True, **options)["kimi"]
    assert seen["replay"] > 3 and seen["drafted"] > 10


def record_drafts(engine, golden):
    """Wrong drafts would cost speed and change no answer, so they are compared too."""
    speculator, start, drafted = engine.executor.runner.speculator, engine.executor.start, {}
    engine.scheduler.governor = None

    def start_and_record(plan):
        wait = start(plan)
        for request, chunk in zip(plan.requests, plan.step.chunks, strict=True):
            if chunk.samples:
                last = chunk.start + len(chunk.token_ids) - chunk.num_guesses
                last += int(speculator.shifts[chunk.seat] + speculator.num_accepted[chunk.seat])
                drafted[request.id, last] = speculator.tape[chunk.seat, last + 1 : last + 4].tolist()
        return wait

    engine.executor.start = start_and_record
    if engine.executor._ranks.tp.size > 1:
        assert serve(engine, golden)["replay"] > 6
    else:
        engines.run(engine, [submit for submit in golden.submits if len(submit.token_ids) < SHORT], golden.embeddings)
    return drafted


def check_drafts(layout, name, **options):
    # Steps that hold whole prompts: a draft reads an image's rows only within a step.
    options |= {"only": [name], "max_num_batched_tokens": 512, "num_speculative_tokens": 3}
    alone = groups.on_every_golden(ParallelLayout(), record_drafts, device="cpu", **options)[name]
    together = groups.on_every_golden(layout, record_drafts, graphs=True, **options)[name]
    assert len(alone) > 15
    assert {key: together.get(key) for key in alone} == alone  # planning ahead may also draft past a request's end


def test_data_parallel_ranks_draft_with_mtp_as_one_rank_does(drafts, tmp_path):
    check_drafts(EVERYTHING, "mimo", model=drafts.mimo_with_mtp(tmp_path), speculative="mtp")


def test_data_parallel_ranks_draft_with_eagle3_as_one_rank_does(eagle3):
    check_drafts(EVERYTHING, "kimi", **eagle3)


def test_data_parallel_ranks_chain_qwens_mtp_layer_as_one_rank_does(reference):
    check_drafts(ParallelLayout(**DP, **NCCL), "qwen3.5-tiny", speculative="mtp")


def warm(ranks):
    """A CPU's engine does not warm up by itself. Returns the bytes that this leaves for the cache."""
    options = asdict(ranks.layout)
    runner = engines.start(MIMO_CHECKPOINT, ranks, **options).executor.runner
    torch.cuda.synchronize = lambda: None
    torch.cuda.mem_get_info = lambda: (1 << 30, 2 << 30)
    with torch.inference_mode():
        return warm_and_measure(runner, ranks, EngineOptions(**options))


@pytest.mark.parametrize("name", ["pp", "dp-all_to_all-eplb-dbo"])
def test_every_rank_gets_through_the_warm_up(name):
    first, second = groups.on_ranks(CASES[name][1], warm, device="cpu")
    assert 0 < first == second < 1 << 30
