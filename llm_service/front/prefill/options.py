"""Where a language service sends its prompts."""

from dataclasses import dataclass
from typing import Annotated

from protocol.errors import SetupError

DEFAULT_MIN_TOKENS = 256


@dataclass(frozen=True)
class PrefillOptions:
    prefill: Annotated[
        tuple[str, ...], "A prefill worker, as tcp://HOST:PORT or ipc://PATH. Repeats; a name stands for all of them."
    ] = ()
    min_remote_prefill_tokens: Annotated[
        int | None, "Prompts with fewer uncached tokens are prefilled here. Default: 256, or 0 with --prefillers."
    ] = None

    def __post_init__(self) -> None:
        if (self.min_remote_prefill_tokens or 0) < 0:
            raise SetupError("--min-remote-prefill-tokens must be 0 or more.")
