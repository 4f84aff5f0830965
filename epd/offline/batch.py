"""`epd run-batch`: answers a file of requests, and goes on where an earlier run stopped."""

import logging
import os
import time
from collections.abc import Generator
from contextlib import closing
from typing import BinaryIO

from tqdm import tqdm

from epd.offline.batch_files import Line, Requests, Row, Rows
from epd.offline.service import Service
from epd.options import BatchOptions
from epd.settings import Settings
from modeling.options import ModelOptions
from protocol.errors import SetupError, Unavailable

logger = logging.getLogger(__name__)

_LOG_SECONDS = 10  # between lines of progress, where there is no terminal for a bar
_RESUME = "The finished rows are kept: run the same command again to go on."


def run(settings: Settings) -> int:
    files: BatchOptions = settings[BatchOptions]
    if not files.input_file or not files.output_file:
        raise SetupError("Name both files: epd run-batch MODEL -i requests.jsonl -o answers.jsonl")
    with _open(files.input_file, "rb") as source, _open(files.output_file, "a+b") as target:
        requests = Requests(source, settings[ModelOptions].model)
        rows = Rows(target, requests)
        try:
            _fill(settings, requests, rows)
            rows.sort()
        except (Unavailable, OSError) as error:
            raise SetupError(f"{error} {_RESUME}") from None
        except KeyboardInterrupt:
            logger.warning("Interrupted. %s", _RESUME)
            raise
    return 0


def _open(path: str, mode: str) -> BinaryIO:
    if os.path.exists(path) and not os.path.isfile(path):
        raise SetupError(f"{path} must be a plain file, so that a run can be resumed.")
    try:
        return open(path, mode)  # type: ignore[return-value]
    except OSError as error:
        raise SetupError(f"Cannot open {path}: {error.strerror}.") from None


def _fill(settings: Settings, requests: Requests, rows: Rows) -> None:
    total = len(requests.lines)
    num_kept = len(rows.offsets)
    if num_kept:
        logger.info("%d of %d requests were answered before.", num_kept, total)
    waiting = [line for line in requests.lines.values() if line.number not in rows.offsets]
    num_errors = 0
    logged_at = time.monotonic()
    with (
        closing(_answers(settings, requests, waiting)) as answers,
        tqdm(total=total, initial=num_kept, unit=" requests", disable=None, delay=1) as bar,
    ):
        for line, row in answers:
            rows.add(line, row)
            bar.update()
            if row.error and not num_errors:
                logger.warning("The first error, of line %d: %r", line.number, row.error["message"])
            num_errors += bool(row.error)
            if bar.disable and time.monotonic() - logged_at > _LOG_SECONDS:
                logger.info("Finished %d/%d requests", len(rows.offsets), total)
                logged_at = time.monotonic()
    logger.info("Finished %d/%d requests: %d answers and %d errors.", total, total, total - num_errors, num_errors)


def _answers(settings: Settings, requests: Requests, lines: list[Line]) -> Generator[tuple[Line, Row], None, None]:
    """The model is loaded only if some line needs it."""
    yield from ((line, line.refusal()) for line in lines if line.fault)
    if sound := [line for line in lines if not line.fault]:
        with closing(Service(settings)) as service:
            for result in service.post_all(map(requests.call, sound)):
                line = requests.lines[result.call.number]
                yield line, line.row(result)
