"""The cores that this process may use, which `taskset` or a container can make fewer than the machine's."""

import os


def num_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
