"""`epd llm` for tests that start many small servers, nearly all of whose cost is importing torch in each process.

One process imports everything once. Each front is a fork of it, and each rank a fork of its front. The ranks still
meet over gloo, and requests still come over HTTP. CUDA does not survive a fork, so a GPU gets the real command.
"""

import contextlib
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import psutil
import torch

from tests import servers


class Forked:
    """As much of `Popen` as a server needs."""

    def __init__(self, pid):
        self.pid, self.returncode, self._process = pid, None, psutil.Process(pid)

    def poll(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process.status() != psutil.STATUS_ZOMBIE:
                return None
        self.returncode = 1  # only its parent could tell
        return self.returncode

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.kill()

    def wait(self, timeout=None):
        self._process.wait(timeout)


@contextlib.contextmanager
def starter():
    """Yields a function like `servers.llm`."""
    if torch.cuda.is_available():
        yield servers.llm
        return
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("EPD_") and k != "TRITON_INTERPRET"}
    command, environment = [sys.executable, "-m", __name__], inherited | {"OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=servers.ROOT, env=environment, **pipes) as parent:

        @contextlib.contextmanager
        def llm(model, *flags):
            with tempfile.TemporaryDirectory(prefix="epd-test-") as folder:
                port, log = servers.free_port(), Path(folder) / "log"
                log.touch()
                print(
                    json.dumps([str(log), "llm", str(model), f"--port={port}", *flags]), file=parent.stdin, flush=True
                )
                url = f"http://127.0.0.1:{port}"
                server = servers.Server(Forked(int(parent.stdout.readline())), log, str(model), url, url)
                try:
                    server.wait_until(server.is_ready)
                    yield server
                finally:
                    server.kill()
                    print(server.log[-20_000:], file=sys.stderr)

        yield llm


def _fork(module, arguments, prepare):
    """`python -m module arguments`."""
    if pid := os.fork():
        return pid
    try:
        prepare()
        sys.argv[1:] = arguments
        sys.modules.pop(module, None)
        runpy.run_module(module, run_name="__main__")
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


def _become_front(log):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    tempfile.tempdir, popen = str(Path(log).parent), subprocess.Popen

    def start(command, **options):
        if "llm_service.engine.process" not in command:
            return popen(command, **options)
        module, *arguments = command[command.index("-m") + 1 :]
        return Forked(_fork(module, arguments, lambda: os.environ.update(options["env"])))

    subprocess.Popen = start


def _main():
    for module in ("epd.cli", "llm_service.main", "llm_service.engine.process"):
        importlib.import_module(module)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that a front leaves no zombie
    for line in sys.stdin:
        log, *arguments = json.loads(line)
        print(_fork("epd", arguments, lambda log=log: _become_front(log)), flush=True)


if __name__ == "__main__":
    _main()
