"""Turns what follows `vllm serve` or `sglang serve` into epd's own arguments. Those pass through unchanged."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from epd import flags
from epd.peers import table
from epd.peers.rules import RULES, Draft, json_object
from epd.peers.table import Arity, Verdict
from epd.peers.words import Flag, split
from protocol.errors import SetupError

logger = logging.getLogger(__name__)

_ALREADY_SO = Verdict(is_refused=False, reason="That is what epd does anyway.")


@dataclass(frozen=True)
class Translation:
    arguments: list[str]
    variables: dict[str, str] = field(default_factory=dict)  # for libraries that read their settings there
    notes: list[str] = field(default_factory=list)

    def log(self) -> None:
        for note in self.notes:
            logger.info(note)


def translate(words: Sequence[str], options_classes: Iterable[type]) -> Translation:
    """Raises, naming every flag that asks for what epd lacks. An unknown flag is left for the parser to report."""
    own = flags.by_flag(options_classes)
    arities: dict[str, Arity] = {name: "" if setting.kind is bool else "=" for name, setting in own.items()}
    positionals, given = split(words, arities)
    draft = Draft({"model": [positionals.pop(0)]} if positionals else {})
    judged: dict[Verdict, list[str]] = defaultdict(list)
    for flag in given:
        flag.values = [table.our_value(flag.name, value) for value in flag.values]
        if verdict := _judge(flag, own):
            judged[verdict].append(flag.written)
        else:
            _add(draft, flag, own.get(flag.name))

    refusals = [f"{_listed(names)}: {verdict.reason}" for verdict, names in judged.items() if verdict.is_refused]
    if refusals:
        raise SetupError("\n  ".join(["These flags ask for something that epd does not have.", *refusals]))
    draft.notes += [f"No effect: {_listed(names)}. {verdict.reason}" for verdict, names in judged.items()]
    for rule in RULES:
        rule(draft)

    positionals = draft.flags.pop("model", []) + positionals
    arguments = [word for name, values in draft.flags.items() for word in _spell(name, values)]
    if any(word.startswith("-") for word in positionals):
        arguments.append("--")
    return Translation(arguments + positionals, draft.variables, draft.notes)


def translate_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment, in which a variable of theirs stands in for ours where that is unset."""
    translated = dict(environment)
    for theirs, ours in table.VARIABLES.items():
        translated[ours] = environment.get(ours) or environment.get(theirs, "")
    return translated


def _judge(flag: Flag, own: Mapping[str, flags.Setting]) -> Verdict | None:
    """None for a flag that acts."""
    if flag.values and (verdict := table.judge_value(flag.name, flag.values[0])):
        flag.written += f" {flag.values[0]}"
        return verdict
    positive = flag.name.removeprefix("no-")
    if positive in own or {flag.name, positive} & table.ACTING:
        return None
    verdict = table.judge_flag(positive)
    if positive != flag.name and (positive in table.SPELLINGS or (verdict and verdict.is_refused)):
        return _ALREADY_SO
    return verdict


def _add(draft: Draft, flag: Flag, setting: flags.Setting | None) -> None:
    earlier = draft.flags.pop(flag.name, [])  # so that, as in argparse, the last of --x and --no-x holds
    values = flag.values
    if flag.path and values:
        merged = json_object(flag.name, earlier[0] if earlier else "{}")
        _set_path(merged, flag.path, values[0])
        values = [json.dumps(merged)]
    elif setting and setting.kind is int:
        values = [_whole_number(value) for value in values]
    elif (setting and setting.repeats) or table.ARITIES.get(flag.name) == "=+":
        values = earlier + values
    elif flag.name == "model" and earlier not in ([], values):
        raise SetupError(f"Two models were named: {earlier[0]} and {' '.join(values)}.")
    draft.flags[flag.name] = values


def _set_path(target: dict[str, Any], path: list[str], text: str) -> None:
    *parents, last = path
    for key in parents:
        if not isinstance(target.get(key), dict):
            target[key] = {}
        target = target[key]
    target[last] = text
    with suppress(ValueError):
        target[last] = json.loads(text.lower() if text in ("True", "False") else text)


def _whole_number(text: str) -> str:
    """Both servers read 32k as 32,000 and 32K as 32,768."""
    if (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])(i?)", text)) is None:
        return text
    number, unit, binary = match.groups()
    base = 1024 if unit.isupper() or binary else 1000
    return str(round(float(number) * base ** ("kmgt".index(unit.lower()) + 1)))


def _spell(name: str, values: list[str]) -> list[str]:
    flag = name if name.startswith("-") else f"--{name}"
    return [f"{flag}={value}" for value in values] or [flag]


def _listed(names: list[str]) -> str:
    return ", ".join(dict.fromkeys(names))
