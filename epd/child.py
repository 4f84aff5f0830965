"""A command run as a child process that cannot outlive its parent.

Each child leads a process group, which its own children (the ranks) join, and its stdin is a pipe from the parent.
However the parent ends, SIGKILL included, the pipe closes and the child kills its group.
"""

import contextlib
import os
import runpy
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence


class Child:
    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        # -P with our own path: the child imports what we did, and not a `modeling.py` in the working directory.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "epd.child", *arguments],
            env={**environment, "PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            process_group=0,
        )
        self.pid = self._process.pid

    def ending(self) -> str | None:
        """How the child ended, or None while it runs."""
        if (status := self._process.poll()) is None:
            return None
        return f"exited with status {status}" if status >= 0 else f"was ended by signal {-status}"

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        """Ends whatever is left of the group."""
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
            os.killpg(self.pid, signal.SIGKILL)
        self._process.communicate()


def _die_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    # A terminal may stop a background group that writes to it.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    threading.Thread(target=_die_with_parent, name="lifeline", daemon=True).start()
    runpy.run_module("epd", run_name="__main__")
