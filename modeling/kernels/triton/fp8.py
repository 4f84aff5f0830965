"""Conversions to and from FP8 (e4m3). On a card without that type, kernels are given its bytes."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from modeling.kernels.triton.card import INTERPRETED, this_card


def readable(x: Tensor) -> Tensor:
    return x.view(torch.uint8) if x.dtype == torch.float8_e4m3fn and not this_card().has_fp8 else x


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    """FP8, or its bytes, as float16, which holds it exactly. Other types stay as they are."""
    if values.dtype == tl.uint8:
        bits = values.to(tl.uint16)
        return ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.float16, bitcast=True) * 256
    elif values.dtype == tl.float8e4nv:
        return values.to(tl.float16)
    else:
        return values


@triton.jit
def widen_pairs(words: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first and the second FP8 of each int16, as float16. Shared memory moves 16 bits far faster than 8."""
    if not INTERPRETED and cuda_capability_geq(8, 9):
        return tl.inline_asm_elementwise(
            """{ .reg .b32 sorted; .reg .b16 first, second; prmt.b32 sorted, $2, 0, 0x3120;
            mov.b32 {first, second}, sorted; cvt.rn.f16x2.e4m3x2 $0, first; cvt.rn.f16x2.e4m3x2 $1, second; }""",
            "=r,=r,r", [words], (tl.float16, tl.float16), is_pure=True, pack=2,
        )  # fmt: skip
    else:
        return widen(words.to(tl.uint8)), widen((words >> 8).to(tl.uint8))


@triton.jit
def narrow(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """From float32 to `dtype`. FP8, or its bytes, saturates."""
    if dtype == tl.float8e4nv or dtype == tl.uint8:
        values = tl.clamp(values, -448.0, 448.0)
        if INTERPRETED or dtype == tl.uint8:
            # Adding and removing a number whose last bit is FP8's rounds to it. The interpreter's own conversion
            # loses the carry.
            power = (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
            large = tl.maximum(power, 2.0**-6) * (1.5 * 2**20)
            values = (values + large) - large
    if dtype == tl.uint8:
        bits = (values / 256).to(tl.float16).to(tl.uint16, bitcast=True)
        return (bits >> 7 & 0x7F | bits >> 8 & 0x80).to(tl.uint8)
    else:
        return values.to(dtype)
