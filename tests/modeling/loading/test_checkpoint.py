"""A model's files from a hub of the test's own."""

import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from protocol.errors import SetupError

MODEL = ModelOptions("owner/model")
CONFIG = b'{"architectures": ["LlamaForCausalLM"]}'


class Hub(BaseHTTPRequestHandler):
    """It has config.json alone."""

    def do_HEAD(self):
        status = self.server.failure or (200 if self.path.endswith("/config.json") else 404)
        self.send_response(status)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", "b" * 40)
        self.send_header("Content-Length", str(len(CONFIG)))
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONFIG)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.failure, url = None, f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the client's retries
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_failing_hub_is_not_taken_for_an_absent_file(hub, status):
    checkpoint, hub.failure = Checkpoint(MODEL), status
    with pytest.raises(SetupError, match=f"HTTP {status} for generation_config.json"):
        checkpoint.json("generation_config.json", optional=True)
    with pytest.raises(SetupError, match=f"HTTP {status} for config.json"):
        Checkpoint(ModelOptions("owner/other"))


def test_a_model_that_has_started_once_starts_while_the_hub_fails(hub):
    assert not Checkpoint(MODEL).has("generation_config.json")
    hub.failure = 503
    assert not Checkpoint(MODEL).has("generation_config.json")
