"""A command run as a child process that cannot outlive its parent.

Each child leads a process group, which its own children (the ranks) join, and its stdin is a socket to the parent.
However the parent ends, SIGKILL included, the socket closes and the child kills its group. The other way, the child
sends a beat each second, for as long as its interpreter runs at all.
"""

import contextlib
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence


class Child:
    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str], output: int | None = None) -> None:
        """`output` is a file descriptor for all that the child writes, which otherwise goes where ours does."""
        self._lifeline, theirs = socket.socketpair()
        self._lifeline.setblocking(False)
        with theirs:
            # -P with our own path: the child imports what we did, and not a `modeling.py` in the working directory.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "epd.child", *arguments],
                env={**environment, "PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=theirs.fileno(),
                stdout=output,
                stderr=output,
                process_group=0,
            )
        self.pid = self._process.pid

    @property
    def status(self) -> int | None:
        return self._process.poll()

    def ending(self) -> str | None:
        """How the child ended, or None while it runs."""
        if (status := self.status) is None:
            return None
        return f"exited with status {status}" if status >= 0 else f"was ended by signal {-status}"

    def has_beaten(self) -> bool:
        """Since the last call."""
        with contextlib.suppress(OSError):
            return bool(self._lifeline.recv(1 << 16))
        return False

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        """Ends whatever is left of the group."""
        with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()
        self._lifeline.close()


def _die_with_parent(lifeline: socket.socket) -> None:
    while not select.select([lifeline], [], [], 1)[0]:
        with contextlib.suppress(OSError):  # full, while the parent does not read
            lifeline.send(b".", socket.MSG_DONTWAIT)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    # A terminal may stop a background group that writes to it.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    to_parent = socket.socket(fileno=os.dup(sys.stdin.fileno()))
    threading.Thread(target=_die_with_parent, args=(to_parent,), name="lifeline", daemon=True).start()
    runpy.run_module("epd", run_name="__main__")
