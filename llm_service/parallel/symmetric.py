"""An all-reduce for small tensors, in which each GPU reads the others' memory: torch's symmetric memory."""

import logging

import torch
import torch.distributed as dist
from torch import Tensor

log = logging.getLogger(__name__)

_ONE_SHOT_BYTES = 256 << 10  # up to here each rank sums everything; beyond, each sums a part and they swap parts
_MOST_BYTES = 4 << 20
_ALIGNMENT = 16
_GROUP_SIZES = (2, 4, 8)  # those for which torch has both kernels


class SymmetricSum:
    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        import torch.distributed._symmetric_memory as symmetric_memory  # slow to import

        self._name = group.group_name
        self._buffer = symmetric_memory.empty(_MOST_BYTES, dtype=torch.uint8, device=device)
        self._mapping = symmetric_memory.rendezvous(self._buffer, self._name)

    def takes(self, x: Tensor) -> bool:
        """The answer is the same on every rank."""
        is_aligned = x.nbytes % _ALIGNMENT == 0 and x.storage_offset() == 0 and x.is_contiguous()
        return x.dtype in (torch.bfloat16, torch.float32) and 0 < x.nbytes <= _MOST_BYTES and is_aligned

    def __call__(self, x: Tensor) -> Tensor:
        """In place."""
        flat = x.view(-1)
        shared = self._buffer[: x.nbytes].view(x.dtype)
        if x.nbytes <= _ONE_SHOT_BYTES:
            torch.ops.symm_mem.one_shot_all_reduce_copy_out(shared, flat, "sum", self._name, flat)
        else:
            torch.ops.symm_mem.two_shot_all_reduce_out(shared.copy_(flat), "sum", self._name, flat)
        return x


def checked_symmetric_sum(group: dist.ProcessGroup, device: torch.device) -> SymmetricSum | None:
    """For an NCCL group on one host. None, on all its ranks, unless it gives NCCL's results on all."""
    if group.size() not in _GROUP_SIZES:
        return None

    def holds_everywhere(holds: bool) -> bool:
        dist.all_reduce(verdict := torch.tensor(int(holds), device=device), dist.ReduceOp.MIN, group)
        return bool(verdict)

    try:
        candidate = SymmetricSum(group, device)
    except RuntimeError as error:
        log.info("All-reduces use NCCL, as these GPUs cannot map each other's memory: %s", str(error).split("\n")[0])
        candidate = None
    if not holds_everywhere(candidate is not None) or candidate is None:
        return None
    if not holds_everywhere(_agrees_with_nccl(candidate, group, device)):
        log.warning("All-reduces use NCCL, as symmetric memory gave wrong sums on these GPUs.")
        return None
    return candidate


def _agrees_with_nccl(candidate: SymmetricSum, group: dist.ProcessGroup, device: torch.device) -> bool:
    """On small integers, whose sums are exact in any order."""
    generator = torch.Generator().manual_seed(group.rank())
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        for num_bytes in (_ALIGNMENT, _ONE_SHOT_BYTES, _ONE_SHOT_BYTES + _ALIGNMENT, _MOST_BYTES):
            terms = torch.randint(-16, 16, (num_bytes // dtype.itemsize,), generator=generator).to(device, dtype)
            dist.all_reduce(expected := terms.clone(), group=group)
            results.append(torch.equal(candidate(terms), expected))
    return all(results)
