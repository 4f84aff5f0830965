"""Joins the engine's processes into groups, and carries rank 0's decisions to the others."""

import os
from dataclasses import dataclass, field

import torch
import torch.distributed as dist

from llm_service.parallel.group import Group
from modeling.device import choose_device

_FIRST_FRAME_BYTES = 8192  # holds a decode step, so that most steps cost one broadcast


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    tp: Group = field(default_factory=Group)
    control: Group = field(default_factory=Group)  # every rank, over gloo, for tensors on the CPU
    num_sharing_device: int = 1

    @property
    def can_capture(self) -> bool:
        """Whether a CUDA graph can hold the collectives. Gloo's run on the host."""
        return self.device.type == "cuda" and self.num_sharing_device == 1

    def share_bytes(self, data: bytes = b"") -> bytes:
        """Rank 0's `data`, on every rank."""
        room = _FIRST_FRAME_BYTES - 8
        head = self._share(len(data).to_bytes(8, "little") + data[:room], _FIRST_FRAME_BYTES)
        size = int.from_bytes(head[:8], "little")
        return head[8 : 8 + size] + (self._share(data[room:], size - room) if size > room else b"")

    def least(self, value: int) -> int:
        return int(self.control.gather(torch.tensor([value]), 0).min())

    def _share(self, data: bytes, size: int) -> bytes:
        buffer = bytearray(data.ljust(size, b"\0"))
        self.control.broadcast(torch.frombuffer(buffer, dtype=torch.uint8))
        return bytes(buffer)


def join(device_name: str, rendezvous: str) -> Ranks:
    """Joins as the rank that the environment names, in torchrun's variables."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device, num_sharing = choose_device(device_name), int(os.environ["LOCAL_WORLD_SIZE"])
    if device.type == "cuda":
        num_gpus = torch.cuda.device_count() - device.index
        device = torch.device("cuda", device.index + int(os.environ["LOCAL_RANK"]) % num_gpus)
        num_sharing = -(-num_sharing // num_gpus)
        torch.cuda.set_device(device)
    if size == 1:
        return Ranks(device)
    dist.init_process_group("gloo", rendezvous, rank=rank, world_size=size)
    # NCCL refuses two ranks on one GPU.
    handle = dist.new_group(backend="nccl") if device.type == "cuda" and num_sharing == 1 else None
    return Ranks(device, Group(rank, size, handle), Group(rank, size), num_sharing)
