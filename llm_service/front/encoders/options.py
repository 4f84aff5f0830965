"""Where a language service sends its media."""

from dataclasses import dataclass
from typing import Annotated, Literal


@dataclass(frozen=True)
class PoolOptions:
    encoder: Annotated[
        tuple[str, ...], "An encoder, as tcp://HOST:PORT or ipc://PATH. Repeats; a name stands for all its addresses."
    ] = ()
    local_encode: Annotated[bool, "Encode in this service when no encoder can."] = True
    placement: Annotated[
        Literal["remote", "auto"], "remote encodes here only as a fallback; auto also does when that costs less time."
    ] = "remote"
