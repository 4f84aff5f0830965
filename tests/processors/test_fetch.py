"""Every name here resolves, by a stub, to this test's own server on loopback."""

import asyncio
import base64
import ipaddress
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from processors.fetch import Fetcher, is_public
from processors.options import MediaLimits
from protocol.units import MediaError

DATA = bytes(range(256)) + b"\xff"
TEXT = base64.b64encode(DATA).decode()
OWN = {"allowed_media_network": ("127.0.0.1",)}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.seen.append((self.headers["Host"].split(":")[0], self.client_address))
        port = self.server.server_port
        onward = {"/moved": "/file", "/loop": "/loop", "/away": f"http://other.test:{port}/", "/disk": "file:///x"}
        self.send_response(302 if self.path in onward else 404 if self.path == "/missing" else 200)
        if self.path in onward:
            self.send_header("Location", onward[self.path])
        if self.path != "/unsized":
            self.send_header("Content-Length", str(len(DATA) + (self.path in ("/short", "/stalled"))))
        self.close_connection = self.path in ("/unsized", "/short")
        self.end_headers()
        self.wfile.write(DATA)

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.url = [], f"http://media.test:{server.server_port}"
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
