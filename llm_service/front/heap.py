"""Gives a front's freed memory back to the system.

glibc keeps a heap for each thread, at the size of the largest request that the thread has handled. A front has dozens
of threads, so it would grow for hours.
"""

import ctypes
import platform
import threading
import time
from functools import cache

TRIM_SECONDS = 10.0
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_NUM_HEAPS = 2
_REUSED_BYTES = 4 << 20  # a photo's body; fresh pages for each copy of it would add milliseconds to its first token


@cache
def keep_heap_small() -> None:
    """Call before the process starts its threads."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_ARENA_MAX, _NUM_HEAPS)
    libc.mallopt(_M_MMAP_THRESHOLD, _REUSED_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, 4 * _REUSED_BYTES)

    def trim() -> None:
        while True:
            time.sleep(TRIM_SECONDS)
            libc.malloc_trim(0)

    threading.Thread(target=trim, name="heap", daemon=True).start()
