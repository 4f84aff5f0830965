"""One rank of a `--tp 8` deployment at full depth, without its collectives, against its floors.

python -m benchmarks.rank mimo|kimi [--profile] [--fp8-cache] [--drafts N ...]

The rank has an eighth of the published heads, widths and vocabulary. An 80 GB card holds 31 of Kimi's 61 layers.
MiMo's prefills are timed with and without `--fp8-activations`. The last line holds every ratio, as JSON.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from benchmarks import sizes
from benchmarks.driver import Driver, free_memory, show_kernels
from benchmarks.floors import Model, Rates, describe, measure_rates
from llm_service.engine.running.speculation import Speculator

K = 1024
DECODES = {
    "decode_1x1k": [K],
    "decode_32x1k": [K] * 32,
    "decode_128x1k": [K] * 128,
    "decode_32x8k": [8 * K] * 32,
    "decode_8x32k": [32 * K] * 8,
    "decode_mixed": [32 * K] + [K] * 31,
}
PREFILLS = (256, 2048, 8192, 32768)
ACCEPTANCE = 0.8
DRAFTING_STEPS = 268  # one round of the draft governor, with its trial of plain decoding


class Row(NamedTuple):
    shape: str
    seconds: float
    floor: float


def time_decodes(driver: Driver, model: Model, rates: Rates) -> Iterator[Row]:
    for shape, lengths in DECODES.items():
        seconds, touched, grown = driver.time_mixed_decode(lengths)
        yield Row(shape, seconds, rates.floor(model.bytes_read(grown, touched)))


def time_prefills(driver: Driver, model: Model, rates: Rates) -> Iterator[Row]:
    for length in PREFILLS:
        seconds, touched = driver.time_prefill(1, length)
        yield Row(f"prefill_{length}", seconds, rates.floor(model.bytes_read([], touched), model.prefill_flops(length)))
    flops = model.prefill_flops(72 * K) - model.prefill_flops(64 * K)
    yield Row("prefill_8k_after_64k", driver.time_next_turn(64 * K, 8 * K), rates.floor(0, flops))


def profile(driver: Driver) -> None:
    for batch in (1, 32, 128):
        with driver.decoding([K] * batch):
            show_kernels(f"decode {batch}", driver.step, 4)
    for length in (256, 2048, 8192):
        show_kernels(f"prefill {length}", partial(driver.prefill, driver.prompts(1, length)), 1)


def accept_by_chance(_: Speculator, sampled: Tensor, drafted: Tensor) -> Tensor:
    """Random weights draft nothing right, so this stands in for the rule of acceptance."""
    return torch.rand(sampled.shape, device=sampled.device) < ACCEPTANCE


def run(name: str, folder: Path, arguments: argparse.Namespace) -> dict[str, float]:
    device = torch.device("cuda:0")
    rates = measure_rates(device)
    is_large_card = torch.cuda.get_device_properties(device).total_memory > 120e9
    num_layers = 48 if name == "mimo" else 61 if is_large_card else 31
    sizes.one_rank(name, folder, num_layers)
    model = describe(name, json.loads((folder / "config.json").read_text()))
    cache_bytes = int(12e9 if name == "mimo" else 0.69e9 * num_layers)
    options: dict[str, Any] = {"max_num_seqs": 128, "max_model_len": 140_000, "kv_cache_memory_bytes": cache_bytes}
    print(f"{name}, one rank of 8, {num_layers} layers, {model.num_bytes / 1e9:.0f} GB")
    print(f"{torch.cuda.get_device_name()}: {rates}")
    start = time.perf_counter()
    driver = Driver(folder, device, **options)
    print(f"built in {time.perf_counter() - start:.0f} s", flush=True)
    ratios: dict[str, float] = {}

    def report(rows: Iterable[Row], suffix: str = "") -> None:
        for shape, seconds, floor in rows:
            ratios[f"{name}_{shape}{suffix}"] = ratio = round(seconds / floor, 2)
            print(f"{shape}{suffix}: {seconds * 1e3:.2f} ms, floor {floor * 1e3:.2f}, ratio {ratio}", flush=True)

    decodes = list(time_decodes(driver, model, rates))
    report(decodes)
    report(time_prefills(driver, model, rates))
    loaded = driver.model
    if name == "mimo":
        del driver
        free_memory()
        driver = Driver(folder, device, loaded, fp8_activations=True, **options)
        report(time_prefills(driver, model, rates), "_fp8_activations")
    if arguments.profile:
        profile(driver)
    plain = driver.tokens_per_second(DECODES["decode_32x8k"], DRAFTING_STEPS) if arguments.drafts else 0
    for count in arguments.drafts:
        del driver
        free_memory()
        driver = Driver(folder, device, loaded, speculative="mtp", num_speculative_tokens=count, **options)
        with mock.patch.object(Speculator, "agree", accept_by_chance):
            rate = driver.tokens_per_second(DECODES["decode_32x8k"], DRAFTING_STEPS)
        ratios[f"{name}_speed_up_{count}_drafted"] = round(rate / plain, 2)
        print(f"32x8k, {count} drafted: {rate:,.0f} tokens/s, {rate / plain:.2f} times {plain:,.0f}", flush=True)
    if arguments.fp8_cache:
        del driver
        free_memory()
        driver = Driver(folder, device, loaded, kv_cache_dtype="fp8", **options)
        for (shape, seconds, _), in_bfloat16 in zip(time_decodes(driver, model, rates), decodes, strict=True):
            ratios[f"{name}_{shape}_fp8_cache_over_bfloat16"] = ratio = round(seconds / in_bfloat16.seconds, 2)
            print(f"{shape}, FP8 cache: {seconds * 1e3:.2f} ms, {ratio} of bfloat16's", flush=True)
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=["mimo", "kimi"])
    parser.add_argument("--profile", action="store_true", help="list the kernels that take the most time")
    parser.add_argument("--fp8-cache", action="store_true", help="time the decodes with an FP8 KV cache too")
    parser.add_argument("--drafts", type=int, nargs="*", default=[], help="numbers of MTP draft tokens, for mimo")
    arguments = parser.parse_args()
    if arguments.drafts and arguments.model != "mimo":
        parser.error("only mimo has MTP layers")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(run(arguments.model, Path(folder), arguments)))


if __name__ == "__main__":
    main()
