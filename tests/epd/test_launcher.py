import base64
import os
import re
import signal
import time

import psutil
import pytest

from epd.cli import main
from epd.launcher import command_line
from modeling.options import ModelOptions
from tests import servers
from tests.paths import MEDIA, MIMO_CHECKPOINT


def ask(server, image):
    url = "data:image/png;base64," + base64.b64encode((MEDIA / image).read_bytes()).decode()
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    return server.client.chat.completions.create(model=server.model, messages=messages, max_tokens=2).epd["units"]


def started(server, name):
    """The pid of each process that the launcher has started under this name."""
    return [int(pid) for pid in re.findall(rf"Started {name} \(pid (\d+)\)", server.log)]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_all_end(processes):
    deadline = time.monotonic() + 10
    while (left := list(filter(is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    for process in left:
        process.kill()
    assert not left


def test_serves_remotely_restarts_an_encoder_and_stops_on_ctrl_c():
    key = "a key of more than 16 characters"
    with servers.serve(MIMO_CHECKPOINT, "--encoders=2", env={"EPD_SHARED_KEY": key}) as server:
        assert server.is_ready(encoders=2)
        assert ask(server, "twin_red.png")["remote"] == 1
        assert not any(key in " ".join(process.cmdline()) for process in server.descendants())

        for name in ("encoder 0", "encoder 1"):
            psutil.Process(*started(server, name)).kill()
        server.wait_until(lambda: len(started(server, r"encoder \d")) == 4 and not server.is_ready(encoders=2))
        server.wait_until(lambda: server.is_ready(encoders=2))
        assert ask(server, "twin_green.png")["remote"] == 1

        processes = server.descendants()
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(25) == 0
        assert_all_end(processes)
        assert server.log.count(f"Ready: send requests to {server.url}/v1\n") == 1
        assert "Traceback" not in server.log


def test_killing_the_launcher_ends_every_process():
    with servers.serve(MIMO_CHECKPOINT) as server:
        processes = server.descendants()
        assert len(processes) >= 3  # an encoder, the front and a rank
        server.process.kill()
        assert_all_end(processes)


def test_without_encoders_it_encodes_locally_and_ends_with_its_language_service():
    with servers.serve(MIMO_CHECKPOINT, "--encoders=0") as server:
        assert ask(server, "twin_red.png")["local"] == 1
        processes = server.descendants()
        psutil.Process(*started(server, "the language service")).kill()
        assert server.process.wait(25) == 1
        assert_all_end(processes)


@pytest.mark.parametrize(("victim", "status"), [("launcher", 0), ("encoder", 1)])
def test_sigterm_while_starting_ends_every_process(victim, status):
    with servers.serve(MIMO_CHECKPOINT, wait=False) as server:
        server.wait_until(lambda: started(server, "the language service"))
        processes = server.descendants()
        psutil.Process(server.pid if victim == "launcher" else started(server, "encoder 0")[0]).terminate()
        assert server.process.wait(60) == status
        assert_all_end(processes)
        assert "Ready" not in server.log


def test_stages_inherit_every_variable_but_the_settings(monkeypatch):
    monkeypatch.setenv("EPD_KERNELS", "torch")
    monkeypatch.setenv("EPD_DTYPE", "bfloat16")
    _, environment = command_line("encoder", [ModelOptions()])
    assert environment["EPD_KERNELS"] == "torch"
    assert "EPD_DTYPE" not in environment


def test_with_several_hosts_it_becomes_torchrun_and_leaves_time_for_the_drain(monkeypatch):
    def execve(_, command, environment):
        raise SystemExit(command, environment)

    monkeypatch.setattr(os, "execve", execve)
    with pytest.raises(SystemExit) as started:
        main(["serve", "m", "--device=cpu", "--tp=8", "--nnodes=2", "--node-rank=1", "--drain-timeout=300"])
    command, environment = started.value.args
    assert {"torch.distributed.run", "--nproc-per-node=4", "--node-rank=1", "--drain-timeout=300.0"} <= set(command)
    assert int(environment["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]) > 300
