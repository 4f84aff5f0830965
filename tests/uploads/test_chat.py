import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import epd.chat
from epd.chat import kind_of
from epd.cli import main
from tests.paths import MEDIA
from tests.uploads.asking import ENTRIES, HTTP, KEY, part


@pytest.fixture
def chat(capsys):
    def run(*arguments):
        return main(["chat", *map(str, arguments)]), *capsys.readouterr()

    return run


@contextmanager
def answering(*chunks):
    """The URL of a server that streams these chunks and hangs up."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            events = "".join(f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n" for chunk in chunks)
            self.wfile.write(f"HTTP/1.0 200 OK\r\n\r\n{events}".encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        yield f"--url=127.0.0.1:{server.server_port}"


def delta(finish_reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}


def test_the_kind_is_told_from_the_bytes():
    kinds = {entry["file"]: entry["kind"] for entry in ENTRIES if entry["expect"] != "reject"}
    kinds |= {"animated.gif": "video", "audio_as_image.png": "audio", "audio_as_video.mp4": "audio"}
    assert {file: kind_of((MEDIA / file).read_bytes()) for file in kinds} == kinds


@pytest.mark.parametrize("upload", ["kept", "refused", "lost"])
def test_the_greedy_answer_is_printed(server_of, chat, monkeypatch, upload):
    if upload != "kept":
        monkeypatch.setattr("epd.chat._upload", lambda *_: "file-elsewhere" if upload == "lost" else None)
    monkeypatch.setattr("epd.chat._SLICE", 3 * 100)
    server, files = server_of("mimo"), ["phone.heic", "phone_rotated.mov", "voice_memo.m4a"]
    content = [*map(part, files), {"type": "text", "text": "What is this?"}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 12, "temperature": 0}
    message = HTTP.post(f"{server.url}/v1/chat/completions", json=body).json()["choices"][0]["message"]
    flags = [f"--url={server.url}/v1", f"--api-key={KEY}", "--max-tokens=12"]
    status, out, err = chat("What is this?", MEDIA / files[0], *flags, *(MEDIA / file for file in files[1:]))
    reasoning = (message["reasoning_content"] or "").strip()
    assert (status, out.strip()) == (0, message["content"].strip()) and (out.strip() or reasoning)
    assert reasoning in err and "--max-tokens" in err


def test_a_pdf_is_uploaded_and_deleted_afterwards(server_of, chat, monkeypatch):
    ids = []
    upload = epd.chat._upload
    monkeypatch.setattr("epd.chat._upload", lambda *arguments: ids.append(upload(*arguments)) or ids[-1])
    url = server_of("mimo").url
    assert chat("What?", MEDIA / "document.pdf", f"--url={url}", f"--api-key={KEY}", "--max-tokens=1")[0] == 0
    assert ids[0].startswith("file-") and HTTP.get(f"{url}/v1/files/{ids[0]}").status_code == 404


def test_reasoning_is_kept_apart_from_the_answer(chat):
    chunks = [delta(reasoning_content="Fur, "), delta(reasoning_content="ears."), delta(content="\nA\u2028")]
    with answering(*chunks, delta("stop", content="cat.")) as url:
        assert chat("What?", url, "--served-model-name=any") == (0, "A\u2028cat.\n", "Fur, ears.\n")


@pytest.mark.parametrize("ending", [[], [{"error": {"message": "A rank has stopped."}}]])
def test_half_an_answer_is_a_failure(chat, ending):
    with answering(delta(content="A"), *ending) as url:
        status, out, err = chat("What?", url, "--served-model-name=any")
    assert (status, out) == (1, "A\n") and "broke off" in err and ("rank" in err) == bool(ending)


def test_failures_say_what_to_do(server_of, chat):
    url, key = f"--url={server_of('mimo').url}", f"--api-key={KEY}"
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        for arguments, expected in [
            ([url], "Give a question"),
            (["What?", f"--url=http://127.0.0.1:{silent.getsockname()[1]}"], "Start one with `epd serve`"),
            (["What?", url], "--api-key"),
            (["What?", MEDIA / "absent.jpg", url, key], "Cannot read"),
            (["What?", MEDIA / "error_page.jpg", url, key], "error_page.jpg is not an image"),
            (["What?", MEDIA / "card.png", MEDIA / "truncated.jpg", url, key], "truncated.jpg: The image is damaged"),
        ]:
            status, out, err = chat(*arguments)
            assert (status, out) == (1, "") and expected in err
