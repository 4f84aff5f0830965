"""What one check has found. A check that fails raises `SetupError`, whose message says what to do."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    text: str
    is_warning: bool = False
