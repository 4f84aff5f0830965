"""A run's figures, as data and as a table. Only answered requests count towards latency and throughput."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from epd.bench import stages
from epd.bench.trace import Trace

Json = dict[str, Any]

LATENCIES = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL", "e2el": "End to end"}


def samples_ms(traces: Sequence[Trace]) -> dict[str, list[float]]:
    """ITL has a sample for each gap between two chunks with tokens; the others, one for each request."""
    samples: dict[str, list[float]] = {name: [] for name in LATENCIES}
    for trace in traces:
        if trace.cause is None:
            samples["itl"] += (1000 * np.diff(trace.times)).tolist()
            for name, value in trace.latencies_ms().items():
                samples[name].append(value)
    return samples


def by_kind(traces: Sequence[Trace]) -> dict[str, list[Trace]]:
    return {kind: [trace for trace in traces if trace.kind == kind] for kind in sorted({t.kind for t in traces})}


def summarise(traces: Sequence[Trace], limits_ms: dict[str, float]) -> Json:
    start = min(trace.sent for trace in traces)
    seconds = max(trace.ended for trace in traces) - start
    answered = [trace for trace in traces if trace.cause is None]
    num_input = sum(trace.num_input_tokens or 0 for trace in answered)
    num_output = sum(trace.num_output_tokens for trace in answered)
    num_good = sum(_is_good(trace, limits_ms) for trace in answered)
    failures: Json = {}
    units = Counter[str]()
    for trace in traces:
        if trace.cause:
            failures.setdefault(trace.cause, {"count": 0, "example": trace.message})["count"] += 1
        elif trace.epd:
            units.update(trace.epd["units"])
    return {
        "duration_s": seconds,
        "sent": len(traces),
        "answered": len(answered),
        "good": num_good,
        "failures": failures,
        "input_tokens": num_input,
        "output_tokens": num_output,
        "requests_per_s": len(answered) / seconds,
        "good_requests_per_s": num_good / seconds,
        "input_tokens_per_s": num_input / seconds,
        "output_tokens_per_s": num_output / seconds,
        "latency_ms": _statistics(traces),
        "latency_ms_by_kind": {kind: _statistics(group) for kind, group in by_kind(traces).items()},
        "units": dict(units),
        "requests": [_row(trace, start) for trace in traces],
    }


def _is_good(trace: Trace, limits_ms: dict[str, float]) -> bool:
    latencies = trace.latencies_ms()
    # An answer of one token has no TPOT to miss. One that showed no token had shown none by its end.
    latencies = {"tpot": 0.0, "ttft": latencies["e2el"]} | latencies
    return all(latencies[name] <= limit for name, limit in limits_ms.items())


def _statistics(traces: Sequence[Trace]) -> Json:
    return {
        name: {
            "mean": float(np.mean(values)),
            "median": float(np.median(values)),
            "p99": float(np.percentile(values, 99)),
            "max": max(values),
        }
        for name, values in samples_ms(traces).items()
        if values
    }


def _row(trace: Trace, start: float) -> Json:
    row = {"kind": trace.kind, "sent_s": trace.sent - start, "failure": trace.cause}
    row |= {"input_tokens": trace.num_input_tokens, "output_tokens": trace.num_output_tokens}
    return row | {f"{name}_ms": value for name, value in trace.latencies_ms().items()}


def table(report: Json) -> str:
    rows = {
        "Requests": f"{report['answered']} of {report['sent']} answered in {report['duration_s']:.2f} s",
        "Tokens": f"{report['input_tokens']:,} in, {report['output_tokens']:,} out",
        "Throughput": f"{report['requests_per_s']:.2f} requests/s, {report['input_tokens_per_s']:,.1f} tokens/s in, "
        f"{report['output_tokens_per_s']:,.1f} tokens/s out",
        "Goodput": f"{report['good_requests_per_s']:.2f} requests/s ({report['good']} within the limits)",
    }
    if any(report["units"].values()):
        rows["Units"] = ", ".join(f"{count} {where}" for where, count in report["units"].items())
    if "stages" in report:
        rows |= stages.describe(report["stages"])
    lines = [f"{name:<12}{text}" for name, text in rows.items()]
    lines += [f"Failed      {f['count']} × {cause}: {f['example']}" for cause, f in report["failures"].items()]
    kinds = report["latency_ms_by_kind"]
    for title, latencies in ({"all": report["latency_ms"]} | (kinds if len(kinds) > 1 else {})).items():
        lines += ["", f"{title + ', ms':<12}" + "".join(f"{head:>12}" for head in ("mean", "median", "P99", "max"))]
        for name, figures in latencies.items():
            lines.append(f"{LATENCIES[name]:<12}" + "".join(f"{value:>12,.2f}" for value in figures.values()))
    return "\n".join(lines)
