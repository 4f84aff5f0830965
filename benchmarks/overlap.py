"""A profile of two data-parallel ranks, with and without `--enable-dbo`: how much computing runs during an exchange.

python -m benchmarks.overlap [--trace FOLDER]

On a GPU the model is three layers of MiMo-V2.5 with 16 experts, and the ranks use NCCL even if they share the card.
On a CPU it is the tiny MiMo, through gloo. --trace keeps rank 0's timelines, for Perfetto.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import sizes
from benchmarks.driver import Driver
from llm_service.parallel.layout import ParallelLayout
from llm_service.parallel.ranks import Ranks
from tests.llm_service.groups import on_ranks
from tests.paths import MIMO_CHECKPOINT

PROMPT_TOKENS = 1024  # on each rank
DECODES = 4  # on each rank
LAYOUT = ParallelLayout(
    tp=2,
    ep=2,
    dp_attention=True,
    all2all_backend="all_to_all",
    dbo_decode_token_threshold=DECODES,
    disable_custom_all_reduce=True,
)
LIMITS = {"max_num_seqs": 2 * DECODES, "max_model_len": 2 * PROMPT_TOKENS, "max_num_batched_tokens": 2 * PROMPT_TOKENS}

Span = tuple[float, float]


def merged(spans: list[Span]) -> list[Span]:
    result: list[Span] = []
    for start, end in sorted(spans):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(end, result[-1][1])
        else:
            result.append((start, end))
    return result


def length(spans: list[Span]) -> float:
    return sum(end - start for start, end in merged(spans))


def overlapped_share(run: Callable[[], object], trace: Path) -> float:
    """Of the time in which this rank computes, the share in which one of its exchanges is under way."""
    on_gpu = torch.cuda.is_available()
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        run()
        if on_gpu:
            torch.cuda.synchronize()
    profiler.export_chrome_trace(str(trace))
    computing: list[Span] = []
    exchanging: list[Span] = []
    for event in json.loads(trace.read_text())["traceEvents"]:
        is_kernel = event.get("cat") == "kernel"
        if event["name"].startswith("gloo:all_to_all") or (is_kernel and event["name"].startswith("nccl")):
            exchanging.append((event["ts"], event["ts"] + event["dur"]))
        elif is_kernel or event["name"] == "aten::linear":
            computing.append((event["ts"], event["ts"] + event["dur"]))
    if not computing or not exchanging:
        raise RuntimeError("The profile holds no kernels, or no exchanges.")
    return (length(computing) + length(exchanging) - length(computing + exchanging)) / length(computing)


def profile_steps(driver: Driver, traces: Path, name: str) -> list[float]:
    driver.prefill(driver.prompts(2, PROMPT_TOKENS))
    prefill = overlapped_share(
        partial(driver.prefill, driver.prompts(2, PROMPT_TOKENS)), traces / f"prefill-{name}.json"
    )
    with driver.decoding([16] * 2 * DECODES):
        decode = overlapped_share(lambda: [driver.step() for _ in range(4)], traces / f"decode-{name}.json")
    return [prefill, decode]


def profile_both_ways(ranks: Ranks, folder: Path, traces: Path) -> dict[str, list[float]]:
    shares = {}
    model = None
    for name, layout in {"whole": LAYOUT, "halved": replace(LAYOUT, enable_dbo=True)}.items():
        options = asdict(layout) | LIMITS | {"kv_cache_memory_bytes": 256 << 20}
        driver = Driver(folder, replace(ranks, layout=layout), model, **options)
        model = driver.model
        if ranks.control.rank:
            driver.engine.executor.follow()
        else:
            shares[name] = profile_steps(driver, traces, name)
            driver.engine.executor.announce("stop")
    return shares


def make_model(folder: Path) -> Path:
    if not torch.cuda.is_available():
        return MIMO_CHECKPOINT
    config = sizes.mimo(folder, num_layers=3) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"n_routed_experts": 16}))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trace", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        traces = arguments.trace or Path(scratch)
        traces.mkdir(parents=True, exist_ok=True)
        shares = on_ranks(LAYOUT, profile_both_ways, make_model(Path(scratch)), traces)[0]
    print("| Steps | Prefill: computing that overlaps an exchange | Decode |")
    for name, (prefill, decode) in shares.items():
        print(f"| {name} | {prefill:.0%} | {decode:.0%} |")


if __name__ == "__main__":
    main()
