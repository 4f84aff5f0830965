"""The `epd` command."""

import argparse
import os
import re
import signal
import sys
from collections.abc import Sequence

from epd import __version__, flags
from epd.commands import COMMANDS
from epd.options import LogOptions
from epd.peers.translate import Translation, translate, translate_variables
from epd.settings import TITLES, Settings
from modeling.options import ModelOptions
from protocol.errors import SetupError
from protocol.logs import start_logging
from protocol.options import LinkOptions


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="epd",
        description="An OpenAI-compatible multimodal server whose encoders scale apart from its language model.",
        epilog='Start with `epd serve`. Then open http://127.0.0.1:8000, or run `epd chat "What is this?" photo.jpg`. '
        "`epd COMMAND --help` lists a command's settings.",
    )
    parser.add_argument("--version", action="version", version=f"epd {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.help,
            usage=f"%(prog)s {flags.usage(command.options)}",
            description=command.help,
            epilog="A flag beats its variable, shown in brackets. Commas separate the values of one that repeats."
            + (" The flags of `vllm serve` and `sglang serve` work too." if name == "serve" else ""),
            allow_abbrev=False,
        )
        for options_class, title in TITLES.items():
            if options_class in command.options:
                flags.add_flags(subparser, title, options_class)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    name = words[0] if words else ""
    try:
        command = COMMANDS.get(name)
        translation = Translation(words[1:])
        if command and ModelOptions in command.options:
            translation = translate(words[1:], command.options)
        given = _parse(words[:1] + translation.arguments)
        if command is None:
            build_parser().print_help(sys.stderr)
            return 2
        environment = translate_variables(os.environ)
        settings: Settings = {group: flags.read(group, given, environment) for group in command.options}
        start_logging(name, settings[LogOptions].log_level.upper())
        translation.log()
        os.environ.update(translation.variables)
        if LinkOptions in settings and name != "doctor":  # which reports the same faults, and goes on
            from epd.preflight import check_stage

            check_stage(settings)
        return command.run(settings)
    except SetupError as error:
        print(f"epd {name}: {error}", file=sys.stderr)
        return 1
    except (MemoryError, RuntimeError) as error:  # torch's allocators raise the second
        if isinstance(error, RuntimeError) and not re.search("out of memory|allocate memory", str(error)):
            raise
        advice = "Free some, or try --dtype bfloat16, another --device or a smaller model."
        print(f"epd {name}: There is too little memory. {advice}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _parse(words: list[str]) -> argparse.Namespace:
    parser = build_parser()
    given, rest = parser.parse_known_args(words)
    if "files" in given and not any(word.startswith("-") for word in rest):  # argparse loses those after a flag
        given.files += rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return given
