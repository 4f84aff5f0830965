"""The heartbeat between hosts. A lost host closes no connection, so the others would wait for it in a collective."""

import logging
import os
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist

log = logging.getLogger(__name__)

BEAT_SECONDS = 1.0
LOST_AFTER = timedelta(seconds=15)
# A loader can hold the interpreter, and so the beating thread, for as long as one read from a slow disk takes.
LOST_WHILE_LOADING_AFTER = timedelta(minutes=30)

has_loaded = threading.Event()  # set once this process's rank is ready to serve


def start() -> None:
    """Every rank must call it, as for forming any group."""
    patient = dist.new_group(timeout=LOST_WHILE_LOADING_AFTER)
    strict = dist.new_group(timeout=LOST_AFTER)
    threading.Thread(target=_beat, args=(patient, strict), name="heartbeat", daemon=True).start()


def _beat(patient: dist.ProcessGroup, strict: dist.ProcessGroup) -> None:
    limit = LOST_WHILE_LOADING_AFTER
    try:
        while _count_loading_ranks(patient):
            time.sleep(BEAT_SECONDS)
        limit = LOST_AFTER
        while True:
            _count_loading_ranks(strict)
            time.sleep(BEAT_SECONDS)
    except RuntimeError:
        log.error("A rank has stopped, or its host has been silent for %d s. Exiting.", limit.seconds)
        os._exit(1)


def _count_loading_ranks(group: dist.ProcessGroup) -> int:
    count = torch.tensor(int(not has_loaded.is_set()))
    dist.all_reduce(count, group=group)
    return int(count)
