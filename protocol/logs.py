"""One format for the log lines of every process."""

import logging


def start_logging(name: str, level: int | str) -> None:
    logging.basicConfig(
        level=level, format=f"%(asctime)s %(levelname)s {name}[%(process)d] %(message)s", datefmt="%Y-%m-%d %H:%M:%S"
    )
    logging.getLogger("huggingface_hub").propagate = False  # it has a handler of its own
    # These log every URL that they fetch, and a media URL may hold a credential.
    for library in ("httpx", "httpcore", "httpx2", "httpcore2"):
        logging.getLogger(library).setLevel(logging.WARNING)
