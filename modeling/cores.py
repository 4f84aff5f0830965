"""The cores that this process may use, which `taskset` or a container's CPU limit can make fewer than the machine's."""

import joblib


def num_cores() -> int:
    return joblib.cpu_count()
