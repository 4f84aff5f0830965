"""Joins the engine's processes into groups, and carries rank 0's decisions to the others."""

import os
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from llm_service.parallel import heartbeat
from llm_service.parallel.group import Group
from llm_service.parallel.layout import ParallelLayout
from llm_service.parallel.symmetric import checked_symmetric_sum
from modeling.device import choose_device

T = TypeVar("T")
_FIRST_FRAME_BYTES = 8192  # holds a decode step, so that most steps cost one broadcast
_LENGTH_BYTES = 8
_LOADED_WITHIN = timedelta(hours=12)  # hosts download their shards at different speeds


class _Place(NamedTuple):
    host: int  # its first rank
    nccl_host: str | None
    gpu: int | None
    num_sharing: int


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
    uses_gloo: bool = False  # for tensors on the device too
    layout: ParallelLayout = field(default_factory=ParallelLayout)  # for how experts are reached and balanced

    @property
    def lane(self) -> int:
        return self.tp.rank if self.dp_attention else 0

    @property
    def can_capture(self) -> bool:
        """Whether a CUDA graph can hold a step. Gloo's collectives run on the host."""
        return self.device.type == "cuda" and not self.uses_gloo

    def warm_up(self) -> None:
        """Uses the communicators in the ways that a forward pass does not."""
        self.tp.warm_up(self.device, all_to_all=self.dp_attention or self.layout.enable_eplb)
        if self.stage.size > 1:
            self.world.warm_up(self.device)

    def pass_on(self, x: Tensor) -> None:
        """To the next stage, without waiting for it. The last stage's results go to the first, over gloo.

        They reach the host here. Given a tensor on a GPU, gloo would wait for it in a CUDA call on a thread of its own.
        Meanwhile this thread starts to receive the next step, and may then load a kernel, which can hold up CUDA calls
        until the GPU is idle. The GPU waits for the first stage, and that for these results, so they could deadlock.
        """
        self.outflow.post(x.cpu() if self.stage.rank == self.stage.size - 1 else x)

    def receive(self, x: Tensor) -> Tensor:
        """Fills `x` with what the stage before has passed on."""
        source = 1 - self.inflow.rank
        if self.stage.rank or x.is_cpu:
            return self.inflow.broadcast(x, source)
        staged = torch.empty(x.shape, dtype=x.dtype, pin_memory=True)
        return x.copy_(self.inflow.broadcast(staged, source), non_blocking=True)

    def share_bytes(self, data: bytes = b"", source: int = 0) -> bytes:
        """That rank's `data`, on every rank."""
        if self.control.rank == source:
            for frame in _frames(data):
                self.control.broadcast(frame, source)
            return data
        head = self._receive_frame(_FIRST_FRAME_BYTES, source)
        size = int.from_bytes(head[:_LENGTH_BYTES], "little")
        num_left = _LENGTH_BYTES + size - _FIRST_FRAME_BYTES
        return head[_LENGTH_BYTES:][:size] + (self._receive_frame(num_left, source) if num_left > 0 else b"")

    def post_bytes(self, data: bytes) -> None:
        """The source's side of `share_bytes`, without waiting for the others."""
        for frame in _frames(data):
            self.control.post(frame)

    def collect(self, value: T, kind: Any) -> list[T]:
        """Every rank's `value`, whose type is `kind`."""
        if self.control.size == 1:
            return [value]
        shared = (
            self.share_bytes(msgspec.msgpack.encode(value) if source == self.control.rank else b"", source)
            for source in range(self.control.size)
        )
        return [msgspec.msgpack.decode(data, type=kind) for data in shared]

    def _receive_frame(self, size: int, source: int) -> bytes:
        buffer = bytearray(size)
        self.control.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), source)
        return bytes(buffer)


def _frames(data: bytes) -> list[Tensor]:
    """The first has a fixed size, and begins with the length."""
    whole = bytearray(len(data).to_bytes(_LENGTH_BYTES, "little") + data).ljust(_FIRST_FRAME_BYTES, b"\0")
    tensor = torch.frombuffer(whole, dtype=torch.uint8)
    return [tensor] if len(whole) == _FIRST_FRAME_BYTES else list(tensor.tensor_split([_FIRST_FRAME_BYTES]))


def rank_devices(device_name: str, count: int) -> list[torch.device]:
    """Of one host's ranks. They share GPUs if there are too few."""
    first = choose_device(device_name)
    if first.type == "cpu":
        return [first] * count
    num_gpus = torch.cuda.device_count() - first.index
    return [torch.device("cuda", first.index + rank % num_gpus) for rank in range(count)]


def join(device_name: str, rendezvous: str, layout: ParallelLayout) -> Ranks:
    """Joins as the rank that the environment names, in torchrun's variables."""
    rank = int(os.environ["RANK"])
    size = int(os.environ["WORLD_SIZE"])
    local_rank = int(os.environ["LOCAL_RANK"])
    num_local = int(os.environ["LOCAL_WORLD_SIZE"])
    devices = rank_devices(device_name, num_local)
    device = devices[local_rank]
    num_sharing = -(-num_local // len(set(devices)))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if size == 1:
        return Ranks(device)
    dist.init_process_group("gloo", rendezvous, _LOADED_WITHIN, rank=rank, world_size=size)
    if num_local < size:
        heartbeat.start()
    control = Group(rank, size)
    # NCCL refuses two ranks on one GPU, unless NCCL_HOSTID makes it take them for different hosts.
    place = _Place(rank - local_rank, os.environ.get("NCCL_HOSTID"), device.index, num_sharing)
    places = Ranks(device, control=control).collect(place, _Place)
    num_nccl_places = len({(each.nccl_host or each.host, each.gpu) for each in places})
    fastest = "nccl" if device.type == "cuda" and num_nccl_places == size else "gloo"

    def form(members: list[int], backend: str = fastest) -> Group | None:
        """Every rank must take part in forming every group."""
        handle = dist.new_group(members, backend=backend) if len(members) > 1 else None
        return Group(sorted(members).index(rank), len(members), handle) if rank in members else None

    tp = layout.tp
    everyone = list(range(size))
    stages = [form(everyone[first : first + tp]) for first in range(0, size, tp)]
    edges = [form([source, source + tp]) for source in range(size - tp)]
    # The first stage takes a step's few results only after it has sent later steps, and NCCL needs one order on all.
    edges += [form([size - tp + first, first], "gloo") if layout.pp > 1 else None for first in range(tp)]
    own = stages[rank // tp] or Group()
    is_on_one_host = len({each.host for each in places[rank - own.rank :][:tp]}) == 1
    if own.handle and fastest == "nccl" and is_on_one_host and not layout.disable_custom_all_reduce:
        own = replace(own, symmetric_sum=checked_symmetric_sum(own.handle, device))
    return Ranks(
        device,
        tp=own,
        control=control,
        num_sharing_device=max(each.num_sharing for each in places),
        stage=Group(rank // tp, layout.pp),
        inflow=edges[rank - tp] or Group(),
        outflow=edges[rank] or Group(),
        world=(form(everyone) if layout.pp > 1 else own) or Group(),
        ep=layout.ep,
        dp_attention=layout.dp_attention and tp > 1,
        uses_gloo=fastest == "gloo",
        layout=layout,
    )
