"""Runs a function on a group of ranks, without the front. Processes are forked from one that has imported torch."""

import faulthandler
import multiprocessing
import os
import socket
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass

import msgspec
import pytest
import torch

from llm_service.parallel.ranks import join
from protocol.generation import Sampling, Submit
from tests import goldens
from tests.llm_service import engines, recording
from tests.llm_service.models.encoded import embeddings_of, encode_cases
from tests.paths import REFERENCE

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([__name__])
# Steps of 61 tokens and pages of 8 end inside images and windows.
SMALL = {"block_size": 8, "max_num_batched_tokens": 61, "max_num_seqs": 8}
# With a host id each, ranks that share a GPU use real NCCL, over loopback.
ON_ONE_CARD = {
    "NCCL_SOCKET_IFNAME": socket.if_indextoname(1),
    "NCCL_IB_DISABLE": "1",
    "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
}
HUNG_AFTER_SECONDS = float(os.environ.get("EPD_TEST_HUNG_AFTER", 280))  # then a rank prints its stacks and exits


@dataclass
class Golden:
    name: str
    folder: object
    submits: list
    expected: list
    embeddings: dict

    def changed(self, **changes):
        return [msgspec.structs.replace(submit, **changes) for submit in self.submits]


def every_golden(only=None):
    """The Qwen goldens, whose towers must run first, come only if they are named."""
    for family, folder in goldens.CHECKPOINTS.items():
        if only is None or family in only:
            cases, embeddings = goldens.cases(family), {}
            submits = [engines.golden_submit(family, case, Sampling(8), embeddings) for case in cases]
            yield Golden(family, folder, submits, [case.token_ids for case in cases], embeddings)
    for name in goldens.TEXT_GOLDENS if REFERENCE else ():
        if only is None or name in only:
            cases, _ = goldens.text_cases(folder := REFERENCE / "golden" / name)
            submits = [Submit(case["name"], case["prompt_token_ids"], [], Sampling(16)) for case in cases]
            yield Golden(name, folder, submits, [case["greedy_token_ids"] for case in cases], {})
    for name in goldens.QWEN_GOLDENS if REFERENCE else ():
        if only and name in only:
            cases = encode_cases(folder := REFERENCE / "golden" / name, torch.device("cpu"))
            submits = [encoded.submit(Sampling(8)) for encoded in cases]
            yield Golden(name, folder, submits, [encoded.case.token_ids for encoded in cases], embeddings_of(cases))


def on_ranks(layout, function, *arguments, device="auto"):
    """`function(ranks, *arguments)` in a new process for each rank. Their results, in order."""
    size = layout.num_ranks
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(size, CONTEXT, max_tasks_per_child=1) as pool:
        jobs = [pool.submit(_rank, rank, folder, device, layout, function, arguments) for rank in range(size)]
        return [job.result() for job in jobs]


def on_every_golden(layout, lead, *arguments, only=None, graphs=False, model=None, device="auto", **options):
    """`lead(engine, golden, *arguments)` on rank 0 of an engine for each golden. Its results, by the golden's name.

    With `graphs`, CPUs replay graphs as GPUs do by themselves. `model` takes the place of the golden's folder.
    """
    options = SMALL | asdict(layout) | options
    return on_ranks(layout, _serve_goldens, lead, arguments, only, graphs, model, options, device=device)[0]


def _rank(rank, folder, device, layout, function, arguments):
    size = layout.num_ranks
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ |= {name: str(value) for name, value in place.items()}
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    if 0 < torch.cuda.device_count() < size:
        os.environ |= ON_ONE_CARD | {"NCCL_HOSTID": f"rank-{rank}"}
    torch.set_num_threads(1)
    faulthandler.dump_traceback_later(HUNG_AFTER_SECONDS, exit=True)
    try:
        return function(join(device, f"file://{folder}/rendezvous", layout), *arguments)
    except BaseException:
        traceback.print_exc()  # the test may see only that another rank lost its connection
        raise


def _serve_goldens(ranks, lead, arguments, only, graphs, model, options):
    if graphs and ranks.device.type == "cpu":
        recording.install(pytest.MonkeyPatch())
    results = {}
    for golden in every_golden(only):
        engine = engines.start(model or golden.folder, ranks, **options)
        if ranks.control.rank:
            engine.executor.follow()
        else:
            results[golden.name] = lead(engine, golden, *arguments)
            engine.executor.announce("stop")
    return results
