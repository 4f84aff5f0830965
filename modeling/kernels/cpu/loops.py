"""The loops behind `compiled.py`, which numba compiles for this CPU. All arithmetic is float32.

A tensor comes as its address, and `like` is an empty array of its type: bfloat16 is uint16, and float16 is int16.
Each loop is a C function that every thread of an OpenMP team calls, with the address of its packed arguments.
"""

from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic, overload

_FLOAT = np.empty(0, np.float32)
_INDEX = np.empty(0, np.int32)
_WORD = np.empty(0, np.int64)
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "fastmath": {"reassoc", "contract"}}
_thread = numba.types.ExternalFunction("omp_get_thread_num", numba.int32())
_num_threads = numba.types.ExternalFunction("omp_get_num_threads", numba.int32())
_barrier = numba.types.ExternalFunction("GOMP_barrier", numba.void())


def _as_c_function(function: Any, name: str) -> Any:
    function.__qualname__ = name  # closures of one name would share a symbol when they are loaded from the cache
    return numba.cfunc("void(int64)", cache=True, **_OPTIONS)(function)


@intrinsic
def _at(_: Any, address: Any, like: Any) -> Any:
    """A pointer to values like those of the array."""
    pointer = numba.types.CPointer(like.dtype)
    return pointer(address, like), lambda c, builder, _, args: builder.inttoptr(args[0], c.get_value_type(pointer))


