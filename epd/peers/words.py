"""Splits a command line into flags as vLLM and SGLang read one: `_` for `-`, short and dotted forms, and --config."""

import json
import os
import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from epd.peers import table
from epd.peers.table import Arity
from protocol.errors import SetupError

_FLAG = re.compile(
    r"(?P<name>-O|--?[A-Za-z][\w-]*)(?P<path>\.[^=]*)?(?:(?:=|(?<=^-O))(?P<value>.+|(?<==)))?", re.DOTALL
)


@dataclass
class Flag:
    written: str  # as the user spelled it
    name: str  # epd's name for it, or the table's, without dashes
    values: list[str]
    path: list[str]  # the keys of a dotted form


def split(words: Sequence[str], own: Mapping[str, Arity]) -> tuple[list[str], list[Flag]]:
    """The positional words and the flags. The command line's flags beat those of a --config file."""
    arities = {**own, **table.ARITIES}
    positionals: list[str] = []
    flags: list[Flag] = []
    waiting = deque(words)
    while waiting:
        word = waiting.popleft()
        if word == "--":
            positionals += waiting
            break
        if (match := _FLAG.fullmatch(word)) is None:
            positionals.append(word)
            continue
        flag = Flag(match["name"], _name(match["name"], own), [], (match["path"] or "").split(".")[1:])
        arity = arities.get(flag.name, "" if flag.name.startswith("no-") else "=")
        if match["value"] is not None:
            flag.values.append(match["value"])
        elif arity:
            while waiting and not _FLAG.fullmatch(waiting[0]) and (arity == "=+" or not flag.values):
                flag.values.append(waiting.popleft())
            if not flag.values and flag.name in arities:
                raise SetupError(f"{flag.written} needs a value.")
        flags.append(flag)

    for config in [flag for flag in flags if flag.name == "config"]:
        _, defaults = split(words_of(_read_config(config.values[0])), own)
        given = {flag.name for flag in flags if not flag.path} | ({"model"} if positionals else set())
        flags = [flag for flag in defaults if flag.name not in given] + flags
    if not positionals and not any(flag.name == "model" for flag in flags):
        # As in `--served-model-name NAME MODEL`.
        lists = [flag for flag in flags if len(flag.values) > 1 and flag.name in ("served-model-name", "api-key")]
        positionals = [flag.values.pop() for flag in lists[-1:]]
    return positionals, [flag for flag in flags if flag.name != "config"]


def words_of(settings: Mapping[str, Any]) -> list[str]:
    """The command line for keyword arguments, or for the entries of a config file."""
    words = []
    for key, value in settings.items():
        if isinstance(value, bool):
            words.append(f"--{key}" if value else f"--no-{key}")
        elif isinstance(value, list | tuple):
            words += [f"--{key}={item}" for item in value]
        elif isinstance(value, dict):
            words.append(f"--{key}={json.dumps(value)}")
        elif value is not None:
            words.append(f"--{key}={value}")
    return words


def _name(written: str, own: Mapping[str, Arity]) -> str:
    """Both servers also take the start of a flag, if no other begins that way."""
    name = written.removeprefix("--").replace("_", "-")
    theirs = [*table.ARITIES, *table.SPELLINGS]
    if name not in own and name not in theirs:
        longer = {table.SPELLINGS.get(other, other) for other in [*theirs, *own] if other.startswith(name)}
        if len(longer) == 1 and longer <= table.ARITIES.keys():
            return longer.pop()
    return table.SPELLINGS.get(name, name)


def _read_config(path: str) -> dict[str, Any]:
    import yaml

    try:
        settings = yaml.safe_load(Path(path).expanduser().read_bytes())
    except OSError as error:
        raise SetupError(f"Cannot read --config {path}: {os.strerror(error.errno or 0)}.") from None
    except yaml.YAMLError as error:
        raise SetupError(f"--config {path} is not valid YAML: {error}") from None
    if not isinstance(settings, dict | None):
        raise SetupError(f"--config {path} must have one `flag: value` on each line.")
    return settings or {}
