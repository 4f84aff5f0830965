"""How `epd serve` tells a stage which workers share its GPU.

A KV cache takes what is left of a GPU. So stages load at the same time, but an engine sizes its cache only once its
neighbours listen.
"""

import json
import os
import time
from collections.abc import Iterable
from pathlib import Path

_VARIABLE = "_EPD_NEIGHBOURS"
_POLL_SECONDS = 0.1


def name_neighbours(sockets: Iterable[Path]) -> dict[str, str]:
    """For the stage's environment."""
    return {_VARIABLE: json.dumps([str(path) for path in sockets])}


def await_neighbours() -> None:
    """If one of them fails to start, `epd serve` ends this stage too."""
    for path in json.loads(os.environ.get(_VARIABLE, "[]")):
        while not os.path.exists(path):
            time.sleep(_POLL_SECONDS)