@intrinsic
def _call(_: Any, address: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        loop = ir.FunctionType(ir.VoidType(), [ir.IntType(64)])
        builder.call(builder.inttoptr(args[0], loop.as_pointer()), [args[1]])
        return context.get_dummy_value()

    return numba.void(address, arguments), generate


@intrinsic
def _from_float16(_: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fpext(builder.bitcast(args[0], ir.HalfType()), ir.FloatType())

    return numba.float32(bits), generate


def _get(pointer: Any, index: Any) -> Any: ...
def _put(pointer: Any, index: Any, value: Any) -> None: ...


@overload(_get)
def _get_as_float32(pointer, index):
    if pointer.dtype == numba.uint16:  # bfloat16
        return lambda pointer, index: np.uint32(pointer[index] << 16).view(np.float32)
    if pointer.dtype == numba.int16:
        return lambda pointer, index: _from_float16(pointer[index])
    return lambda pointer, index: np.float32(pointer[index])


@overload(_put)
def _put_rounded(pointer, index, value):
    def put(pointer, index, value):
        pointer[index] = value

    def put_bfloat16(pointer, index, value):
        bits = np.float32(value).view(np.uint32)
        pointer[index] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16

    return put_bfloat16 if pointer.dtype == numba.uint16 else put


@numba.njit(**_OPTIONS)
def _gather(pointer, starts, i):
    a, b, c, d = starts
    return _get(pointer, a + i), _get(pointer, b + i), _get(pointer, c + i), _get(pointer, d + i)


@numba.njit(**_OPTIONS)
def _add(sums, four, factor):
    return (
        sums[0] + four[0] * factor,
        sums[1] + four[1] * factor,
        sums[2] + four[2] * factor,
        sums[3] + four[3] * factor,
    )


@numba.njit(**_OPTIONS)
def _own_part(count):
    return range(count * _thread() // _num_threads(), count * (_thread() + 1) // _num_threads())


@cache
def matmul(dtype, stored_dtype):
    like = np.empty(0, dtype)
    stored = np.empty(0, stored_dtype)

    def run(arguments):
        x, data, scale, out, num_tokens, num_outputs, width = numba.carray(_at(arguments, _WORD), 7)
        tokens = np.empty((num_tokens, width), np.float32)
        quarter = (num_outputs + 3) // 4
        for token in range(num_tokens):
            for i in range(width):
                tokens[token, i] = _get(_at(x, like), token * width + i)
        for first in _own_part(quarter):
            _multiply_rows(tokens, _at(data, stored), scale, _at(out, like), first, quarter, num_outputs)

    return _as_c_function(run, f"matmul_{dtype}_{stored_dtype}")


@numba.njit(**_OPTIONS)
def _multiply_rows(tokens, weights, scale, out, first, gap, num_outputs):
    """Four rows, far apart so that memory streams each, times four tokens at a time while they last."""
    (num_tokens, width) = tokens.shape
    last = num_outputs - 1
    zero = np.float32(0)
    rows = first, min(first + gap, last), min(first + 2 * gap, last), min(first + 3 * gap, last)
    starts = rows[0] * width, rows[1] * width, rows[2] * width, rows[3] * width

    def write(token, sums):
        for j in range(4):
            _put(out, token * num_outputs + rows[j], sums[j] * _at(scale, _FLOAT)[rows[j]] if scale else sums[j])

    for token in range(0, num_tokens - 3, 4):
        a = b = c = d = (zero, zero, zero, zero)
        for i in range(width):
            four = _gather(weights, starts, i)
            a, b = _add(a, four, tokens[token, i]), _add(b, four, tokens[token + 1, i])
            c = _add(c, four, tokens[token + 2, i])
            d = _add(d, four, tokens[token + 3, i])
        for j, sums in enumerate((a, b, c, d)):
            write(token + j, sums)
    for token in range(num_tokens // 4 * 4, num_tokens):
        a = (zero, zero, zero, zero)
        for i in range(width):
            a = _add(a, _gather(weights, starts, i), tokens[token, i])
        write(token, a)


@cache
def norm(dtype):
    like = np.empty(0, dtype)

    def run(arguments):
        words = numba.carray(_at(arguments, _WORD), 6)
        x, residual, weight, out, num_rows, width = words
        eps = _at(arguments + words.nbytes, _FLOAT)[0]
        source = _at(residual or x, like)
        for row in _own_part(num_rows):
            start = row * width
            if residual:
                for i in range(start, start + width):
                    _put(source, i, _get(source, i) + _get(_at(x, like), i))
            squares = np.float32(0)
            for i in range(start, start + width):
                squares += _get(source, i) * _get(source, i)
            factor = np.float32(1 / np.sqrt(squares / width + eps))
            for i in range(width):
                _put(_at(out, like), start + i, _get(source, start + i) * factor * _get(_at(weight, like), i))

    return _as_c_function(run, f"norm_{dtype}")


@cache
def silu_gate(dtype):
    like = np.empty(0, dtype)

    def run(arguments):
        x, out, num_rows, width = numba.carray(_at(arguments, _WORD), 4)
        for row in range(num_rows):
            for i in _own_part(width):
                gate = _get(_at(x, like), 2 * row * width + i)
                up = _get(_at(x, like), (2 * row + 1) * width + i)
                _put(_at(out, like), row * width + i, gate / (np.float32(1) + np.exp(-gate)) * up)

    return _as_c_function(run, f"silu_gate_{dtype}")


@cache
def rotate_and_store(dtype):
    """For queries, keys or values. With a `half` of 0 nothing turns, and with no cache nothing is stored."""
    like = np.empty(0, dtype)

    def run(arguments):
        words = numba.carray(_at(arguments, _WORD), 10)
        x, num_tokens, num_heads, width, token_stride, head_stride, turns, half, cache, slots = words
        factor = _at(arguments + words.nbytes, _FLOAT)[0]
        values = _at(x, like)
        for job in _own_part(num_tokens * num_heads):
            token, head = divmod(job, num_heads)
            start = token * token_stride + head * head_stride
            for i in range(half):
                cos = _at(turns, _FLOAT)[2 * token * half + i]
                sin = _at(turns, _FLOAT)[(2 * token + 1) * half + i]
                first = _get(values, start + i)
                second = _get(values, start + half + i)
                _put(values, start + i, first * cos - second * sin)
                _put(values, start + half + i, second * cos + first * sin)
            if cache:
                target = (_at(slots, _INDEX)[token] * num_heads + head) * width
                for i in range(width):
                    _put(_at(cache, like), target + i, _get(values, start + i) * factor)

    return _as_c_function(run, f"rotate_and_store_{dtype}")


@cache
def in_turn():
    """Runs a list of loops, each as its address and that of its arguments, in one team of threads."""

    def run(arguments):
        words = _at(arguments, _WORD)
        for index in range(words[0]):
            _call(words[2 * index + 1], words[2 * index + 2])
            _barrier()

    return _as_c_function(run, "in_turn")


@cache
def attend(dtype):
    like = np.empty(0, dtype)

    def run(arguments):
        words = numba.carray(_at(arguments, _WORD), 19)
        q, token_stride, head_stride, k_cache, v_cache, page, kv_heads, k_width, table, table_stride = words[:10]
        starts, lengths, num_sequences, sinks, out, num_tokens, heads, v_width, window = words[10:]
        scale, out_factor = numba.carray(_at(arguments + words.nbytes, _FLOAT), 2)
        for job in _own_part(heads * num_tokens):
            head, token = divmod(job, num_tokens)
            sequence, end = _find_token(token, _at(starts, _INDEX), _at(lengths, _INDEX), num_sequences)
            cells = _find_cells(_at(table + 4 * sequence * table_stride, _INDEX), end, window, page, kv_heads)
            cells += head // (heads // kv_heads)
            query = _at(q + like.itemsize * (token * token_stride + head * head_stride), like)
            sink = _at(sinks, _FLOAT)[head] if sinks else np.float32(-np.inf)
            weights = _weigh(query, _at(k_cache, like), cells, k_width, scale, sink)
            mixed = _mix(weights, _at(v_cache, like), cells, v_width)
            for i in range(v_width):
                _put(_at(out, like), (token * heads + head) * v_width + i, mixed[i] * out_factor)

    return _as_c_function(run, f"attend_{dtype}")


@numba.njit(**_OPTIONS)
def _find_token(token, starts, lengths, num_sequences):
    """Its sequence, and the position after its own. Padding, and a token of no sequence, see nothing."""
    for sequence in range(num_sequences):
        if starts[sequence] <= token < starts[sequence + 1]:
            return sequence, max(0, lengths[sequence] - (starts[sequence + 1] - 1 - token))
    return 0, 0


@numba.njit(**_OPTIONS)
def _find_cells(pages, end, window, page, kv_heads):
    """Where the first KV head of each visible position lies."""
    first = max(0, end - window) if window else 0
    cells = np.empty(end - first, np.int64)
    for number in range(first // page, (end + page - 1) // page):
        for position in range(max(first, number * page), min(end, (number + 1) * page)):
            cells[position - first] = ((pages[number] - number) * page + position) * kv_heads
    return cells


@numba.njit(**_OPTIONS)
def _weigh(query, keys, cells, width, scale, sink):
    scores = np.empty(len(cells), np.float32)
    peak = sink
    for j, cell in enumerate(cells):
        total = np.float32(0)
        for i in range(width):
            total += _get(query, i) * _get(keys, cell * width + i)
        scores[j] = total * scale
        peak = max(peak, scores[j])
    weights = np.exp(scores - peak)
    return weights / (weights.sum() + np.exp(sink - peak))


@numba.njit(**_OPTIONS)
def _mix(weights, values, cells, width):
    mixed = np.zeros(width, np.float32)
    for j, cell in enumerate(cells):
        weight = weights[j]
        for i in range(width):
            mixed[i] += weight * _get(values, cell * width + i)
    return mixed
