"""Maps each field of an options class to a flag and an `EPD_` variable, and back. A flag beats its variable."""

import argparse
import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import NoneType
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from protocol.errors import SetupError

Options = TypeVar("Options")

_POSITIONALS = {"model": "[MODEL]", "question": "QUESTION", "files": "[FILE ...]"}
_SHORT = {"input_file": ["-i"], "output_file": ["-o"]}
_TRUTH = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}
_METAVARS = {int: "N", float: "X", str: "TEXT"}


@dataclass(frozen=True)
class Setting:
    name: str
    help: str
    default: Any
    kind: type  # of one value
    choices: tuple[Any, ...] | None
    repeats: bool

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return "EPD_" + self.name.upper()

    def parse(self, text: str) -> Any:
        """The value that this setting's variable stands for."""
        if self.repeats:
            return [part.strip() for part in text.split(",") if part.strip()]
        try:
            value = _TRUTH[text.lower()] if self.kind is bool else self.kind(text)
            if self.choices is None or value in self.choices:
                return value
        except (KeyError, ValueError):
            pass
        kinds = {bool: "true or false", int: "a whole number", float: "a number"}
        expected = f"one of {', '.join(map(str, self.choices))}" if self.choices else kinds[self.kind]
        raise SetupError(f"{self.variable}={text} is not understood. It must be {expected}.")


def _settings(options_class: Any) -> Iterable[Setting]:
    hints = get_type_hints(options_class, include_extras=True)
    for field in dataclasses.fields(options_class):
        kind, text = get_args(hints[field.name])
        if NoneType in get_args(kind):
            (kind,) = set(get_args(kind)) - {NoneType}
        choices = get_args(kind) if get_origin(kind) is Literal else None
        repeats = get_origin(kind) is tuple
        kind = type(choices[0]) if choices else str if repeats else kind
        yield Setting(field.name, text, field.default, kind, choices, repeats)


def by_flag(options_classes: Iterable[type]) -> dict[str, Setting]:
    """Each setting, under its flag without the dashes."""
    return {setting.flag[2:]: setting for options_class in options_classes for setting in _settings(options_class)}


def usage(options_classes: Iterable[type]) -> str:
    names = [setting.name for options_class in options_classes for setting in _settings(options_class)]
    return " ".join([*(_POSITIONALS[name] for name in names if name in _POSITIONALS), "[options]"])


def add_flags(parser: argparse.ArgumentParser, title: str, options_class: type) -> None:
    """Every flag defaults to None, so that `read` can tell one that was left out."""
    group = parser.add_argument_group(title)
    for setting in _settings(options_class):
        default = "" if setting.default in (None, ()) else f"Default: {str(setting.default).lower()}. "
        if setting.kind is str and default:
            default = f"Default: {setting.default}. "
        text = f"{setting.help} {default}[{setting.variable}]".replace("%", "%%")
        if setting.name in _POSITIONALS:
            metavar = _POSITIONALS[setting.name].strip("[ .]")
            group.add_argument(setting.name, nargs="*" if setting.repeats else "?", metavar=metavar, help=text)
        elif setting.kind is bool:
            group.add_argument(setting.flag, action=argparse.BooleanOptionalAction, help=text)
        else:
            group.add_argument(
                *_SHORT.get(setting.name, ()),
                setting.flag,
                action="append" if setting.repeats else "store",
                type=setting.kind,
                choices=setting.choices,
                metavar=None if setting.choices else _METAVARS[setting.kind],
                help=text,
            )


def read(options_class: type[Options], flags: argparse.Namespace, environment: Mapping[str, str]) -> Options:
    """An empty variable counts as unset, since Compose and Helm write one for a value that was not given."""
    values = {}
    for setting in _settings(options_class):
        value = getattr(flags, setting.name)
        if value in (None, []) and (text := environment.get(setting.variable)):
            value = setting.parse(text)
        if value is not None:
            values[setting.name] = tuple(value) if setting.repeats else value
    return options_class(**values)


def write(options: Iterable[Any]) -> tuple[list[str], dict[str, str]]:
    """The flags and variables that `read` turns back into these options.

    Secrets, the fields declared with `repr=False`, become variables: any user can read a command line.
    """
    flags = []
    variables = {}
    for group in options:
        for setting, field in zip(_settings(type(group)), dataclasses.fields(group), strict=True):
            value = getattr(group, setting.name)
            if value == setting.default:
                continue
            values = value if setting.repeats else [value]
            if not field.repr or (setting.name in _POSITIONALS and value.startswith("-")):
                variables[setting.variable] = ",".join(map(str, values))
            elif setting.name in _POSITIONALS:
                flags.append(value)
            elif setting.kind is bool:
                flags.append(setting.flag if value else "--no-" + setting.flag[2:])
            else:
                flags += [f"{setting.flag}={item}" for item in values]
    return flags, variables
