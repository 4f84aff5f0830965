"""Chooses between an operation's torch twin, its Triton kernel and its compiled loop for a CPU."""

import importlib
import os
from collections.abc import Callable
from functools import cached_property, update_wrapper
from typing import Generic, ParamSpec, TypeVar, cast

from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")

# "triton" runs the kernels on CPU tensors too, under TRITON_INTERPRET=1; "torch" runs the twins everywhere.
_FORCED = os.environ.get("EPD_KERNELS")
_MOST_COMPILED_TOKENS = 16  # beyond this, torch's matrix products are the faster


class kernel(Generic[P, R]):
    """Marks a torch function as the twin of its namesake in `triton/<module>`, which serves tensors on a GPU.

    The first argument decides. Triton is imported only when a kernel is first used.
    """

    def __init__(self, twin: Callable[P, R]) -> None:
        self.twin = twin
        self.compiled: Callable[P, R] | None = None  # set by `compiled.install`
        update_wrapper(self, twin)

    @cached_property
    def triton(self) -> Callable[P, R]:
        package, _, name = self.twin.__module__.rpartition(".")
        module = importlib.import_module(f"{package}.triton.{name}")
        return cast(Callable[P, R], getattr(module, self.twin.__name__))

    def is_compiled_for(self, x: Tensor) -> bool:
        return self.compiled is not None and not _FORCED and x.is_cpu and x.shape[0] <= _MOST_COMPILED_TOKENS

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        first = cast(Tensor, args[0])
        if self.compiled and self.is_compiled_for(first):
            return self.compiled(*args, **kwargs)
        return (self.triton if uses_triton(first) else self.twin)(*args, **kwargs)


def uses_triton(x: Tensor) -> bool:
    return _FORCED == "triton" if _FORCED else x.is_cuda
