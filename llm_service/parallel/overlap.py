"""Two-batch overlap: forward passes take turns on one thread, each giving way while its exchange is under way.

They are greenlets, so the layers need not know of it, and both use the caller's CUDA stream and graph capture.
"""

from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")


def take_turns(tasks: Sequence[Callable[[], T]]) -> list[T]:
    """Runs each until it calls `give_way`, in order and round and round. Returns their results."""
    from greenlet import greenlet  # only --enable-dbo needs it

    running = {index: greenlet(task) for index, task in enumerate(tasks)}
    for task in running.values():
        task.gr_context = copy_context()  # it would start empty
    results: dict[int, T] = {}
    while running:
        for index, task in list(running.items()):
            results[index] = task.switch()
            if task.dead:
                del running[index]
    return list(results.values())


def give_way() -> None:
    from greenlet import getcurrent

    caller = getcurrent().parent
    assert caller is not None, "only inside take_turns"
    caller.switch()
