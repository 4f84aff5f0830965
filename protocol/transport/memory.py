"""Shared memory for payloads: anonymous files, passed as descriptors, so that a killed process leaves none behind.

Fresh pages take several times longer to fill than used ones, so a file is used again. Each use opens it anew under a
shared lock, which lasts until every process has closed that descriptor or died. Nobody sends word of a release.
"""

import fcntl
import mmap
import os
import resource
import threading
import time
import weakref
from contextlib import suppress

import numpy as np

MIN_SHARED_BYTES = 4096
MAX_KEPT_BYTES = 1 << 30  # of the files that a process has made, and of those that it has adopted
MAX_KEPT_FILES = 128
KEEP_SECONDS = 30.0  # after a file's last use
_MOST_ROOM = 4  # times what a payload needs, in a used file that it takes in place of a new one


class _Shared(np.ndarray):
    """The bytes behind a payload in shared memory. Its descriptor is closed with its last view."""

    descriptor: int
    mapping: mmap.mmap  # of the whole file


class _File:
    """A file that this process keeps mapped. Its own descriptor holds no lock."""

    def __init__(self, descriptor: int) -> None:
        weakref.finalize(self, os.close, descriptor)
        self.descriptor = descriptor
        self.inode = os.fstat(descriptor).st_ino
        self.mapping = mmap.mmap(descriptor, 0)
        self.used_at = 0.0

    def is_free(self) -> bool:
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        return True


class _KeptFiles:
    """The files last used. One that is forgotten goes when its last user has done."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.files: dict[int, _File] = {}  # by inode, the last used last
        self._is_sweeping = False

    def use(self, file: _File) -> None:
        file.used_at = time.monotonic()
        self.files.pop(file.inode, None)
        self.files[file.inode] = file
        while len(self.files) > MAX_KEPT_FILES or self._num_bytes() > MAX_KEPT_BYTES:
            del self.files[next(iter(self.files))]
        if not self._is_sweeping:
            self._is_sweeping = True
            threading.Thread(target=self._sweep, name="shared memory", daemon=True).start()

    def _num_bytes(self) -> int:
        return sum(len(file.mapping) for file in self.files.values())

    def _sweep(self) -> None:
        while True:
            time.sleep(KEEP_SECONDS / 2)
            with self.lock:
                oldest = time.monotonic() - KEEP_SECONDS
                self.files = {inode: file for inode, file in self.files.items() if file.used_at > oldest}


_made = _KeptFiles()
_adopted = _KeptFiles()  # other processes' files, which are likely to come again


def allocate(num_bytes: int) -> memoryview:
    """Room for a payload: shared where the system allows it, and else private. It holds old bytes."""
    if num_bytes >= MIN_SHARED_BYTES and hasattr(os, "memfd_create"):
        with _made.lock, suppress(OSError):
            return _allocate_shared(num_bytes)
    return allocate_private(num_bytes)


def allocate_private(num_bytes: int) -> memoryview:
    return np.empty(num_bytes, np.uint8).data


def copy_into(target: memoryview, source: bytes | memoryview) -> memoryview:
    """Unlike assignment to a slice, it lets other threads run."""
    np.copyto(np.frombuffer(target, np.uint8), np.frombuffer(source, np.uint8))
    return target


def share(payload: bytes | memoryview) -> memoryview:
    """The payload in shared memory, where the system allows it. One that is there already is not copied."""
    payload = memoryview(payload)
    if descriptor_of(payload) is not None:
        return payload
    return copy_into(allocate(len(payload)), payload)


def unshare(payload: memoryview) -> memoryview:
    """The payload in private memory, for keeping: a shared one holds a descriptor, and a file that could be used."""
    if descriptor_of(payload) is None:
        return payload
    return copy_into(allocate_private(len(payload)), payload)


def descriptor_of(payload: memoryview) -> int | None:
    """What to pass to another process, if the payload is the whole of a shared one."""
    if isinstance(payload.obj, _Shared) and len(payload) == len(payload.obj):
        return payload.obj.descriptor
    return None


def mapping_of(payload: memoryview) -> mmap.mmap | None:
    """The file that holds a shared payload, as this process maps it."""
    return payload.obj.mapping if isinstance(payload.obj, _Shared) else None


def kept_mappings() -> set[mmap.mmap]:
    """The files that may carry later payloads."""
    with _made.lock, _adopted.lock:
        return {file.mapping for kept in (_made, _adopted) for file in kept.files.values()}


def adopt(descriptor: int, num_bytes: int) -> memoryview:
    """The payload that another process has passed. Takes the descriptor over."""
    if _is_scarce(descriptor):
        with open(descriptor, "rb"):  # to close it
            copy = allocate_private(num_bytes)
            return copy[: os.preadv(descriptor, [copy], 0)]
    with _adopted.lock:
        file = _adopted.files.get(os.fstat(descriptor).st_ino) or _File(_reopen(descriptor))
        _adopted.use(file)
    return _view(file, num_bytes, descriptor)


def would_copy(like: int) -> bool:
    """Whether `adopt` would now copy its payload, for lack of descriptors. `like` is any open one."""
    following = os.dup(like)
    os.close(following)
    return _is_scarce(following)


def _allocate_shared(num_bytes: int) -> memoryview:
    capacity = 1 << (num_bytes - 1).bit_length()  # a new file's pages cost nothing until they are touched
    fitting = [file for file in reversed(_made.files.values()) if 1 <= len(file.mapping) / capacity <= _MOST_ROOM]
    free = (file for file in sorted(fitting, key=lambda file: len(file.mapping)) if file.is_free())
    file = next(free, None) or _make_file(capacity)
    _made.use(file)
    descriptor = _reopen(file.descriptor)
    payload = _view(file, num_bytes, descriptor)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    if _is_scarce(descriptor):
        raise OSError("descriptors are running out")
    if file.is_free():
        raise OSError("this system does not keep the lock")
    return payload


def _make_file(capacity: int) -> _File:
    descriptor = os.memfd_create("epd-payload")
    os.ftruncate(descriptor, capacity)
    return _File(descriptor)


def _reopen(descriptor: int) -> int:
    """Unlike a duplicate, it has a lock of its own."""
    return os.open(f"/proc/self/fd/{descriptor}", os.O_RDWR)


def _view(file: _File, num_bytes: int, descriptor: int) -> memoryview:
    array = np.frombuffer(file.mapping, np.uint8)[:num_bytes].view(_Shared)
    array.descriptor = descriptor
    array.mapping = file.mapping
    weakref.finalize(array, os.close, descriptor)
    return array.data


def _is_scarce(descriptor: int) -> bool:
    """A new descriptor is the lowest that is free. Half of the limit is left for connections and files."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return descriptor > limit // 2
