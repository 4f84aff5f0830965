"""Every golden gives its tokens however the model is cut."""

import pytest

from llm_service.engine.options import EngineOptions
from llm_service.models.load import check_layout
from llm_service.parallel.layout import ParallelLayout
from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from protocol.errors import SetupError
from protocol.generation import Sampling
from tests.llm_service import engines, groups
from tests.paths import KIMI

LAYOUTS = {
    "pp2": ParallelLayout(pp=2),
    "ep2": ParallelLayout(tp=2, ep=2),
    "dp2": ParallelLayout(tp=2, dp_attention=True),
    "tp2-pp2": ParallelLayout(tp=2, pp=2),
    "dp2-ep2-pp2": ParallelLayout(tp=2, pp=2, ep=2, dp_attention=True),
    "tp4-ep2": ParallelLayout(tp=4, ep=2),
}
IN_THE_REPOSITORY = ("mimo", "kimi")


def serve(engine, golden):
    """Checks the tokens, and returns what else was seen."""
    start, in_flight, lanes, counted = engine.executor.start, [], set(), []

    def watch(plan):
        in_flight.append(len(engine._in_flight) + 1)
        lanes.update(chunk.lane for chunk in plan.step.chunks)
        counted.append(sum(len(chunk.token_ids) for chunk in plan.step.chunks))
        return start(plan)

    engine.executor.start = watch
    assert [answer.token_ids for answer in engines.run(engine, golden.submits, golden.embeddings)] == golden.expected
    expert_tokens, num_tokens = engine.report([], []).expert_tokens, sum(counted)
    (hit,) = engines.run(engine, golden.submits[-1:], golden.embeddings)
    assert hit.token_ids == golden.expected[-1] and hit.progress.num_cached_tokens > 0
    assert engine.load().num_pages_in_use == 0
    return max(in_flight), lanes, sum(expert_tokens) / num_tokens


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.usefixtures("reports_absent_goldens")
def test_every_golden_gives_its_tokens(name):
    layout = LAYOUTS[name]
    seen = groups.on_every_golden(layout, serve, only=IN_THE_REPOSITORY if name in ("dp2-ep2-pp2", "tp4-ep2") else None)
    for most_in_flight, lanes, _ in seen.values():
        assert most_in_flight >= layout.pp and lanes == set(range(layout.num_lanes))
    text = Checkpoint(ModelOptions(str(KIMI))).config["text_config"]
    assert seen["kimi"][2] == (text["num_hidden_layers"] - text["first_k_dense_replace"]) * text["num_experts_per_tok"]


def tokens_are_right(engine, golden):
    return [answer.token_ids for answer in engines.run(engine, golden.submits, golden.embeddings)] == golden.expected


def test_deepstack_rows_reach_a_later_stage(reference):
    """Its first stage has two layers, and the tower gives rows for three."""
    name = "qwen3-vl-tiny"
    assert groups.on_every_golden(ParallelLayout(pp=2), tokens_are_right, only=[name]) == {name: True}


def score_and_penalise(engine, golden):
    submits = golden.changed(sampling=Sampling(6, temperature=1, seed=3, frequency_penalty=1, prompt_logprobs=0))[:3]
    answers = engines.run(engine, submits, golden.embeddings)
    return [token for a in answers for token in a.token_ids], [
        p.value for a in answers for p in a.progress.prompt_logprobs
    ]


def test_a_pipeline_of_three_scores_and_samples_as_one_rank_does():
    one, three = (groups.on_every_golden(ParallelLayout(pp=pp), score_and_penalise, only=["mimo"]) for pp in (1, 3))
    assert three["mimo"][0] == one["mimo"][0]
    assert three["mimo"][1] == pytest.approx(one["mimo"][1], abs=1e-3) and len(one["mimo"][1]) > 61


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"ep": 2}, "--ep 2 must divide --tp 1"),
        ({"tp": 5, "ep": 5}, "--ep 5 does not divide this model's"),
        ({"pp": 99}, "--pp 99 is more than this model's"),
        ({"pp": 2, "speculative": "mtp"}, "not with --pp"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(options, reason):
    with pytest.raises(SetupError, match=reason):
        check_layout(Checkpoint(ModelOptions(str(KIMI))), EngineOptions(**options))
