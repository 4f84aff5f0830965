"""What many ranks cost, as far as CPU processes can show it.

python -m benchmarks.parallel announce|dispatch|balance

announce  how long rank 0 spends announcing a decode step to eight ranks, and when the last of them has it
dispatch  the bytes that one layer of experts moves between 8 and 32 ranks, with each --all2all-backend
balance   the fullest rank's load over the mean, before and after --enable-eplb moves experts
"""

import argparse
import time
from itertools import product
from typing import NamedTuple
from unittest import mock

import msgspec
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from llm_service.engine.running.executor import Order
from llm_service.engine.scheduling.step import LAST_SAMPLED, Chunk, Step
from llm_service.parallel.balance import rebalance
from llm_service.parallel.dispatch import AllGather, AllToAll, RoutedLayer
from llm_service.parallel.group import Group
from llm_service.parallel.lanes import Lanes
from llm_service.parallel.layout import ParallelLayout
from llm_service.parallel.placement import Placement
from llm_service.parallel.ranks import Ranks
from modeling.kernels.experts import route
from tests.llm_service.groups import on_ranks

CPU = torch.device("cpu")
TOP_K = 8
STEP_SECONDS = 0.002  # shorter than any decode step of these models
NUM_STEPS = 500
TOKENS_A_RANK = 32


class Model(NamedTuple):
    name: str
    num_experts: int
    hidden: int


MODELS = (Model("MiMo-V2.5", 256, 4096), Model("Kimi K2.5", 384, 7168))


def announce_steps(ranks: Ranks, batch: int, waits: bool) -> np.ndarray:
    """[steps, 2]: when this rank began to send or receive each, and when it had. One host's ranks share the clock."""
    step = Step([Chunk(seat, 1000 + seat, [LAST_SAMPLED], samples=True) for seat in range(batch)])
    send = ranks.share_bytes if waits else ranks.post_bytes
    times = []
    for _ in range(NUM_STEPS):
        dist.barrier()  # as the collectives of a step keep the ranks together
        if ranks.control.rank == 0:
            time.sleep(STEP_SECONDS)
            began = time.monotonic()
            send(msgspec.msgpack.encode(step))
        else:
            began = time.monotonic()
            msgspec.msgpack.decode(ranks.share_bytes(), type=Order)
        times.append((began, time.monotonic()))
    dist.barrier()
    return np.array(times)


def announce_every_way(ranks: Ranks, ways: list[tuple[int, bool]]) -> list[np.ndarray]:
    return [announce_steps(ranks, batch, waits) for batch, waits in ways]


def announce() -> None:
    ways = list(product((1, 256), (False, True)))
    by_rank = on_ranks(ParallelLayout(tp=8), announce_every_way, ways, device="cpu")
    print("| Requests | Broadcast | Rank 0 is busy, ms | P99 | The last rank has the step, ms | P99 |")
    for (batch, waits), (own, *others) in zip(ways, zip(*by_rank, strict=True), strict=True):
        busy = own[:, 1] - own[:, 0]
        delay = np.max(others, axis=0)[:, 1] - own[:, 0]
        cells = (f"{1e3 * value:.2f}" for times in (busy, delay) for value in np.percentile(times, (50, 99)))
        print(f"| {batch} | {'Waited for' if waits else 'Posted'} | {' | '.join(cells)} |")


