"""Every name here resolves, by a stub, to this test's own server on loopback."""

import asyncio
import base64
import gzip
import ipaddress
import ssl
import subprocess
import textwrap
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from processors.media.fetch import Fetcher, decode_base64, is_public
from processors.options import MediaLimits
from protocol.units import MediaError

DATA = bytes(range(256)) + b"\xff"
TEXT = base64.b64encode(DATA).decode()
DEFLATED = {"/gzip": gzip.compress(DATA), "/half": gzip.compress(DATA)[:99], "/zeros": gzip.compress(bytes(1 << 24))}
OWN = {"allowed_media_network": ("127.0.0.1",)}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.seen.append((self.headers["Host"].split(":")[0], self.client_address))
        self.server.logins.append(self.headers["Authorization"])
        if self.path in DEFLATED:
            self.send_response(200)
            self.send_header("Content-Encoding", "gzip")
            self.send_header("Content-Length", str(len(DEFLATED[self.path])))
            self.end_headers()
            self.wfile.write(DEFLATED[self.path])
            return
        port = self.server.server_port
        onward = {"/moved": "/file", "/loop": "/loop", "/away": f"http://other.test:{port}/", "/disk": "file:///x"}
        onward["/mirror"] = f"http://mirror.test:{port}/file"
        self.send_response(302 if self.path in onward else 404 if self.path == "/missing" else 200)
        if self.path in onward:
            self.send_header("Location", onward[self.path])
        if self.path != "/unsized":
            self.send_header("Content-Length", str(len(DATA) + (self.path in ("/short", "/stalled"))))
        self.close_connection = self.path in ("/unsized", "/short")
        self.end_headers()
        self.wfile.write(DATA)

    def handle(self):
        with suppress(OSError):
            super().handle()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://media.test:{server.server_port}"
        server.logins = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


async def resolve(host, port):
    return ["127.0.0.1", "127.0.0.2"] if host == "other.test" else ["127.0.0.1"]


def fetch(*urls, **limits):
    async def run():
        fetcher = Fetcher(MediaLimits(**limits), resolve)
        try:
            return [await fetcher.fetch(url) for url in urls]
        finally:
            await fetcher.close()

    return asyncio.run(run())


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/png;base64,{TEXT}",
        f"DATA:;BASE64,{TEXT.rstrip('=')}",
        f"data:video/webm;codecs=vp8,opus;base64,{base64.encodebytes(DATA).decode()}",
        f"data:application/octet-stream;charset=utf-8;base64,{base64.urlsafe_b64encode(DATA).decode()}",
        f"data:;base64,{TEXT.replace('=', '%3D')}",
    ],
    ids=range(5),
)
def test_data_urls_in_every_spelling(url):
    assert fetch(url) == [DATA]


@pytest.mark.parametrize("url", ["data:;base64,a*b=", "data:;base64,é", "data:;base64,abcde", "data:,ab", "a.png", ""])
def test_what_is_not_base64_or_a_url_is_refused(url):
    with pytest.raises(MediaError):
        fetch(url)


@given(st.binary(max_size=40), st.integers(1, 9), st.booleans())
def test_base64_is_the_same_however_it_is_sliced(data, size, padded):
    text = "\r\n".join(textwrap.wrap(base64.b64encode(data).decode(), 7)).rstrip("" if padded else "=")
    with mock.patch("processors.media.fetch.SLICE", size):
        assert decode_base64(text) == data
        with pytest.raises(MediaError):
            decode_base64(f"QQ=={text}QUFB")


def test_https_checks_the_certificate_against_the_name(server, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=media.test -days 2"
    names = ["-addext", "subjectAltName=DNS:media.test"]
    subprocess.run([*request.split(), *names, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server.get_request = lambda: (context.wrap_socket((pair := server.socket.accept())[0], server_side=True), pair[1])
    url = server.url.replace("http", "https") + "/moved"
    with pytest.raises(MediaError, match="certificate"):
        fetch(url, **OWN)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    assert fetch(url, **OWN) == [DATA]
    with pytest.raises(MediaError, match="certificate"):
        fetch(url.replace("media.test", "misnamed.test"), **OWN)


def test_a_private_address_is_never_contacted_by_default(server):
    with pytest.raises(MediaError, match="not public"):
        fetch(f"{server.url}/file")
    assert not server.seen


def test_downloads_share_a_connection_and_follow_redirects(server):
    assert fetch(f"{server.url}/file", f"{server.url}/moved", **OWN) == [DATA, DATA]
    assert server.seen[0] == server.seen[1] and server.seen[0][0] == "media.test"


@pytest.mark.parametrize(
    ("path", "limits", "message"),
    [
        ("/away", {}, "not public"),
        ("/disk", {}, "not a valid http"),
        ("/loop", {}, "redirects too many"),
        ("/missing", {}, "404"),
        ("/short", {}, "broke off"),
        ("/stalled", {"media_fetch_timeout": 0.2}, "--media-fetch-timeout"),
        ("/file", {"max_media_bytes": 100}, "--max-media-bytes"),
        ("/file", {"max_request_media_bytes": 100}, "--max-request-media-bytes"),
        ("/unsized", {"max_media_bytes": 100}, "--max-media-bytes"),
    ],
)
def test_a_failed_download_says_why(server, path, limits, message):
    with pytest.raises(MediaError, match=message):
        fetch(server.url + path, **OWN, **limits)
    assert {host for host, _ in server.seen} == {"media.test"}


def test_addresses_are_classified_without_being_contacted():
    private = ["127.0.0.1", "10.0.0.1", "100.64.0.1", "169.254.0.1", "0.0.0.0", "224.0.0.1", "::1", "::", "fd00::1"]
    private += ["fe80::1", "fec0::1", "::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::10.0.0.1", "2002:a00:1::"]
    public = ["1.2.3.4", "2600::1", "::ffff:1.2.3.4", "64:ff9b::1.2.3.4"]
    assert [name for name in private + public if is_public(ipaddress.ip_address(name))] == public


def test_local_files_stay_inside_the_allowed_folder(tmp_path):
    (folder := tmp_path / "allowed").mkdir()
    (folder / "a b.png").write_bytes(DATA)
    (tmp_path / "outside.png").write_bytes(DATA)
    (folder / "link.png").symlink_to(tmp_path / "outside.png")
    assert fetch((folder / "a b.png").as_uri(), allowed_local_media_path=str(folder)) == [DATA]
    with pytest.raises(MediaError, match="--allowed-local-media-path"):
        fetch((folder / "a b.png").as_uri())
    for name in ("../outside.png", "link.png", "absent.png", "%00"):
        with pytest.raises(MediaError, match="no readable file"):
            fetch(f"{folder.as_uri()}/{name}", allowed_local_media_path=str(folder))


def test_a_gzip_download_is_inflated_within_the_limit(server):
    assert fetch(f"{server.url}/gzip", **OWN) == [DATA]
    for path, reason in (("half", "cut short"), ("zeros", "--max-media-bytes")):
        with pytest.raises(MediaError, match=reason):
            fetch(f"{server.url}/{path}", max_media_bytes=100_000, **OWN)


def test_a_password_goes_to_its_own_origin_alone(server):
    url = server.url.replace("//", "//me:p%40ss@")
    assert fetch(f"{url}/moved", f"{url}/mirror", **OWN) == [DATA, DATA]
    assert server.logins == [f"Basic {base64.b64encode(b'me:p@ss').decode()}"] * 3 + [None]
