"""One rank of the doctor's trial: joins the others as an engine's rank does, and checks and times all-reduces."""

import os
import sys
import time
from pathlib import Path

import torch

from llm_service.parallel.layout import ParallelLayout
from llm_service.parallel.ranks import Ranks, join

_DECODE_BYTES = 16 << 10  # one token's hidden state
_PREFILL_BYTES = 32 << 20


def main(device: str, folder: Path, layout: ParallelLayout) -> None:
    ranks = join(device, f"file://{folder}/rendezvous", layout)
    small = _seconds(ranks, _DECODE_BYTES, repeats=50)
    large = _seconds(ranks, _PREFILL_BYTES, repeats=3)
    if ranks.tp.rank == 0:
        backend = torch.distributed.get_backend(ranks.tp.handle)
        (folder / "result").write_text(
            f"Over {layout.tp} ranks and {backend}, an all-reduce of 16 KiB takes "
            f"{small * 1e6:,.0f} microseconds, and one of 32 MiB runs at {_PREFILL_BYTES / large / 1e9:.2f} GB/s."
        )
    ranks.collect(None, None)  # nobody leaves while another still reads


def _seconds(ranks: Ranks, num_bytes: int, repeats: int) -> float:
    """The first call, which sets the links up, is checked and not timed."""
    group = ranks.tp
    values = torch.full((num_bytes // 4,), group.rank + 1.0, device=ranks.device)
    if not group.sum(values).eq(group.size * (group.size + 1) / 2).all():
        sys.exit(f"Rank {group.rank} got a wrong sum of {num_bytes} bytes.")
    values.zero_()
    started = time.perf_counter()
    for _ in range(repeats):
        group.sum(values)
    values[0].item()  # waits for the device
    return (time.perf_counter() - started) / repeats


if __name__ == "__main__":
    size = int(os.environ["WORLD_SIZE"])
    is_nccl_only = "--disable-custom-all-reduce" in sys.argv
    main(sys.argv[1], Path(sys.argv[2]), ParallelLayout(tp=size, disable_custom_all_reduce=is_nccl_only))
    os._exit(0)  # Python's own exit can abort the process while gloo's threads run, which would read as a failure
