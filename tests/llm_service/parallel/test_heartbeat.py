"""Two hosts of one rank each. The second holds its interpreter for longer than a serving host may be silent."""

import os
import subprocess
import sys

from tests.servers import ROOT

HOSTS = """
import ctypes, os, sys, time
from datetime import timedelta
from llm_service.parallel import heartbeat
from llm_service.parallel.layout import ParallelLayout
from llm_service.parallel.ranks import join

heartbeat.BEAT_SECONDS = 0.05
heartbeat.LOST_AFTER = timedelta(seconds=2)
is_slow = os.fork() == 0
os.environ.update(RANK=str(int(is_slow)), LOCAL_RANK="0", WORLD_SIZE="2", LOCAL_WORLD_SIZE="1")
ranks = join("cpu", sys.argv[1], ParallelLayout(tp=2))
if is_slow:
    ctypes.PyDLL(None).sleep(4)
heartbeat.has_loaded.set()
ranks.share_bytes(b"", source=1)
if is_slow:
    time.sleep(0.5)
    ctypes.PyDLL(None).sleep(4)
else:
    print("loaded", flush=True)
    time.sleep(30)
"""


def test_a_silent_host_is_lost_while_it_serves_but_not_while_it_loads(tmp_path):
    command = [sys.executable, "-c", HOSTS, f"file://{tmp_path}/rendezvous"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (run.stdout.splitlines()[-1:], run.returncode) == (["loaded"], 1), run.stderr
    assert "silent for 2 s" in run.stderr
