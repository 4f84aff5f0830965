"""Compiles a client's grammar before the engine has to.

llguidance overflows its stack on a long chain of references, and never finishes an `allOf` of fifty patterns. Its
reader of GBNF takes minutes over a long chain of rules. So each is a process of its own, which runs this file.
"""

import os
import re
import resource
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache

from llguidance import LLMatcher
from llguidance.gbnf_to_lark import gbnf_to_lark

_CPU_SECONDS = 2  # the engine will take as long, on a thread, to compile the same grammar
_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 2 << 20  # a quarter of what the engine has
_TOO_COMPLEX = "it is too complex"
_REFUSED = 3  # the exit status of a process that has written why


def find_fault(grammar: str) -> str:
    """Why the grammar cannot be used, or nothing. Blocking."""
    try:
        return _run("compile", grammar)
    except ValueError as error:
        return str(error)


@lru_cache(32)
def read_gbnf(grammar: str) -> str:
    """The same grammar in Lark. Blocking. Raises ValueError, with the reason."""
    return _run("convert", grammar)


def _run(task: str, grammar: str) -> str:
    command = [sys.executable, "-P", __file__, task]
    trial = subprocess.run(command, input=grammar.encode(), capture_output=True, check=False)
    if trial.returncode < 0:  # ended by a signal
        raise ValueError(_TOO_COMPLEX)
    if trial.returncode == _REFUSED:
        raise ValueError(trial.stdout.decode())
    trial.check_returncode()
    return trial.stdout.decode()


def _convert(grammar: str) -> str:
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # the library raises no narrower type
        sys.stdout.buffer.write(str(error).encode())
        raise SystemExit(_REFUSED) from None


def _compile(grammar: str) -> str:
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if not failed:
        return ""
    # The first line names the keyword. The rest quotes our grammar, or is a backtrace.
    reason = re.sub(r"^(at \d+\(\d+\): |failed to compile JSON schema: )+", "", messages[0].partition("\n")[0])
    return _TOO_COMPLEX if not reason or reason.startswith("panic") else reason[:200].rstrip(":.")


def _limit_resources() -> None:
    os.nice(5)  # answers in progress come first
    limits = {resource.RLIMIT_CPU: _CPU_SECONDS, resource.RLIMIT_DATA: _MEMORY_BYTES, resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        with suppress(ValueError, OSError):  # macOS refuses RLIMIT_DATA, and a hard limit may already be lower
            resource.setrlimit(kind, (limit, limit))


if __name__ == "__main__":
    _limit_resources()
    threading.stack_size(_STACK_BYTES)
    work = {"compile": _compile, "convert": _convert}[sys.argv[1]]
    result = ThreadPoolExecutor(1).submit(work, sys.stdin.buffer.read().decode()).result()
    sys.stdout.buffer.write(result.encode())