class ScalingExperts(RoutedLayer):
    """A random router of a published size. Each expert only multiplies by its own number, so results can be checked."""

    def __init__(self, model: Model, group: Group) -> None:
        self.placement = Placement(model.num_experts, group, None, CPU)
        self.shared = None
        generator = torch.Generator().manual_seed(0)
        self._gate = torch.randn(model.num_experts, model.hidden, generator=generator) / model.hidden**0.5

    def __call__(self, x: Tensor) -> Tensor:
        self.chosen, shares = self.choose(x)
        return self.run(x, self.chosen, shares, len(x))

    def choose(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return route(x, self._gate, None, TOP_K, softmax=False, normalise=True, factor=1.0)

    def run(self, x: Tensor, slots: Tensor, shares: Tensor, num_tokens: int, base: Tensor | None = None) -> Tensor:
        is_own = slots // self.placement.slots_per_set == self.placement.sets.rank
        return (x * (slots * shares * is_own).sum(1, keepdim=True)).to(x.dtype)

    def expert_tensors(self) -> list[Tensor]:
        return []


def count_sent_bytes(ranks: Ranks) -> list[list[int]]:
    """[models, dispatchers]: what this rank hands to the collectives for other ranks."""
    group = ranks.tp
    generator = torch.Generator().manual_seed(1 + group.rank)
    counted = []
    for model in MODELS:
        layer = ScalingExperts(model, group)
        x = torch.randn(TOKENS_A_RANK, model.hidden, generator=generator).bfloat16()
        chosen, shares = layer.choose(x)
        expected = x * (chosen * shares).sum(1, keepdim=True)
        totals = []
        for dispatcher in (AllGather(), AllToAll()):
            with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
                output = dispatcher.feed(layer, x, Lanes(group, [TOKENS_A_RANK] * group.size))
            torch.testing.assert_close(output, expected.bfloat16())
            sent = [(call.args[1], call.args[3]) for call in exchange.call_args_list]
            totals.append(sum(rows[0].nbytes * (len(rows) - counts[group.rank]) for rows, counts in sent))
        counted.append(totals)
    return counted


def dispatch() -> None:
    print("| Model | Ranks | allgather_reducescatter, KiB a token | all_to_all | Ratio |")
    for size in (8, 32):
        by_model = np.mean(on_ranks(ParallelLayout(tp=size), count_sent_bytes, device="cpu"), axis=0)
        for model, (to_all, to_holders) in zip(MODELS, by_model / TOKENS_A_RANK / 1024, strict=True):
            print(f"| {model.name} | {size} | {to_all:.0f} | {to_holders:.0f} | {to_holders / to_all:.2f} |")


def balance_layer(model: Model, size: int, num_redundant: int, seed: int) -> tuple[float, float, int, float]:
    """The imbalance before and after, the slots that changed, and the seconds of planning."""
    generator = torch.Generator().manual_seed(seed)
    popularity = torch.randn(model.num_experts, generator=generator).exp()
    counted, later = torch.multinomial(popularity.expand(1 << 15, -1), TOP_K, generator=generator).chunk(2)
    placement = Placement(model.num_experts, Group(0, size), num_redundant, CPU)

    def imbalance() -> float:
        loads = (placement.slots(later) // placement.slots_per_set).flatten().bincount()
        return float(loads.max() * size / loads.sum())

    before = imbalance()
    began = time.process_time()
    planned = rebalance(placement.experts, counted.flatten().bincount(minlength=model.num_experts).numpy(), size)
    seconds = time.process_time() - began
    num_moved = int(np.not_equal(planned, placement.experts).sum())
    placement.move(planned, [], Group(0, size))
    return before, imbalance(), num_moved, seconds


def balance() -> None:
    print("| Model | Ranks | Spare slots | Before | After | After, worst layer | Experts moved | Planning, ms |")
    for model, size, num_redundant in product(MODELS, (8, 32), (0, 32)):
        layers = np.array([balance_layer(model, size, num_redundant, seed) for seed in range(24)])
        before, after, num_moved, seconds = layers.mean(0)
        figures = f"{before:.2f} | {after:.2f} | {layers[:, 1].max():.2f} | {num_moved:.0f} | {1e3 * seconds:.1f}"
        print(f"| {model.name} | {size} | {num_redundant} | {figures} |")


def main() -> None:
    parts = {"announce": announce, "dispatch": dispatch, "balance": balance}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()


if __name__ == "__main__":
    main()
