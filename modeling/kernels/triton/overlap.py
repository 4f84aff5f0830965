"""Programmatic dependent launch: from Hopper on, a kernel may start while the one before it is still running.

A decode step is hundreds of kernels of a few microseconds, so this hides much of its time. A kernel that is launched
with `launch_pdl=can_overlap()` must call `await_inputs` before it writes anything, and before it reads
anything that is newer than the step's batch.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from modeling.kernels.triton.card import INTERPRETED, this_card

LINE_BITS = tl.constexpr(1024)  # of the L2 cache


def can_overlap() -> bool:
    return this_card().capability >= 90


@triton.jit
def await_inputs() -> None:
    """Waits for the kernel before, and lets the next one start."""
    if not INTERPRETED and cuda_capability_geq(9):
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def await_inputs_briefly() -> None:
    """For a very short kernel: lets the next one start at once, so that it has time to fetch its weights."""
    if not INTERPRETED and cuda_capability_geq(9):
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def finish_beside() -> None:
    """Ends a kernel that ran beside the one before it, which called `await_inputs` and wrote nothing that it needs.

    The next kernel then waits for both. Such a kernel has not refreshed its L1 cache, so it loads with ".cg".
    """
    if not INTERPRETED and cuda_capability_geq(9) and (tl.program_id(0) == 0) & (tl.program_id(1) == 0):
        tl.extra.cuda.gdc_wait()


@triton.jit
def prefetch_lines(places: tl.tensor) -> None:
    """Starts to bring the line at each of these pointers into the L2 cache."""
    if not INTERPRETED:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [places], tl.int32, is_pure=False, pack=1)


@triton.jit
def prefetch(first: tl.tensor, count: tl.tensor) -> None:
    """Starts to bring `count` elements into the L2 cache, rounded inwards to whole 16 bytes."""
    if not INTERPRETED and cuda_capability_geq(9):
        address = (first.to(tl.int64) + 15) & -16
        num_bytes = ((first + count).to(tl.int64) & -16) - address
        if num_bytes > 0:
            tl.inline_asm_elementwise(
                """{ .reg .pred leader; mov.u32 $0, %tid.x; setp.eq.u32 leader, $0, 0;
                @leader cp.async.bulk.prefetch.L2.global [$1], $2; }""",
                "=&r,l,r", [address, num_bytes.to(tl.int32)], tl.int32, is_pure=False, pack=1,
            )  # fmt: skip
