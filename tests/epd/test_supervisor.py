"""The supervisor over stages that are scripts, one poll at a time."""

import os
import shutil
import signal
import tempfile
import time
from contextlib import contextmanager
from unittest.mock import Mock

import pytest

from epd import supervisor
from epd.launcher import socket_folder
from epd.supervisor import Stage, Supervisor
from protocol.errors import SetupError

SCRIPT = """
import os, signal, sys
from protocol.neighbours import await_neighbours
signal.signal(signal.SIGTERM, lambda *_: os._exit(int(sys.argv[1])))
await_neighbours()
open(sys.argv[2], "w").close()
signal.pause()
"""


@contextmanager
def supervised(folder, monkeypatch, status=1):
    """The language service and an encoder, each of which makes its file and ends with `status` on SIGTERM."""
    scripts = folder / "scripts"
    scripts.mkdir()
    (scripts / "sitecustomize.py").write_text(
        f"import runpy\nrunpy.run_module = lambda *_, **__: exec({SCRIPT!r}, {{}})"
    )
    monkeypatch.syspath_prepend(scripts)
    socket = folder / "sockets" / "0"
    llm = Stage("the language service", [str(status), str(folder / "llm")], {})
    encoder = Stage("encoder 0", [str(status), str(socket)], {}, socket)
    watcher = Supervisor(llm, [encoder], [], Mock(), grace_seconds=1)
    try:
        poll_until(watcher, lambda: socket.exists() and (folder / "llm").exists())
        yield watcher, llm, encoder
    finally:
        for stage in (llm, encoder):
            if stage.child:
                stage.child.kill()


def poll_until(watcher, condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert watcher.poll() and time.monotonic() < deadline
        time.sleep(0.1)


def is_replaced(stage):
    pid = stage.child.pid
    return lambda: stage.child and stage.child.pid != pid


def test_a_language_service_that_found_its_engine_frozen_is_restarted(tmp_path, monkeypatch):
    with supervised(tmp_path, monkeypatch, status=os.EX_TEMPFAIL) as (watcher, llm, encoder):
        kept = encoder.child
        llm.child.terminate()
        poll_until(watcher, is_replaced(llm))
        assert encoder.child is kept


def test_a_stage_that_is_stopped_whole_is_restarted(tmp_path, monkeypatch):
    with supervised(tmp_path, monkeypatch) as (watcher, llm, encoder):
        monkeypatch.setattr(supervisor, "_MAX_SILENT_POLLS", 30)
        kept = llm.child
        os.kill(encoder.child.pid, signal.SIGSTOP)
        poll_until(watcher, is_replaced(encoder))
        assert llm.child is kept


def test_a_cleaned_temporary_folder_comes_back_private_for_the_next_encoder(tmp_path, monkeypatch):
    with supervised(tmp_path, monkeypatch) as (watcher, _, encoder):
        shutil.rmtree(encoder.socket.parent)
        poll_until(watcher, encoder.socket.parent.exists)  # where the running one can listen again
        shutil.rmtree(encoder.socket.parent)
        encoder.child.terminate()
        poll_until(watcher, encoder.socket.exists)
        assert encoder.socket.parent.stat().st_mode & 0o777 == 0o700


def test_a_stage_waits_for_those_that_share_its_gpu_at_its_first_start_alone(tmp_path, monkeypatch):
    with supervised(tmp_path, monkeypatch):
        neighbour, started = tmp_path / "neighbour", tmp_path / "started"
        stage = Stage("prefill worker 0", ["1", str(started)], {}, needs=(neighbour,))
        try:
            stage.start()
            time.sleep(1)
            assert stage.ending() is None and not started.exists()
            neighbour.touch()
            poll_until(Mock(), started.exists)

            neighbour.unlink()
            started.unlink()
            stage.restart("is frozen")
            stage.start()
            poll_until(Mock(), started.exists)
        finally:
            stage.child.kill()


def test_an_unwritable_temporary_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with pytest.raises(SetupError, match="TMPDIR"):
        socket_folder()
