"""Downloads from the model hub: many shards at once, and failures that name their cause."""

import hashlib
import logging
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import httpx
from filelock import FileLock
from huggingface_hub import constants, errors

from protocol.errors import SetupError

logger = logging.getLogger(__name__)

Download = Callable[[str], Path]

_PARALLEL_DOWNLOADS = 8


def why_unreachable(error: BaseException) -> str | None:
    """None if the hub has answered. Its client reports a failed connection as a file that is not found."""
    for cause in (error, error.__cause__):
        if isinstance(cause, httpx.TransportError | errors.FileMetadataError):
            address = httpx.URL(constants.ENDPOINT).copy_with(userinfo=b"")
            return f"The hub at {address} cannot be reached ({type(cause).__name__}: {cause})."
    return None


def download_all(model: str, names: Collection[str], is_cached: Callable[[str], bool], download: Download) -> None:
    """Of the processes that share a cache and want the same files, one downloads while the others wait."""
    if all(map(is_cached, names)):
        return
    digest = hashlib.sha256(repr((model, sorted(names))).encode()).hexdigest()
    try:
        with FileLock(Path(constants.HF_HUB_CACHE, ".locks", f"epd-{digest}.lock")):
            if missing := sorted(name for name in names if not is_cached(name)):
                logger.info("Downloading %d shards of %s", len(missing), model)
                _download_together(missing, download)
    except OSError as error:
        raise SetupError(f"Cannot write to the model cache: {error}. Set HF_HOME to a writable folder.") from None


def _download_together(names: list[str], download: Download) -> None:
    threads = ThreadPoolExecutor(_PARALLEL_DOWNLOADS, "epd-download")
    num_bytes = 0
    try:
        for count, future in enumerate(as_completed(threads.submit(download, name) for name in names), 1):
            num_bytes += future.result().stat().st_size
            logger.info("Downloaded %d/%d shards, %.1f GB", count, len(names), num_bytes / 1e9)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
