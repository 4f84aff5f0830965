"""What a GPU user runs: graphs for decode and mixed steps, and planning ahead."""

import pytest

from protocol.generation import Sampling, Submit
from tests import goldens
from tests.llm_service import engines, groups
from tests.llm_service.models.made import make, prompt_of
from tests.llm_service.recording import Recorder


@pytest.mark.parametrize("family", goldens.CHECKPOINTS)
def test_goldens_hold_with_graphs(family, device, graphs_on_cpu):
    engine, embeddings = engines.start(goldens.CHECKPOINTS[family], device, **groups.SMALL), {}
    cases, replays_before = goldens.cases(family), Recorder.num_replays
    submits = [engines.golden_submit(family, case, Sampling(8, logprobs=0), embeddings) for case in cases]
    for case, answer in zip(cases, engines.run(engine, submits, embeddings), strict=True):
        assert answer.token_ids == case.token_ids
        assert [logprob.value for logprob in answer.logprobs] == pytest.approx(case.logprobs, abs=1e-3)
    assert engine.plan_ahead
    assert device.type == "cuda" or Recorder.num_replays - replays_before > engine.num_steps


@pytest.mark.parametrize("name", ["m2", "text01"])
def test_graphs_change_no_token_of_a_minimax(name, tmp_path, device, graphs_on_cpu):
    folder = make(name, tmp_path).folder
    submits = [Submit(str(length), prompt_of(length), [], Sampling(6)) for length in (1, 33, 70)]
    eager, replayed = (engines.start(folder, device, enforce_eager=flag, **groups.SMALL) for flag in (True, False))
    assert [a.token_ids for a in engines.run(replayed, submits)] == [a.token_ids for a in engines.run(eager, submits)]
