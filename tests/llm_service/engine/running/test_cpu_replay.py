import json

import pytest
import torch

from llm_service.engine.build import build_engine
from llm_service.engine.options import EngineOptions
from llm_service.engine.running.cpu_replay import CpuReplay
from llm_service.parallel.ranks import Ranks
from modeling.kernels import activation, matmul, norm, paged
from modeling.kernels.cpu import compiled, threads
from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from protocol.generation import Sampling, Submit
from tests import goldens
from tests.llm_service import engines
from tests.paths import MIMO_CHECKPOINT, SMOLVLM

pytestmark = pytest.mark.skipif(not threads.HAS_THREADS, reason="torch has no GNU OpenMP here")
CPU = torch.device("cpu")
SMALL = {"text_config": {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 3}}


@pytest.fixture
def install(monkeypatch):
    """Gives an engine the compiled loops, on two threads, and counts its replays."""
    kernels = activation.silu_gate, matmul.packed_matmul, norm.rms_norm, norm.add_rms_norm
    for kernel in (*kernels, paged.rotate_and_store, paged.paged_attention):
        monkeypatch.setattr(kernel, "compiled", None)  # so that it is restored
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    replays = []
    replay = threads.Recording.replay
    monkeypatch.setattr(threads.Recording, "replay", lambda self: replays.append(replay(self)))

    def install(engine):
        compiled.install(torch.float32, int8=False)
        runner = engine.executor.runner
        runner.run_layers = CpuReplay(runner.model)
        return replays

    return install


def test_replayed_steps_equal_torch_s_as_requests_leave_and_pages_grow(install):
    model = ModelOptions(SMOLVLM, dtype="float32", load_format="dummy", hf_overrides=json.dumps(SMALL))
    options = EngineOptions(max_num_seqs=4, block_size=4, kv_cache_memory_bytes=8 << 20)
    engine = build_engine(Checkpoint(model), options, Ranks(CPU)).engine

    def logprobs():
        submits = [Submit(str(n), [n, n + 1, n + 2], [], Sampling(n, logprobs=0)) for n in (5, 9, 30)]
        return [logprob.value for answer in engines.run(engine, submits) for logprob in answer.logprobs]

    expected = logprobs()
    replays = install(engine)
    assert logprobs() == pytest.approx(expected, abs=1e-4)
    assert len(replays) > 20


def test_a_model_that_needs_torch_is_never_replayed(install):
    engine = engines.start(MIMO_CHECKPOINT, CPU)
    replays = install(engine)
    case = goldens.cases("mimo")[0]
    embeddings = {}
    submit = engines.golden_submit("mimo", case, Sampling(8, logprobs=0), embeddings)
    [answer] = engines.run(engine, [submit], embeddings)
    assert [logprob.value for logprob in answer.logprobs] == pytest.approx(case.logprobs, abs=1e-3)
    assert not replays
