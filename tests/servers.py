"""The real commands, started on free ports with one thread each.

    with servers.serve(MIMO_CHECKPOINT, "--dtype=float32") as server:
        server.client.chat.completions.create(model=server.model, messages=...)

    with servers.encoder(MIMO_CHECKPOINT) as encoder, servers.llm(MIMO_CHECKPOINT, encoders=[encoder]) as server:
        os.kill(encoder.pid, signal.SIGKILL)

Each block is entered once its server is ready; with `wait=False`, at once. A failure shows the server's log.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from functools import cached_property, partial
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.ports import free_port

ROOT = Path(__file__).parent.parent
START_SECONDS = 240


class Server:
    """`url` is what a peer dials: http, or tcp for an encoder. `http_url` has /ready and /metrics."""

    def __init__(self, process, log_path, model, url, http_url):
        self.process, self.pid, self.model, self.url, self.http_url = process, process.pid, model, url, http_url
        self._log_path = log_path

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    @cached_property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, timeout=240)

    def descendants(self):
        try:
            return psutil.Process(self.pid).children(recursive=True)
        except psutil.NoSuchProcess:
            return []

    def is_ready(self, encoders=None):
        """With `encoders`, whether the language service is ready with exactly that many connected."""
        try:
            response = httpx.get(f"{self.http_url}/ready", trust_env=False)
        except httpx.TransportError:
            return False
        return response.is_success and (encoders is None or response.json()["encoders"] == encoders)

    def metric(self, name, **labels):
        """Summed over the labels that are not given."""
        families = text_string_to_metric_families(httpx.get(f"{self.http_url}/metrics", trust_env=False).text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def wait_until(self, condition, seconds=START_SECONDS):
        deadline = time.monotonic() + seconds
        while not condition():
            assert self.process.poll() is None, f"the server exited with status {self.process.returncode}"
            assert time.monotonic() < deadline, f"still waiting after {seconds} s"
            time.sleep(0.2)

    def kill(self):
        if self.process.poll() is None:
            for process in [psutil.Process(self.pid), *self.descendants()]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()


@contextlib.contextmanager
def serve(model, *flags, port=None, env=None, wait=True, checkout=ROOT):
    port = port or free_port()
    url = f"http://127.0.0.1:{port}"
    with _run("serve", model, [f"--port={port}", *flags], env, url, url, checkout=checkout) as server:
        if wait:
            server.wait_until(lambda: "Ready: send requests" in server.log)
        yield server


@contextlib.contextmanager
def llm(model, *flags, encoders=(), port=None, env=None, wait=True, prefix=(), runner=()):
    """Also waits until `encoders` are connected. Name one that is down with an `--encoder` flag instead."""
    port = port or free_port()
    url = f"http://127.0.0.1:{port}"
    flags = [f"--port={port}", *(f"--encoder={encoder.url}" for encoder in encoders), *flags]
    with _run("llm", model, flags, env, url, url, prefix, runner) as server:
        if wait:
            server.wait_until(lambda: server.is_ready(len(encoders) or None))
        yield server


@contextlib.contextmanager
def encoder(model, *flags, port=None, env=None, wait=True, prefix=(), host="127.0.0.1", command="encoder"):
    """`prefix` is a command that runs the server in its own process, such as `taskset` or `nsenter`."""
    url, metrics_port = f"tcp://{host}:{port or free_port()}", free_port()
    flags = [f"--bind={url}", f"--metrics-port={metrics_port}", *flags]
    with _run(command, model, flags, env, url, f"http://{host}:{metrics_port}", prefix) as server:
        if wait:
            server.wait_until(server.is_ready)
        yield server


prefiller = partial(encoder, command="prefill")


@contextlib.contextmanager
def _run(command, model, flags, env, url, http_url, prefix=(), runner=(), checkout=ROOT):
    # The interpreter is for the kernel tests; a server takes the path that its users get.
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("EPD_") and k != "TRITON_INTERPRET"}
    with tempfile.TemporaryDirectory(prefix="epd-test-") as folder, open(Path(folder) / "log", "wb") as log:
        process = subprocess.Popen(
            [*prefix, sys.executable, *runner, "-m", "epd", command, str(model), *map(str, flags)],
            cwd=checkout,
            env=inherited | {"OMP_NUM_THREADS": "1", "TMPDIR": folder, "EPD_SHARE_GPUS": "1"} | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
        server = Server(process, Path(log.name), str(model), url, http_url)
        try:
            yield server
        finally:
            server.kill()
            # pytest shows this for a test that failed, and drops it otherwise.
            print(f"--- epd {command} (pid {server.pid}) ---\n{server.log[-20_000:]}", file=sys.stderr)
