import pytest
import torch

from llm_service.models.load import load_decoder
from llm_service.models.narrowing import gather_weights, narrow_weights
from llm_service.parallel.ranks import Ranks
from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from protocol.generation import Sampling
from tests import goldens
from tests.llm_service import engines
from tests.llm_service.models.encoded import embeddings_of, encode_cases
from tests.paths import KIMI

SIXTEEN_BITS = (torch.bfloat16, torch.float16)


@pytest.fixture
def model():
    return load_decoder(Checkpoint(ModelOptions(str(KIMI))), Ranks(torch.device("cpu")), torch.float32)


def test_a_narrowed_model_computes_the_same_in_float32(model):
    token_ids = torch.arange(20)
    x = model.embedding.embed(token_ids)
    expected = model.head.logits(x), model.blocks[0].attention.out.matrix.data.clone()
    assert narrow_weights(model, SIXTEEN_BITS) == {torch.bfloat16}
    out = model.blocks[0].attention.out
    assert out.matrix.data.dtype == model.head.rows.dtype == torch.bfloat16
    torch.testing.assert_close(model.embedding.embed(token_ids), x, rtol=0, atol=0)
    torch.testing.assert_close(model.head.logits(x), expected[0])
    torch.testing.assert_close(out(torch.eye(out.matrix.num_inputs)).T, expected[1], rtol=0, atol=0)


@pytest.mark.parametrize(("value", "held"), [(1 + 2**-10, torch.float16), (1 + 2**-20, torch.float32)])
def test_one_value_that_would_change_keeps_a_matrix_wider(model, value, held):
    model.head.rows.fill_(0.5)[-1, -1] = value
    narrow_weights(model, SIXTEEN_BITS)
    assert (model.head.rows.dtype, model.head.rows[-1, -1].item()) == (held, value)


def start_narrowed(checkpoint):
    engine = engines.start(checkpoint, torch.device("cpu"))
    assert narrow_weights(engine.executor.runner.model, SIXTEEN_BITS)
    gather_weights(engine.executor.runner.model)
    return engine


@pytest.mark.parametrize("family", goldens.CHECKPOINTS)
def test_a_narrowed_model_matches_its_golden(family):
    embeddings = {}
    cases = goldens.cases(family)
    submits = [engines.golden_submit(family, case, Sampling(8, logprobs=0), embeddings) for case in cases]
    answers = engines.run(start_narrowed(goldens.CHECKPOINTS[family]), submits, embeddings)
    for case, answer in zip(cases, answers, strict=True):
        assert [logprob.value for logprob in answer.logprobs] == pytest.approx(case.logprobs, abs=1e-3)


@pytest.mark.parametrize("name", goldens.QWEN_GOLDENS)
def test_a_narrowed_qwen_matches_its_golden(reference, name):
    folder = reference / "golden" / name
    cases = encode_cases(folder, torch.device("cpu"))
    submits = [encoded.submit(Sampling(8, logprobs=0)) for encoded in cases]
    for encoded, answer in zip(cases, engines.run(start_narrowed(folder), submits, embeddings_of(cases)), strict=True):
        assert [logprob.value for logprob in answer.logprobs] == pytest.approx(encoded.case.logprobs, abs=1e-3)
