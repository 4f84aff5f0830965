"""A private temporary folder for uploads, which the next server removes if its own was killed."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "epd-files-"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """It is locked for as long as it is in use."""
    with tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as name, _locked(Path(name)):
        for other in Path(name).parent.glob(f"{_PREFIX}*"):
            with suppress(OSError):
                if any(other.iterdir()):  # an empty one may be about to be locked
                    with _locked(other):
                        shutil.rmtree(other)
        yield Path(name)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
