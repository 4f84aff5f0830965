"""Ends a group whose ranks all wait for one another.

A timeout on each collective cannot do this. NCCL's does not see into a CUDA graph, and a rank may rightly wait minutes
for one that compiles kernels. So the ranks tell each other whether their main threads have moved.
"""

import logging
import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

log = logging.getLogger(__name__)

BEAT_SECONDS = 1.0
_FEWEST_BEATS = 5
_NO_TIMEOUT = timedelta(days=1)  # a rank that has stopped beating is noticed by its front, or by the other hosts


class StallWatch:
    def __init__(self, seconds: float) -> None:
        self._num_beats = max(_FEWEST_BEATS, round(seconds / BEAT_SECONDS))
        self._num_turns = 0

    def start(self) -> None:
        """On every rank, once the weights are loaded: a download may rightly stand still."""
        if dist.is_initialized():
            threading.Thread(target=self._watch, args=(dist.new_group(timeout=_NO_TIMEOUT),), daemon=True).start()

    def note_turn(self) -> None:
        """For a loop that spends nearly all its time at one line."""
        self._num_turns += 1

    def _watch(self, group: dist.ProcessGroup) -> None:
        num_still = 0  # counted, not timed: a pause of the whole machine is no stall
        with suppress(RuntimeError):  # a rank has gone, and whoever supervises it says so
            while num_still < self._num_beats:
                before = self._num_turns, _main_stack()
                time.sleep(BEAT_SECONDS)
                num_moved = torch.tensor(int(before != (self._num_turns, _main_stack())))
                dist.all_reduce(num_moved, group=group)
                num_still = 0 if num_moved else num_still + 1
            log.error(
                "No rank has moved for %g s, so a collective has hung. Exiting. This rank waits at:\n%s",
                num_still * BEAT_SECONDS,
                "\n".join(f"  {place}" for place in _main_stack()),
            )
            dist.barrier(group)  # the first exit gets the others killed
            os._exit(1)


def _main_stack() -> list[str]:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if frame is None:  # the process is ending
        return []
    return [f"{at.f_code.co_filename}:{line} in {at.f_code.co_name}" for at, line in traceback.walk_stack(frame)][::-1]
