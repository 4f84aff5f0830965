"""Products with INT4 weights, at under two instructions a weight.

Sixteen bits hold the codes of four neighbouring inputs. Phase j is the j-th code of every such word, which a mask
turns into a bfloat16 where it lies. So that no weight need move, tokens are stored phase by phase instead: inputs
0, 4, 8, ..., then 1, 5, 9, ..., and so on. A tile's product is the sum of its four phases' products.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.card import INTERPRETED
from modeling.kernels.triton.overlap import await_inputs, can_overlap, finish_beside
from modeling.kernels.triton.unpacking import load_data, load_scales, repeat
from modeling.matrix import Matrix

# A code alone in a bfloat16 is the subnormal code / 2**133, or 16 times that. One multiply-add, rounded once, makes
# (code - 8) * scale / 2**33 of it.
_UNPACK = tl.constexpr("""{
.reg .b32 upper, factor, zero, slope, slope16, offset;
mov.b32 zero, 0x80008000;
mov.b32 factor, 0x71807180; fma.rn.bf16x2 slope, $5, factor, zero;
mov.b32 factor, 0x6F806F80; fma.rn.bf16x2 slope16, $5, factor, zero;
mov.b32 factor, 0xB080B080; fma.rn.bf16x2 offset, $5, factor, zero;
shr.u32 upper, $4, 8;
and.b32 $0, $4, 0x000F000F; and.b32 $1, $4, 0x00F000F0;
and.b32 $2, upper, 0x000F000F; and.b32 $3, upper, 0x00F000F0;
fma.rn.bf16x2 $0, $0, slope, offset; fma.rn.bf16x2 $1, $1, slope16, offset;
fma.rn.bf16x2 $2, $2, slope, offset; fma.rn.bf16x2 $3, $3, slope16, offset;
}""")
UNPACKED_FACTOR = tl.constexpr(2.0**33)


def takes_phases(matrix: Matrix, dtype: torch.dtype) -> bool:
    has_instructions = dtype == torch.bfloat16 or bool(INTERPRETED)
    return matrix.format == "int4" and has_instructions and matrix.group % 8 == 0 and matrix.num_inputs % 64 == 0


def split_phases(x: Tensor, *, beside: bool = False) -> Tensor:
    """With `beside`, it runs at the same time as the kernel before it."""
    num_tokens, width = x.shape
    out = x.new_empty(num_tokens, width)
    _split_phases[num_tokens, triton.cdiv(width, 4096)](
        x, x.stride(0), out, WIDTH=width, BLOCK=1024, BESIDE=beside, launch_pdl=can_overlap()
    )
    return out


@triton.jit
def input_at(places: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Which input lies at each of these places of a row that is stored phase by phase."""
    return places % (WIDTH // 4) * 4 + places // (WIDTH // 4)


@triton.jit
def load_phases(
    data: tl.tensor, scale: tl.tensor, rows: tl.tensor, step: tl.tensor,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, TILE_IN: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Four times [rows, TILE_IN / 4]: the weights over `UNPACKED_FACTOR`."""
    factors = repeat(load_scales(scale, rows, step, INPUTS, GROUP, RUN, TILE_IN), RUN // 4)
    words = load_data(data.to(tl.pointer_type(tl.int16)), rows, step, INPUTS // 4, TILE_IN // 4)
    if INTERPRETED:
        factors /= UNPACKED_FACTOR
        first, second = ((words & 15) - 8) * factors, ((words >> 4 & 15) - 8) * factors
        third, fourth = ((words >> 8 & 15) - 8) * factors, ((words >> 12 & 15) - 8) * factors
    else:
        first, second, third, fourth = tl.inline_asm_elementwise(
            _UNPACK, "=&r,=&r,=&r,=&r,r,r", [words, factors], (tl.bfloat16,) * 4, is_pure=True, pack=2
        )
    return first, second, third, fourth


@triton.jit
def _split_phases(
    x: tl.tensor, x_stride: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, BESIDE: tl.constexpr
) -> None:
    if not BESIDE:
        await_inputs()
    token = tl.program_id(0).to(tl.int64)
    inputs = tl.program_id(1) * 4 * BLOCK + tl.arange(0, 4 * BLOCK)
    values = tl.load(x + token * x_stride + inputs, inputs < WIDTH, cache_modifier=".cg")
    even, odd = values.reshape(BLOCK, 2, 2).split()
    first, third = even.split()
    second, fourth = odd.split()
    places = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    PHASE: tl.constexpr = WIDTH // 4
    targets = out + token * WIDTH + places
    tl.store(targets, first, places < PHASE)
    tl.store(targets + PHASE, second, places < PHASE)
    tl.store(targets + 2 * PHASE, third, places < PHASE)
    tl.store(targets + 3 * PHASE, fourth, places < PHASE)
    if BESIDE:
        finish_beside()
