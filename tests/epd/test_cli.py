import socket
import subprocess
import sys

import pytest

from epd.cli import main
from epd.commands import COMMANDS
from tests import servers
from tests.paths import MIMO_CHECKPOINT


@pytest.mark.parametrize("command", COMMANDS)
def test_help_loads_nothing_heavy(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "epd", command, "--help"]
    result = subprocess.run(arguments, cwd=servers.ROOT, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "EPD_LOG_LEVEL" in result.stdout
    assert "argparse" in imported
    assert not imported & {"torch", "numpy", "fastapi", "zmq", "huggingface_hub"}


def refusal(starting):
    with starting as server:
        assert server.process.wait(servers.START_SECONDS) == 1
        assert "Traceback" not in server.log
        assert "Ready" not in server.log
        return server.log


@pytest.mark.parametrize("start", [servers.serve, servers.llm, servers.encoder])
def test_a_folder_without_a_model_is_explained(start, tmp_path):
    assert f"No model found at '{tmp_path}'" in refusal(start(tmp_path, wait=False))


def test_a_port_in_use_is_explained():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        log = refusal(servers.serve(MIMO_CHECKPOINT, port=taken.getsockname()[1], wait=False))
    assert "already in use" in log
    assert "--port" in log


def test_a_bad_variable_is_explained():
    assert "EPD_TP=two" in refusal(servers.serve(MIMO_CHECKPOINT, env={"EPD_TP": "two"}, wait=False))


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["encoder", "--bind=5555"], "Write tcp://HOST:PORT"),
        (["encoder", "--bind=tcp://0.0.0.0:{taken}"], "needs a shared key"),
        (["encoder", "--bind=tcp://127.0.0.1:{taken}"], "Choose another --bind"),
        (["encoder", "--bind=ipc://{folder}/absent/socket"], "Choose another --bind"),
        (["encoder", "--bind=ipc://{folder}/socket", "--metrics-port={taken}"], "Choose another --metrics-port"),
        (["llm", "--encoder=somewhere"], "Write tcp://HOST:PORT"),
        (["llm", "--shared-key=short"], "openssl rand"),
        (["serve", "--encrypt"], "--shared-key"),
        (["serve", "--allowed-media-network=intranet"], "10.0.0.0/8"),
        (["serve", "--allowed-local-media-path={folder}/absent"], "Create it"),
    ],
)
def test_a_mistake_is_explained_before_any_model_is_opened(arguments, advice, tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = [argument.format(taken=taken.getsockname()[1], folder=tmp_path) for argument in arguments]
        assert main([*arguments, str(tmp_path)]) == 1
    assert advice in capsys.readouterr().err


def test_too_little_memory_is_explained():
    # Weights larger than any address space.
    flags = ["--load-format=dummy", f'--hf-overrides={{"vision_config": {{"hidden_size": {1 << 40}}}}}']
    assert "too little memory" in refusal(servers.encoder(MIMO_CHECKPOINT, *flags, wait=False))


def test_the_version_is_the_charts(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    name, version = capsys.readouterr().out.split()
    assert name == "epd"
    assert f"appVersion: {version}\n" in (servers.ROOT / "deploy/chart/Chart.yaml").read_text()
