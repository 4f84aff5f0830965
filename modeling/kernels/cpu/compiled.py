"""Compiled namesakes of the torch twins, for a CPU's decode step.

With a few tokens, torch spends longer on dispatch than on arithmetic, and reads weights at a third of the memory's
speed. The loops are given addresses, because a NumPy view of each tensor would cost as much as most of them.
"""

import platform
import struct
from collections.abc import Iterable

import numpy as np
import torch
from llvmlite.binding import get_host_cpu_features
from torch import Tensor

from modeling.kernels import activation, matmul, norm, paged
from modeling.kernels.cpu import loops
from modeling.kernels.cpu.threads import HAS_THREADS, in_threads
from modeling.matrix import Matrix, as_int8

_LIKE = {
    torch.float32: np.empty(0, "f4"),
    torch.bfloat16: np.empty(0, "u2"),
    torch.float16: np.empty(0, "i2"),
    torch.int8: np.empty(0, "i1"),
}


def narrow_dtypes() -> tuple[torch.dtype, ...]:
    """The 16-bit types of weights that the loops can multiply with float32 tokens on this machine."""
    if not HAS_THREADS:
        return ()
    converts_float16 = platform.machine() in ("aarch64", "arm64") or get_host_cpu_features().get("f16c")
    return (torch.bfloat16, torch.float16) if converts_float16 else (torch.bfloat16,)


def install(dtype: torch.dtype, *, int8: bool, narrow: Iterable[torch.dtype] = ()) -> None:
    """Compiles these, or finds them in numba's cache, and has this process use them from now on.

    `narrow` has the types of any weights that are held in fewer bits than `dtype`.
    """
    if not HAS_THREADS:
        return
    x = torch.ones(1, 1, 2, dtype=dtype)
    index = torch.tensor([0, 1], dtype=torch.int32)
    matrix = Matrix("plain", x[0])
    cache = x[None].clone()
    packed_matmul(x[0], as_int8(matrix) if int8 else matrix)
    for stored in narrow:
        packed_matmul(x[0], Matrix("plain", x[0].to(stored)))
    rms_norm(x, x[0, 0], 1.0)
    silu_gate(x[0])
    loops.in_turn()
    rotate_and_store(x, x, x, torch.ones(1, 2), cache, cache, index)
    paged_attention(x, cache, cache, index[None], paged.Sequences(index, index[1:], 1, 1), 1.0)
    for kernel in (
        activation.silu_gate,
        matmul.packed_matmul,
        norm.rms_norm,
        norm.add_rms_norm,
        paged.rotate_and_store,
        paged.paged_attention,
    ):
        kernel.compiled = globals()[kernel.twin.__name__]


def packed_matmul(x: Tensor, matrix: Matrix) -> Tensor:
    x = x.contiguous()
    data = matrix.data.contiguous()
    num_outputs, width = matrix.data.shape
    assert x.shape[-1] == width and matrix.scale is None
    out = x.new_empty(*x.shape[:-1], num_outputs)
    addresses = x.data_ptr(), data.data_ptr(), _address(matrix.row_scale), out.data_ptr()
    arguments = struct.pack("7q", *addresses, x.numel() // width, num_outputs, width)
    in_threads(loops.matmul(_LIKE[x.dtype].dtype, _LIKE[data.dtype].dtype), arguments)
    return out


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return add_rms_norm(x, None, weight, eps)


def add_rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    if weight.dtype != x.dtype or not (residual is None or (residual.dtype == x.dtype and residual.is_contiguous())):
        return norm.rms_norm.twin(x if residual is None else residual.add_(x), weight, eps)
    x, width = x.contiguous(), x.shape[-1]
    out = torch.empty_like(x)
    addresses = x.data_ptr(), _address(residual), _address(weight), out.data_ptr()
    in_threads(loops.norm(_LIKE[x.dtype].dtype), struct.pack("6qf", *addresses, x.numel() // width, width, eps))
    return out


def silu_gate(x: Tensor) -> Tensor:
    x = x.contiguous()
    width = x.shape[-1] // 2
    out = x.new_empty(*x.shape[:-1], width)
    arguments = struct.pack("4q", x.data_ptr(), out.data_ptr(), out.numel() // width, width)
    in_threads(loops.silu_gate(_LIKE[x.dtype].dtype), arguments)
    return out


def rotate_and_store(
    q: Tensor, k: Tensor, v: Tensor, turns: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor,
    k_factor: float = 1.0, v_factor: float = 1.0,
) -> None:  # fmt: skip
    if k_cache.dtype != q.dtype:
        paged.rotate_and_store.twin(q, k, v, turns, k_cache, v_cache, slots, k_factor, v_factor)
        return
    assert q.stride(2) == k.stride(2) == v.stride(2) == 1
    turns = turns.contiguous()
    slots = _indices(slots)
    half = turns.shape[1] // 2
    for x, num_turned, cache, factor in ((q, half, None, 1.0), (k, half, k_cache, k_factor), (v, 0, v_cache, v_factor)):
        arguments = struct.pack(
            "10qf", x.data_ptr(), *x.shape, *x.stride()[:2], turns.data_ptr(), num_turned, _address(cache),
            slots.data_ptr(), factor,
        )  # fmt: skip
        in_threads(loops.rotate_and_store(_LIKE[q.dtype].dtype), arguments)


def paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, sequences: paged.Sequences, scale: float,
    window: int | None = None, sinks: Tensor | None = None, out_factor: float = 1.0, room: Tensor | None = None,
) -> Tensor:  # fmt: skip
    if k_cache.dtype != q.dtype:
        return paged.paged_attention.twin(q, k_cache, v_cache, table, sequences, scale, window, sinks, out_factor)
    assert q.stride(2) == 1
    starts = _indices(sequences.starts)
    lengths = _indices(sequences.lengths)
    table = _indices(table)
    out = q.new_empty(*q.shape[:2], v_cache.shape[3])
    arguments = struct.pack(
        "19q2f", q.data_ptr(), *q.stride()[:2], _address(k_cache), _address(v_cache), *k_cache.shape[1:],
        table.data_ptr(), table.stride(0), starts.data_ptr(), lengths.data_ptr(), len(lengths), _address(sinks),
        out.data_ptr(), *out.shape, window or 0, scale, out_factor,
    )  # fmt: skip
    in_threads(loops.attend(_LIKE[q.dtype].dtype), arguments)
    return out


def _address(tensor: Tensor | None) -> int:
    assert tensor is None or tensor.is_contiguous()
    return 0 if tensor is None else tensor.data_ptr()


def _indices(tensor: Tensor) -> Tensor:
    return tensor.int().contiguous()
