"""What only a GPU can show. Two ranks use real NCCL, even on one card."""

import logging
from concurrent.futures.process import BrokenProcessPool

import pytest
import torch

from llm_service.parallel.layout import ParallelLayout
from llm_service.parallel.stalls import StallWatch
from tests.llm_service import engines, groups
from tests.llm_service.parallel.test_replays import NCCL, serve

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def first_answer_is_right(engine, golden):
    assert not engine.executor._ranks.uses_gloo
    return engines.run(engine, golden.submits[:1], golden.embeddings)[0].token_ids == golden.expected[0]


@pytest.mark.parametrize("start", range(10))
def test_a_pipeline_starts_every_time(start):
    """In new processes, which have yet to load their kernels."""
    assert groups.on_every_golden(ParallelLayout(pp=2), first_answer_is_right, only=["mimo"]) == {"mimo": True}


def replay_alone(ranks, folder):
    logging.basicConfig(filename=folder / f"{ranks.tp.rank}.log")
    ranks.warm_up()
    x = torch.ones(8, device=ranks.device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        ranks.tp.sum(x)
    graph.replay()
    logging.error("The sum is %d.", x[0].item())
    StallWatch(seconds=5).start()
    if ranks.tp.rank == 0:
        graph.replay()
    torch.cuda.synchronize()
    ranks.collect(None, None)


def test_a_collective_that_hangs_inside_a_graph_ends_the_ranks(tmp_path):
    with pytest.raises(BrokenProcessPool):
        groups.on_ranks(ParallelLayout(tp=2, **NCCL), replay_alone, tmp_path)
    log = (tmp_path / "0.log").read_text()
    assert "The sum is 2." in log and "a collective has hung" in log and "in synchronize" in log


def serve_through_symmetric_memory(engine, golden):
    assert engine.executor._ranks.tp.symmetric_sum, "it failed its check against NCCL"
    return serve(engine, golden)


def test_goldens_hold_through_symmetric_memory():
    assert groups.on_every_golden(ParallelLayout(tp=2), serve_through_symmetric_memory, only=["mimo"])["mimo"]["replay"]
