"""A model hub on loopback, with one model under every name. The hub's real client talks to it."""

import contextlib
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

_SHARD_SECONDS = 0.5  # so that downloads which may overlap do


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {"config.json": b'{"architectures": ["LlamaForCausalLM"]}'}
        self.failure = None  # a status for every request
        self.error_code = None
        self.sent = []  # whole files
        self.sending = set()
        self.most_at_once = 0

    def publish(self, folder):
        paths = (path for path in folder.rglob("*") if path.is_file())
        self.files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}

    def shards_sent(self):
        return [name for name in self.sent if name.endswith(".safetensors")]

    def stop(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub = self.server
        self.name = self.path.split("/", 5)[-1]
        self.body = hub.files.get(self.name, b"")
        status = hub.failure or (200 if self.name in hub.files else 404)
        self.send_response(status)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha1(self.body).hexdigest())
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            self.body = self.body[int(part[1]) : int(part[2]) + 1]
        self.send_header("Content-Length", str(len(self.body)))
        if status == 404 or hub.error_code:
            self.send_header("X-Error-Code", hub.error_code or "EntryNotFound")
        self.end_headers()

    def do_GET(self):
        hub = self.server
        self.do_HEAD()
        if "Range" not in self.headers:
            hub.sent.append(self.name)
            if self.name.endswith(".safetensors"):
                hub.sending.add(self)
                hub.most_at_once = max(hub.most_at_once, len(hub.sending))
                threading.Event().wait(_SHARD_SECONDS)
                hub.sending.remove(self)
        self.wfile.write(self.body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve(cache, monkeypatch):
    """Points this process's client at a new hub, and at an empty cache."""
    hub = Hub()
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the client's retries
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.stop()


def shards_of(folder, *prefixes):
    """Those in which the index puts a tensor whose name starts with one of these."""
    files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    return {file for name, file in files.items() if name.startswith(prefixes)}
