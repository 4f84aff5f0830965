"""Look-ups in table.toml, which says what becomes of each flag of vLLM and SGLang."""

import re
import tomllib
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib.resources import files
from typing import Literal

Arity = Literal["", "=", "=+"]  # a switch, one value, several values

_TABLE = tomllib.loads(files("epd.peers").joinpath("table.toml").read_text())


@dataclass(frozen=True)
class Verdict:
    is_refused: bool
    reason: str


def _arities() -> dict[str, Arity]:
    marked = list(_TABLE["acts"])
    for group in _TABLE["no_effect"]:
        marked += group.get("flags", "").split()
        marked += [f"{name}=" for name in group.get("values", {})]
    arities: dict[str, Arity] = {}
    for entry in marked:
        name, equals, plus = entry.partition("=")
        arities[name] = "=+" if plus else "=" if equals else ""
    return arities


ARITIES = _arities()
ACTING = {entry.partition("=")[0] for entry in _TABLE["acts"]}
VARIABLES: dict[str, str] = _TABLE["variables"]
SPELLINGS: dict[str, str] = _TABLE["spellings"] | {
    other: entry.partition("=")[0] for entry, others in _TABLE["acts"].items() for other in others.split()
}


def our_value(name: str, value: str) -> str:
    return _TABLE["values"].get(name, {}).get(value.lower(), value)


def judge_value(name: str, value: str) -> Verdict | None:
    """None if the table says nothing of this value."""
    for kind in ("no_effect", "refused"):
        for group in _TABLE[kind]:
            pattern = group.get("values", {}).get(name)
            if pattern and re.fullmatch(pattern, value, re.IGNORECASE):
                return Verdict(is_refused=kind == "refused", reason=group["reason"])
    return None


def judge_flag(name: str) -> Verdict | None:
    """None for a flag that is in neither list."""
    for kind in ("no_effect", "refused"):
        for group in _TABLE[kind]:
            if any(fnmatchcase(name, entry.partition("=")[0]) for entry in group.get("flags", "").split()):
                return Verdict(is_refused=kind == "refused", reason=group["reason"])
    return None
