"""The engine's decode step and prefill at published widths, against their floors and transformers.

python -m benchmarks.decoder [MODEL ...] [--layers N] [--drafts N ...] [--no-transformers] [--profile]
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import sizes
from benchmarks.driver import Driver, free_memory, show_kernels
from benchmarks.floors import BF16, Config, Model, Rates, describe, measure_rates

CONTEXT = 1024
BATCHES = (1, 32, 128)
PREFILLS = ((8, CONTEXT), (1, 8 * CONTEXT))  # prompts, and the tokens of each
# Batch 1, larger batches, prefill.
TARGETS = dict.fromkeys(sizes.MODELS, (2.2, 1.6, 2.5)) | {"mimo": (1.8, 1.35, 2.0)}
DRAFTS = {"mimo": "mtp", "kimi": "eagle3", "minimax-m2": "eagle3"}
WORKING_BYTES, LAYER_CACHE_BYTES = 9e9, 1e9  # what is kept free of weights
PEER_WORKING_BYTES = 36e9  # and beside that for transformers, which can hold a prompt's whole attention matrix


@dataclass
class Row:
    work: str
    seconds: float
    floor: float
    target: float
    experts: str

    def __str__(self) -> str:
        ratio = self.seconds / self.floor
        verdict = f"{self.target:g}: {'met' if ratio <= self.target else 'missed'}"
        times = f"{self.seconds * 1e3:.2f} | {self.floor * 1e3:.2f}"
        return f"| {self.work} | {self.experts} | {times} | {ratio:.2f} | {verdict} |"


def write(name: str, folder: Path, num_layers: int) -> tuple[Config, Model]:
    config = json.loads((sizes.MODELS[name](folder, num_layers) / "config.json").read_text())
    return config, describe(name, config)


def most_layers(name: str, folder: Path, device: torch.device, num_bytes: Callable[[Model], float]) -> int:
    free = torch.cuda.mem_get_info(device)[0] - WORKING_BYTES
    count = 1
    while num_bytes(write(name, folder, count + 1)[1]) + (count + 1) * LAYER_CACHE_BYTES <= free:
        count += 1
    return count


def start(folder: Path, device: torch.device, **options: Any) -> Driver:
    config = json.loads((folder / "config.json").read_text())
    cache_bytes = int(LAYER_CACHE_BYTES * (1 + config.get("text_config", config)["num_hidden_layers"]))
    limits = {"max_num_seqs": max(BATCHES), "max_model_len": 9 * CONTEXT, "kv_cache_memory_bytes": cache_bytes}
    return Driver(folder, device, **limits | options)


def measure(driver: Driver, name: str, model: Model, rates: Rates) -> list[Row]:
    (single, batched, prefill) = TARGETS[name]
    num_experts = model.layers[-1].num_experts
    rows = []
    for batch in BATCHES:
        seconds, touched, lengths = driver.time_decode(batch, CONTEXT)
        floor = rates.floor(model.bytes_read(lengths, touched))
        target = single if batch == 1 else batched
        rows.append(Row(f"Decode, batch {batch}", seconds, floor, target, f"{touched:.0f} of {num_experts}"))
    for batch, length in PREFILLS:
        seconds, touched = driver.time_prefill(batch, length)
        floor = rates.floor(model.bytes_read([], touched), batch * model.prefill_flops(length))
        rows.append(Row(f"Prefill, {batch} × {length:,}", seconds, floor, prefill, f"{touched:.0f} of {num_experts}"))
    return rows


def measure_drafts(driver: Driver, num_drafts: int, plain: list[Row]) -> str:
    """Random drafts are all wrong, and cost what right ones would."""
    cells = []
    for batch, row in zip(BATCHES, plain, strict=False):
        seconds = driver.time_decode(batch, CONTEXT)[0]
        # If each draft is accepted with chance a, given those before it, a step yields 1 + a + a**2 + ... tokens.
        chances = np.linspace(0, 1, 1001)
        cost = seconds / row.seconds
        even = np.interp(cost, np.polyval(np.ones(num_drafts + 1), chances), chances)
        verdict = f"even at {even:.0%}" if cost <= num_drafts + 1 else "never even"
        cells.append(f"batch {batch}: {seconds * 1e3:.2f} ms, {cost:.2f} plain steps, {verdict}")
    return f"{num_drafts} drafted: {'; '.join(cells)}"


def measure_peer(name: str, config: Config, device: torch.device) -> list[str]:
    from benchmarks.transformers_peer import Peer

    peer = Peer(name, config, device)
    cells = []
    for run, *arguments in [(peer.decode, n, CONTEXT) for n in BATCHES] + [(peer.prefill, *p) for p in PREFILLS]:
        try:
            cells.append(f"{run(*arguments) * 1e3:.1f}")
        except torch.OutOfMemoryError:
            cells.append("out of memory")
    return cells


def compare(name: str, folder: Path, device: torch.device, rates: Rates, num_layers: int) -> None:
    """Both at one depth: transformers holds every weight in bfloat16, so fewer layers fit."""
    config, model = write(name, folder, num_layers)
    rows = measure(start(folder, device), name, model, rates)
    free_memory()
    print(f"| Work, {num_layers} layers | ms | transformers, ms |")
    for row, cell in zip(rows, measure_peer(name, config, device), strict=True):
        print(f"| {row.work} | {row.seconds * 1e3:.2f} | {cell} |", flush=True)


def profile(driver: Driver) -> None:
    for batch in BATCHES:
        with driver.decoding([CONTEXT] * batch):
            show_kernels(f"Decode, batch {batch}", driver.step, 4)
    for batch, length in PREFILLS:
        show_kernels(f"Prefill, {batch} × {length:,}", partial(driver.prefill, driver.prompts(batch, length)), 1)


def run(name: str, folder: Path, device: torch.device, rates: Rates, arguments: argparse.Namespace) -> None:
    free_memory()
    num_layers = arguments.layers or most_layers(name, folder, device, lambda model: model.num_bytes)
    _, model = write(name, folder, num_layers)
    print(f"\n{name}: {num_layers} layers, {model.num_bytes / 1e9:.0f} GB")
    driver = start(folder, device)
    rows = measure(driver, name, model, rates)
    print("| Work | Experts touched | ms | Floor, ms | Ratio | Target |", *rows, sep="\n", flush=True)
    if arguments.profile:
        profile(driver)
    loaded = driver.model
    for num_drafts in arguments.drafts if name in DRAFTS else ():
        del driver
        free_memory()
        draft = str(sizes.eagle3(folder / "draft", loaded.sizes.hidden)) if DRAFTS[name] == "eagle3" else None
        options = {"speculative": DRAFTS[name], "draft_model": draft, "num_speculative_tokens": num_drafts}
        driver = start(folder, device, loaded=loaded, **options)
        print(f"{DRAFTS[name]}, {measure_drafts(driver, num_drafts, rows)}", flush=True)
    del driver, loaded
    free_memory()
    if arguments.transformers:
        depth = most_layers(name, folder, device, lambda model: BF16 * model.num_weights + PEER_WORKING_BYTES)
        compare(name, folder, device, rates, min(depth, num_layers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(sizes.MODELS)}; all by default")
    parser.add_argument("--layers", type=int, help="by default, as many as fit")
    parser.add_argument("--drafts", type=int, nargs="*", default=[1, 3], help="speculative tokens to try")
    parser.add_argument("--transformers", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--profile", action="store_true", help="list the kernels that take the most time")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(sizes.MODELS):
        parser.error(f"there is no model named {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    device = torch.device("cuda:0")
    rates = measure_rates(device)  # once: straight after a load they read a tenth lower, which would flatter the ratios
    print(f"{torch.cuda.get_device_name()}: {rates}")
    for name in arguments.models or sizes.MODELS:
        with tempfile.TemporaryDirectory() as folder:
            run(name, Path(folder), device, rates, arguments)


if __name__ == "__main__":
    main()
