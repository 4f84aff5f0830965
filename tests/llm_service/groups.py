"""Runs a function on a group of ranks, without the front. Processes are forked from one that has imported torch."""

import multiprocessing
import os
import socket
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass

import msgspec
import torch

from llm_service.parallel.ranks import join
from protocol.generation import Sampling, Submit
from tests import goldens
from tests.llm_service import engines
from tests.paths import REFERENCE

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([__name__])
# Steps of 61 tokens and pages of 8 end inside images and windows.
SMALL = {"block_size": 8, "max_num_batched_tokens": 61, "max_num_seqs": 8}


@dataclass
class Golden:
    name: str
    folder: object
    submits: list
    expected: list
    embeddings: dict

    def changed(self, **changes):
        return [msgspec.structs.replace(submit, **changes) for submit in self.submits]


def every_golden():
    for family, folder in goldens.CHECKPOINTS.items():
        cases, embeddings = goldens.cases(family), {}
        submits = [engines.golden_submit(family, case, Sampling(8), embeddings) for case in cases]
        yield Golden(family, folder, submits, [case.token_ids for case in cases], embeddings)
    for name in goldens.TEXT_GOLDENS if REFERENCE else ():
        cases, _ = goldens.text_cases(folder := REFERENCE / "golden" / name)
        submits = [Submit(case["name"], case["prompt_token_ids"], [], Sampling(16)) for case in cases]
        yield Golden(name, folder, submits, [case["greedy_token_ids"] for case in cases], {})


def on_every_golden(layout, lead, *arguments, only=None, **options):
    """`lead(engine, golden, *arguments)` on rank 0 of an engine for each golden. Its results, by the golden's name."""
    size = layout.num_ranks
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(size, CONTEXT, max_tasks_per_child=1) as pool:
        jobs = [pool.submit(_rank, rank, folder, layout, lead, arguments, only, options) for rank in range(size)]
        return [job.result() for job in jobs][0]  # noqa: RUF015 - every rank's error is wanted


def _rank(rank, folder, layout, lead, arguments, only, options):
    size = layout.num_ranks
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ |= {name: str(value) for name, value in place.items()}
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    torch.set_num_threads(1)
    ranks, results = join("auto", f"file://{folder}/rendezvous", layout), {}
    for golden in every_golden():
        if only and golden.name not in only:
            continue
        engine = engines.start(golden.folder, ranks, **SMALL | asdict(layout) | options)
        if rank:
            engine.executor.follow()
        else:
            results[golden.name] = lead(engine, golden, *arguments)
            engine.executor.announce("stop")
    return results
