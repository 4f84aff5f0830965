"""The command, against a scripted server and against ours."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from epd.cli import main
from tests import servers
from tests.epd.bench.test_report import step
from tests.paths import MIMO_CHECKPOINT


@contextlib.contextmanager
def plain_server(answer):
    """Has only the chat route, wants a key, and refuses every extension."""

    class Handler(BaseHTTPRequestHandler):
        def reply(self, status, data):
            self.send_response(status if self.headers["Authorization"] == "Bearer hush" else 401)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(data)

        def do_GET(self):
            self.reply(200, b'{"data": [{"id": "plain"}]}')

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path != "/v1/chat/completions":
                self.reply(404, b"")
            elif body.keys() != {"model", "messages", "stream", "temperature", "max_tokens"}:
                self.reply(400, b"unknown parameter")
            else:
                answer(self)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def two_words(handler):
    handler.reply(200, step("a") + step("b", finish="stop"))


@pytest.fixture
def bench(tmp_path):
    def run(url, *flags):
        status = main(["bench", f"--url={url}", "--api-key=hush", f"--output-json={tmp_path}/run.json", *flags])
        return status, json.loads((tmp_path / "run.json").read_text())

    return run


def test_failures_are_counted_by_cause_on_a_server_with_no_extensions(bench):
    def busy(handler):
        handler.reply(429, b"busy")

    script = iter([two_words, two_words, busy, lambda h: h.reply(200, step("a")), lambda h: None, busy, two_words])
    with plain_server(lambda handler: next(script)(handler)) as url:
        status, report = bench(f"{url}/v1/", "--num-prompts=6", "--max-concurrency=1")
    counts = {cause: failure["count"] for cause, failure in report["failures"].items()}
    assert counts == {"HTTP 429": 2, "stream cut short": 1, "connection lost": 1}
    assert (status, report["answered"], report["output_tokens"]) == (1, 2, 4)
    assert "hush" not in json.dumps(report)


def test_concurrency_is_reached_and_never_passed(bench):
    barrier = threading.Barrier(3, timeout=60)

    def in_threes(handler):
        barrier.wait()
        time.sleep(0.05)
        two_words(handler)

    with plain_server(in_threes) as url:
        status, report = bench(url, "--num-prompts=9", "--max-concurrency=3", "--num-warmups=0")
    spans = [(row["sent_s"], row["sent_s"] + row["e2el_ms"] / 1000) for row in report["requests"]]
    assert (status, max(sum(a <= start < b for a, b in spans) for start, _ in spans)) == (0, 3)
    assert min(row["ttft_ms"] for row in report["requests"]) >= 50


def test_a_rate_paces_requests_without_waiting_for_answers(bench):
    barrier = threading.Barrier(4, timeout=60)
    with plain_server(lambda handler: (barrier.wait(), two_words(handler))) as url:
        started = time.monotonic()
        status, _ = bench(url, "--num-prompts=4", "--request-rate=4", "--num-warmups=0", "--seed=0")
    assert status == 0
    assert time.monotonic() - started > 0.5


def test_a_server_that_cannot_be_loaded_is_explained(capsys):
    with plain_server(lambda handler: handler.reply(400, b"no video here")) as url:
        assert main(["bench", f"--url={url}"]) == 1
        assert "401" in capsys.readouterr().err
        assert main(["bench", f"--url={url}", "--api-key=hush", "--mix=video", "--num-prompts=1"]) == 1
        assert "warm-up video request failed (HTTP 400): no video here" in capsys.readouterr().err


def test_every_kind_is_answered_by_our_server_at_exact_lengths(bench, tmp_path):
    flags = ["--mix=text,image,video,audio", "--num-prompts=8", "--input-len=19", "--output-len=6", "--num-warmups=0"]
    flags += ["--image-size=64x64", "--video-size=64x64", "--media-seconds=1", f"--plot={tmp_path}/run.png"]
    with servers.llm(MIMO_CHECKPOINT, "--dtype=float32", "--api-key=hush") as server:
        status, report = bench(server.url, *flags)
    assert (status, report["output_tokens"]) == (0, 48)
    assert [row["input_tokens"] for row in report["requests"] if row["kind"] == "text"] == [19, 19]
    assert all("ttft_ms" in row for row in report["requests"])
    assert report["units"]["local"] >= 6
    assert 0 < report["stages"]["prefill_share"] < report["stages"]["busy"]["language model"]
    assert 0 < report["stages"]["busy"]["local encoder"] < 1
    assert report["units"]["cached"] == report["units"]["skipped"] == 0
    assert Image.open(tmp_path / "run.png").format == "PNG"
