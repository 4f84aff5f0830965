"""Joins the engine's processes into groups, and carries rank 0's decisions to the others."""

import os
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist

from llm_service.parallel import heartbeat
from llm_service.parallel.group import Group
from llm_service.parallel.layout import ParallelLayout
from modeling.device import choose_device

T = TypeVar("T")
_FIRST_FRAME_BYTES = 8192  # holds a decode step, so that most steps cost one broadcast
_LOADED_WITHIN = timedelta(hours=12)  # hosts download their shards at different speeds


@dataclass(frozen=True)
class Ranks:
    """Rank r is in stage r // tp. The stages form a ring, since the first holds the head and samples."""

    device: torch.device
    tp: Group = field(default_factory=Group)  # this stage
    control: Group = field(default_factory=Group)  # every rank, over gloo, for tensors on the CPU
    num_sharing_device: int = 1
    stage: Group = field(default_factory=Group)  # only a place: it has no collectives
    inflow: Group = field(default_factory=Group)  # with our peer in the stage before
    outflow: Group = field(default_factory=Group)  # with our peer in the stage after
    world: Group = field(default_factory=Group)  # every rank, for tensors on the device
    ep: int = 1
    dp_attention: bool = False

    @property
    def lane(self) -> int:
        return self.tp.rank if self.dp_attention else 0

    @property
    def can_capture(self) -> bool:
        """Whether a CUDA graph can hold a step. Gloo's collectives run on the host, and lanes differ in length."""
        return self.device.type == "cuda" and self.num_sharing_device == 1 and not self.dp_attention

    def share_bytes(self, data: bytes = b"", source: int = 0) -> bytes:
        """That rank's `data`, on every rank."""
        room = _FIRST_FRAME_BYTES - 8
        head = self._share(len(data).to_bytes(8, "little") + data[:room], _FIRST_FRAME_BYTES, source)
        size = int.from_bytes(head[:8], "little")
        return head[8 : 8 + size] + (self._share(data[room:], size - room, source) if size > room else b"")

    def collect(self, value: T, kind: Any) -> list[T]:
        """Every rank's `value`, whose type is `kind`."""
        if self.control.size == 1:
            return [value]
        shared = (
            self.share_bytes(msgspec.msgpack.encode(value) if source == self.control.rank else b"", source)
            for source in range(self.control.size)
        )
        return [msgspec.msgpack.decode(data, type=kind) for data in shared]

    def _share(self, data: bytes, size: int, source: int) -> bytes:
        buffer = bytearray(data.ljust(size, b"\0"))
        self.control.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), source)
        return bytes(buffer)


def rank_devices(device_name: str, count: int) -> list[torch.device]:
    """Of one host's ranks. They share GPUs if there are too few."""
    first = choose_device(device_name)
    if first.type == "cpu":
        return [first] * count
    num_gpus = torch.cuda.device_count() - first.index
    return [torch.device("cuda", first.index + rank % num_gpus) for rank in range(count)]


def join(device_name: str, rendezvous: str, layout: ParallelLayout) -> Ranks:
    """Joins as the rank that the environment names, in torchrun's variables."""
    rank, size, num_local = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    devices = rank_devices(device_name, num_local)
    device, num_sharing = devices[int(os.environ["LOCAL_RANK"])], -(-num_local // len(set(devices)))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if size == 1:
        return Ranks(device)
    dist.init_process_group("gloo", rendezvous, _LOADED_WITHIN, rank=rank, world_size=size)
    if num_local < size:
        heartbeat.start()
    dist.all_reduce(most := torch.tensor(num_sharing), dist.ReduceOp.MAX)  # so that all hosts choose one back end
    num_sharing = int(most)
    fastest = "nccl" if device.type == "cuda" and num_sharing == 1 else "gloo"  # NCCL refuses two ranks on one GPU

    def form(members: list[int], backend: str = fastest) -> Group | None:
        """Every rank must take part in forming every group."""
        handle = dist.new_group(members, backend=backend) if len(members) > 1 else None
        return Group(sorted(members).index(rank), len(members), handle) if rank in members else None

    tp, everyone = layout.tp, list(range(size))
    stages = [form(everyone[first : first + tp]) for first in range(0, size, tp)]
    edges = [form([source, source + tp]) for source in range(size - tp)]
    # The first stage takes a step's few results only after it has sent later steps, and NCCL needs one order on all.
    edges += [form([size - tp + first, first], "gloo") if layout.pp > 1 else None for first in range(tp)]
    own = stages[rank // tp] or Group()
    return Ranks(
        device,
        own,
        Group(rank, size),
        num_sharing,
        Group(rank // tp, layout.pp),
        edges[rank - tp] or Group(),
        edges[rank] or Group(),
        (form(everyone) if layout.pp > 1 else own) or Group(),
        layout.ep,
        layout.dp_attention and tp > 1,
    )
