"""A run as a picture: the spread of each latency, then its course in time."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from epd.bench.options import KINDS
from epd.bench.report import LATENCIES, by_kind, samples_ms
from epd.bench.trace import Trace

_COLOURS = dict(zip(KINDS, ("#0072b2", "#e69f00", "#009e73", "#cc79a7"), strict=True))


def draw(traces: Sequence[Trace], title: str, path: str) -> None:
    figure = Figure(figsize=(13, 7), layout="constrained")
    figure.suptitle(title, parse_math=False)
    axes = figure.subplot_mosaic([list(LATENCIES), ["requests", "requests", "tokens", "tokens"]])
    start = min(trace.sent for trace in traces)
    shares = np.linspace(0, 100, 1001)
    for kind, group in by_kind(traces).items():
        for name, values in samples_ms(group).items():
            if values:
                axes[name].plot(np.percentile(values, shares, method="inverted_cdf"), shares, color=_COLOURS[kind])
        points = [(t.sent - start, t.latencies_ms()["ttft"]) for t in group if t.times and not t.cause]
        axes["requests"].plot(*np.reshape(points, (-1, 2)).T, ".", color=_COLOURS[kind], label=kind)
    if failed := [(trace.sent - start, trace.latencies_ms()["e2el"]) for trace in traces if trace.cause]:
        axes["requests"].plot(*np.transpose(failed), "x", color="red", label="failed after")
    for name, label in LATENCIES.items():
        axes[name].set(xlabel=f"{label}, ms", xlim=(0, None), ylim=(0, 101))
    axes["ttft"].set_ylabel("% at or below")
    axes["requests"].set(xlabel="Sent at, s", ylabel="TTFT, ms", ylim=(0, None))
    axes["requests"].legend()
    _throughput(axes["tokens"], traces, start)
    for panel in axes.values():
        panel.grid(alpha=0.3)
        panel.locator_params(axis="x", nbins=5)
    figure.savefig(path, dpi=110)


def _throughput(panel: Axes, traces: Sequence[Trace], start: float) -> None:
    times = np.concatenate([trace.times for trace in traces]) - start
    counts = np.concatenate([trace.counts for trace in traces])
    totals, edges = np.histogram(times, 40, (0, max(trace.ended for trace in traces) - start), weights=counts)
    panel.stairs(totals / np.diff(edges), edges, fill=True, color="grey")
    panel.set(xlabel="Time, s", ylabel="Output tokens/s")
