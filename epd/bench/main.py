"""One run: learn what the server takes, make every request, warm up, load, report."""

import asyncio
import dataclasses
import gc
import json
import secrets
import signal
import sys
import time
from contextlib import aclosing
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from epd.bench import stages
from epd.bench.client import Client
from epd.bench.options import BenchOptions, WorkloadOptions
from epd.bench.report import Json, summarise, table
from epd.bench.trace import Trace
from epd.bench.workload import Dialect, Request, Workload
from epd.options import ClientOptions
from protocol.errors import SetupError

_BUSY = 0.8  # of a core: beyond this share the client's own queue shows in the latencies


class _Measured(NamedTuple):
    traces: list[Trace]
    dialect: Dialect
    cpu_seconds: float  # this client's
    stages: Json | None  # from an epd server


def run(target: ClientOptions, workload: WorkloadOptions, options: BenchOptions) -> int:
    """Returns 1 if any request failed."""
    for path in filter(None, (options.output_json, options.plot)):
        if not Path(path).parent.is_dir() or Path(path).is_dir():
            raise SetupError(f"Cannot write {path}: it must name a file in a folder that exists.")
    if workload.seed is None:
        workload = dataclasses.replace(workload, seed=secrets.randbits(32))
    traces, dialect, cpu_seconds, stage_report = asyncio.run(_measure(target, workload, options))
    if not traces:
        raise SetupError("Stopped before the first request.")
    report: Json = {"settings": vars(dialect) | vars(workload) | vars(options)}
    report |= {"client_cpu_s": cpu_seconds} | summarise(traces, options.limits_ms())
    if stage_report:
        report["stages"] = stage_report
    print(table(report))
    if cpu_seconds > _BUSY * report["duration_s"]:
        print("This client kept a core busy, so it may have been the limit.", file=sys.stderr)
    if options.output_json:
        Path(options.output_json).write_text(json.dumps(report, indent=1) + "\n")
    if options.plot:
        from epd.bench.plot import draw

        draw(traces, f"{dialect.model}: {report['answered']} of {report['sent']} requests answered", options.plot)
    return int(bool(report["failures"]))


async def _measure(target: ClientOptions, shape: WorkloadOptions, options: BenchOptions) -> _Measured:
    assert shape.seed is not None
    async with aclosing(Client(target.url, target.api_key, options.silence_timeout)) as client:
        dialect = await client.negotiate(target.served_model_name)
        workload = Workload(shape, dialect, shape.seed)
        requests = await asyncio.to_thread(workload.requests)
        arrivals = workload.arrivals(options.request_rate)
        for request in workload.warmups(options.num_warmups):
            if (trace := await client.send(request)).cause:
                raise SetupError(f"The warm-up {request.kind} request failed ({trace.cause}): {trace.message}")
        form = "token ids" if dialect.token_ids else "chat"
        extensions = ", ".join(dialect.extensions) or "none"
        print(f"{dialect.model}, seed {shape.seed}. Text goes as {form}. Extensions: {extensions}.", file=sys.stderr)
        gc.freeze()  # a full collection of the imported modules would stall every stream
        metrics_before = await client.read_metrics()
        start = time.perf_counter()
        cpu_before = time.process_time()
        traces = await _load(client, requests, arrivals, options.max_concurrency)
        cpu_seconds = time.process_time() - cpu_before
        seconds = time.perf_counter() - start
        stage_report = None
        if traces and metrics_before and (metrics_after := await client.read_metrics()):
            concurrency = stages.peak_concurrency(traces)
            stage_report = stages.assess(metrics_before, metrics_after, seconds=seconds, concurrency=concurrency)
        return _Measured(traces, dialect, cpu_seconds, stage_report)


async def _load(client: Client, requests: list[Request], arrivals: list[float], concurrency: int | None) -> list[Trace]:
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()
    num_failed = 0

    def on_signal() -> None:
        progress.write("Waiting for the requests in flight. Ctrl-C again drops the run.", sys.stderr)
        stop.set()
        loop.remove_signal_handler(signal.SIGINT)

    def on_end(trace: Trace) -> None:
        nonlocal num_failed
        if trace.cause:
            num_failed += 1
            progress.set_postfix(failed=num_failed, refresh=False)
        progress.update()

    with tqdm(total=len(requests), unit="request", mininterval=0.5, leave=False, disable=None) as progress:
        loop.add_signal_handler(signal.SIGINT, on_signal)
        return await client.load(requests, arrivals, concurrency, stop, on_end)
