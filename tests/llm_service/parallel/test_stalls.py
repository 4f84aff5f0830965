import logging
import os
import socket
import time

import torch
import torch.distributed as dist

from llm_service.parallel import stalls
from llm_service.parallel.layout import ParallelLayout
from llm_service.parallel.ranks import join
from tests.llm_service.groups import CONTEXT

LIMIT = 0.5  # seconds


def work_for(seconds):
    for _ in range(round(seconds / 0.1)):
        time.sleep(0.05)
        time.sleep(0.05)


def wait_rightly_and_then_hang(rank, folder):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    logging.basicConfig(filename=folder / f"{rank}.log")
    stalls.BEAT_SECONDS = 0.03
    ranks = join("cpu", f"file://{folder}/rendezvous", ParallelLayout(tp=2))
    watch = stalls.StallWatch(LIMIT)
    watch.start()
    if rank:  # as if it compiled
        work_for(3 * LIMIT)
    ranks.tp.sum(torch.zeros(1))
    for _ in range(30 * (rank == 0)):  # as if no request came
        watch.note_turn()
        time.sleep(LIMIT / 10)
    ranks.tp.sum(torch.zeros(1))
    logging.error("Still here.")
    dist.all_reduce(torch.zeros(1), group=ranks.tp.handle if rank else None)


def test_ranks_end_when_all_wait_and_only_then(tmp_path):
    processes = [CONTEXT.Process(target=wait_rightly_and_then_hang, args=(n, tmp_path), daemon=True) for n in range(2)]
    for process in processes:
        process.start()
    for rank, process in enumerate(processes):
        process.join(60)
        assert process.exitcode == 1
        before, _, after = (tmp_path / f"{rank}.log").read_text().partition("a collective has hung")
        assert "Still here." in before and "in all_reduce" in after
