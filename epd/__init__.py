"""The command line, the one-machine launcher, the Python API and the client tools."""

from typing import TYPE_CHECKING, Any

import protocol.released  # noqa: F401  (serves the import paths of earlier releases)
from protocol.errors import RequestError, SetupError, Unavailable

if TYPE_CHECKING:
    from epd.offline.llm import LLM

__version__ = "0.1.0"
__all__ = ["LLM", "RequestError", "SetupError", "Unavailable"]


def __getattr__(name: str) -> Any:
    """`LLM` is imported on first use, so that no command waits for it."""
    if name != "LLM":
        raise AttributeError(f"module 'epd' has no attribute {name!r}")
    from epd.offline.llm import LLM

    return LLM
