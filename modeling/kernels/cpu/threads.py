"""Runs compiled loops on torch's own OpenMP threads: one at a time, or a recorded list of them in one call.

A second pool of threads would compete with torch's for the cores.
"""

import ctypes
import struct
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from modeling.kernels.cpu import loops

_PARALLEL = getattr(ctypes.CDLL(None), "GOMP_parallel", None)
HAS_THREADS = _PARALLEL is not None

# The torch calls that a replay may leave out, since they read and write no values.
_QUESTIONS = {"__get__", "__len__", "data_ptr", "dim", "is_contiguous", "numel", "stride"}
_ALLOCATIONS = {"empty_like", "new_empty"}
_VIEWS = {"contiguous", "flatten", "int", "split", "unflatten"}  # unless they have to copy

_recording: ContextVar["Recording | None"] = ContextVar("recording", default=None)


def in_threads(loop: Any, arguments: bytes) -> None:
    assert _PARALLEL is not None
    if recording := _recording.get():
        recording.add(loop, arguments)
    _PARALLEL(loop.ctypes, arguments, torch.get_num_threads(), 0)


class Recording(TorchFunctionMode):
    """The loops that ran inside a `with` block. As with a CUDA graph, a replay uses the same addresses."""

    def __init__(self) -> None:
        super().__init__()
        self.is_whole = True  # whether torch itself has computed nothing
        self._addresses: list[int] = []
        self._kept: list[object] = []  # what those addresses point to
        self._program = b""

    def __enter__(self) -> "Recording":
        _recording.set(self)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        _recording.set(None)
        self._program = struct.pack(f"{len(self._addresses) + 1}q", len(self._addresses) // 2, *self._addresses)

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        name = function.__name__
        if name in _ALLOCATIONS:
            self._kept.append(result)
        elif name in _VIEWS:
            self.is_whole &= _is_view(result, args[0])
        elif name not in _QUESTIONS:
            self.is_whole = False
        return result

    def add(self, loop: Any, arguments: bytes) -> None:
        copy = ctypes.create_string_buffer(arguments)
        self._kept.append(copy)
        self._addresses += [loop.address, ctypes.addressof(copy)]

    def replay(self) -> None:
        assert self.is_whole
        in_threads(loops.in_turn(), self._program)


def _is_view(result: Tensor | tuple[Tensor, ...], source: Tensor) -> bool:
    first = result if isinstance(result, Tensor) else result[0]
    return first.data_ptr() == source.data_ptr()
