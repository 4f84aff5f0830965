"""How busy each stage of an epd server was during a run, and how many encoders would balance it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client.core import Metric

from epd.bench.trace import Trace

Json = dict[str, Any]
Reading = defaultdict[str, float]  # a server's metrics; those with one label are named like `name:value`

_SATURATED = 0.9  # a busy share


def read(families: Iterable[Metric]) -> Reading | None:
    """None for another server's metrics."""
    reading: Reading = defaultdict(float)
    for family in families:
        for sample in family.samples:
            reading[":".join([sample.name, *sample.labels.values()])] = sample.value
    return reading if "epd_step_seconds_total:decode" in reading else None


def peak_concurrency(traces: Sequence[Trace]) -> int:
    changes = sorted([(trace.sent, +1) for trace in traces] + [(trace.ended, -1) for trace in traces])
    return max(1, *accumulate(change for _, change in changes))


def assess(before: Reading, after: Reading, *, seconds: float, concurrency: int) -> Json:
    """Busy shares, and `balancing_encoders`: as many as the language model would keep busy at its fullest.

    Encoders that are the limit feed it short prefills, which cost more a token, so that number is then too low.
    """

    def grown(name: str) -> float:
        return after[name] - before[name]

    def share(busy_seconds: float, count: float = 1) -> float:
        return min(1.0, busy_seconds / (seconds * max(count, 1)))

    prefill = grown("epd_step_seconds_total:prefill")
    decode = grown("epd_step_seconds_total:decode")
    remote = grown("epd_pool_busy_seconds_total")
    local = grown("epd_local_busy_seconds_total")
    workers = grown("epd_prefill_busy_seconds_total")
    busy = {"language model": share(prefill + decode)}
    if remote:
        busy["encoders"] = share(remote, after["epd_pool_encoders"])
    if local:
        busy["local encoder"] = share(local)
    if workers:
        busy["prefill workers"] = share(workers, after["epd_prefill_workers"])
    report: Json = {"busy": busy, "prefill_share": share(prefill), "encoders": int(after["epd_pool_encoders"])}
    # Prefill workers call the encoders themselves, and a local encoder's pace says little of a remote one's.
    if remote and prefill and not local and not workers:
        # A decode step serves one request or many in about the same time, so a model that waits for media looks busy.
        mean_batch = grown("epd_tokens_total:generated") / grown("epd_steps_total")
        least_seconds = prefill + decode * min(1.0, mean_batch / concurrency)
        report["balancing_encoders"] = remote / least_seconds
        report["advised_encoders"] = math.ceil(report["balancing_encoders"])
        if busy["encoders"] >= _SATURATED:
            report["advised_encoders"] = max(report["advised_encoders"], report["encoders"] + 1)
    return report


def describe(stages: Json) -> dict[str, str]:
    """Rows of the report's table."""
    shares = [f"{name} {share:.0%}" for name, share in stages["busy"].items()]
    shares[0] += f" ({stages['prefill_share']:.0%} in steps with a prefill)"
    rows = {"Busy": ", ".join(shares)}
    if count := stages.get("advised_encoders"):
        advice = f"{count} would keep up with the language model on this load"
        if stages["busy"]["encoders"] >= _SATURATED:
            advice = f"they are the limit. Use at least {count}, and measure again"
        rows["Encoders"] = f"{stages['encoders']} connected; {advice}"
    return rows
