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
from epd.settings import TITLES, Settings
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
            epilog="A flag beats its variable, shown in brackets. Commas separate the values of one that repeats.",
            allow_abbrev=False,
        )
        for options_class, title in TITLES.items():
            if options_class in command.options:
                flags.add_flags(subparser, title, options_class)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = build_parser()
    given, rest = parser.parse_known_args(arguments)
    if "files" in given and not any(word.startswith("-") for word in rest):  # argparse loses those after a flag
        given.files += rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if given.command is None:
        parser.print_help(sys.stderr)
        return 2
    command = COMMANDS[given.command]
    try:
        settings: Settings = {group: flags.read(group, given, os.environ) for group in command.options}
        start_logging(given.command, settings[LogOptions].log_level.upper())
        if LinkOptions in settings:
            from epd.preflight import check_links

            check_links(settings)
        return command.run(settings)
    except SetupError as error:
        print(f"epd {given.command}: {error}", file=sys.stderr)
        return 1
    except (MemoryError, RuntimeError) as error:  # torch's allocators raise the second
        if isinstance(error, RuntimeError) and not re.search("out of memory|allocate memory", str(error)):
            raise
        advice = "Free some, or try --dtype bfloat16, another --device or a smaller model."
        print(f"epd {given.command}: There is too little memory. {advice}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
