"""Gets the bytes that a media URL names: inline, from a public host, or from an allowed folder."""

import asyncio
import base64
import io
import ipaddress
import socket
import ssl
import threading
import zlib
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes, urlsplit

import httpcore
import httpx
import pybase64

from processors.media.frames import join_frames
from processors.options import MediaLimits
from protocol.units import MediaError

Resolver = Callable[[str, int], Awaitable[list[str]]]

HEADERS = [(b"User-Agent", b"epd-server"), (b"Accept", b"*/*"), (b"Accept-Encoding", b"identity")]
REDIRECTS = (301, 302, 303, 307, 308)
TO_STANDARD = str.maketrans("-_", "+/", " \t\r\n")
NAT64 = ipaddress.ip_network("64:ff9b::/96")
INLINE_BYTES = 1 << 16  # a data URL this short decodes faster than a thread wakes
SLICE = 1 << 16  # letters of base64 at a time, so that none is copied whole and other threads get their turn
DEFLATED_SLICE = 1 << 12  # bytes inflated at a time: they grow at most a thousandfold
FRAMES_URL = "data:video/jpeg;base64,"  # followed by images, with commas between them
CONNECT_SECONDS = 5  # for each address of a host but its last


class Allowance:
    """The bytes that one request's media may still take. Its parts are each within the limits, but may be many."""

    def __init__(self, limits: MediaLimits, count: Callable[[int], None] = lambda num_bytes: None) -> None:
        """`count` is told of every byte taken, and may refuse it by raising."""
        self._limit = limits.max_request_media_bytes
        self._left = self._limit
        self._count = count
        self._lock = threading.Lock()

    def take(self, num_bytes: int) -> None:
        with self._lock:
            self._left -= num_bytes
        if self._left < 0:
            raise MediaError(f"The request's media totals over {self._limit:,} bytes (--max-request-media-bytes).")
        self._count(num_bytes)


def decode_base64(text: str, start: int = 0) -> bytes:
    """Takes either alphabet, line breaks and missing padding."""
    data = io.BytesIO()
    letters = ""
    try:
        for offset in range(start, len(text), SLICE):
            piece = text[offset : offset + SLICE]
            is_standard = not any(chr(code) in piece for code in TO_STANDARD)  # far quicker than translating
            letters += piece if is_standard else piece.translate(TO_STANDARD)
            whole = len(letters.rstrip("=")) // 4 * 4
            if "=" in letters[:whole] or len(letters) - whole > 8:
                raise ValueError
            data.write(pybase64.b64decode(letters[:whole], validate=True))
            letters = letters[whole:]
        letters = letters.rstrip("=")
        data.write(pybase64.b64decode(letters + "=" * (-len(letters) % 4), validate=True))
    except ValueError:
        raise MediaError("The data is not valid base64.") from None
    return data.getvalue()


def is_public(address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    if isinstance(address, ipaddress.IPv6Address):
        if address in NAT64:
            return is_public(ipaddress.IPv4Address(int(address) & 0xFFFFFFFF))
        if inner := address.ipv4_mapped or address.sixtofour:
            return is_public(inner)
        if address.is_site_local:
            return False
    return address.is_global and not address.is_multicast and not address.is_reserved


async def resolve_host(host: str, port: int) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


class GuardedNetwork(httpcore.AsyncNetworkBackend):
    """Every connection, after a redirect too, goes to an address that was checked, with no second look-up."""

    def __init__(self, allowed: tuple[str, ...], resolve: Resolver) -> None:
        self._allowed = [ipaddress.ip_network(network, strict=False) for network in allowed]
        self._resolve = resolve
        self._network = httpcore.AnyIOBackend()

    async def connect_tcp(self, host: str, port: int, *args: Any, **kwargs: Any) -> httpcore.AsyncNetworkStream:
        addresses = await self._resolve(host, port)
        for address in map(ipaddress.ip_address, addresses):
            if not is_public(address) and not any(address in network for network in self._allowed):
                raise MediaError("The URL leads to an address that is not public (--allowed-media-network).")
        for name in addresses:
            try:
                return await self._network.connect_tcp(name, port, None if name == addresses[-1] else CONNECT_SECONDS)
            except (httpcore.ConnectError, httpcore.ConnectTimeout):
                continue
        raise httpcore.ConnectError


class Fetcher:
    def __init__(self, limits: MediaLimits, resolve: Resolver = resolve_host) -> None:
        self._limits = limits
        folder = limits.allowed_local_media_path
        self._folder = Path(folder).expanduser().resolve() if folder else None
        # A bare pool keeps no cookies between clients, uses no proxy and inflates nothing.
        self._pool = httpcore.AsyncConnectionPool(
            ssl_context=httpx.create_ssl_context(),
            max_connections=256,
            max_keepalive_connections=32,
            keepalive_expiry=5,
            network_backend=GuardedNetwork(limits.allowed_media_network, resolve),
        )

    async def fetch(self, url: str, allowance: Allowance | None = None) -> bytes:
        allowance = allowance or Allowance(self._limits)
        scheme = url[:64].lstrip().partition(":")[0].lower()
        if scheme == "data":
            data = self._inline(url) if len(url) < INLINE_BYTES else await asyncio.to_thread(self._inline, url)
            allowance.take(len(data))
            return data
        if scheme == "file":
            return await asyncio.to_thread(self._read, url.strip(), allowance)
        if scheme not in ("http", "https"):
            raise MediaError("A media URL must start with data:, http://, https:// or file://.")
        try:
            async with asyncio.timeout(self._limits.media_fetch_timeout):
                return await self._download(httpx.URL(url.strip()), allowance)
        except TimeoutError:
            seconds = self._limits.media_fetch_timeout
            raise MediaError(f"The download took more than {seconds:g} seconds (--media-fetch-timeout).") from None
        except zlib.error:
            raise MediaError("The URL's host sent compressed data that is damaged or cut short.") from None
        except (httpx.InvalidURL, UnicodeError):
            raise MediaError("The URL is not valid.") from None
        except (OSError, httpcore.NetworkError, httpcore.ProtocolError, httpcore.TimeoutException) as error:
            if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in (error, *error.args)):
                raise MediaError("The URL's host has a certificate that this server does not trust.") from error
            raise MediaError("The URL's host could not be reached, or the download broke off.") from error

    async def close(self) -> None:
        await self._pool.aclose()

    def _inline(self, url: str) -> bytes:
        if url[: len(FRAMES_URL)].lower() == FRAMES_URL:
            frames = url[len(FRAMES_URL) :].rstrip(",").split(",", self._limits.max_video_frames)
            if len(frames) > (most := self._limits.max_video_frames):
                raise MediaError(f"The frames are over the limit of {most} (--max-video-frames).")
            data = join_frames([decode_base64(unquote(frame)) for frame in frames])
            self._limits.check_file_size(len(data))
            return data
        # The last comma, since a parameter can hold one (`;codecs=vp8,opus`) and base64 cannot.
        start = url.rfind(",", 0, 1024) + 1
        if "base64" not in (parameter.strip(" ,") for parameter in url[:start].lower().split(";")[1:]):
            raise MediaError("A data URL must have the form data:TYPE;base64,DATA.")
        data = decode_base64(unquote(url[start:])) if "%" in url else decode_base64(url, start)
        self._limits.check_file_size(len(data))
        return data

    def _read(self, url: str, allowance: Allowance) -> bytes:
        if self._folder is None:
            raise MediaError("This server does not read local files (--allowed-local-media-path).")
        try:
            parts = urlsplit(url)
            path = Path(unquote(parts.path)).resolve()
            if parts.netloc in ("", "localhost") and path.is_relative_to(self._folder) and path.is_file():
                self._limits.check_file_size(num_bytes := path.stat().st_size)
                allowance.take(num_bytes)
                return path.read_bytes()
        except MediaError:
            raise
        except (OSError, ValueError, RuntimeError):
            pass
        # One message for every cause, so that it does not tell which files exist.
        raise MediaError("The URL names no readable file in the allowed folder.")

    async def _download(self, url: httpx.URL, allowance: Allowance) -> bytes:
        logins: dict[tuple[str, bytes], bytes] = {}  # by origin, so that no redirect takes a password elsewhere
        for _hop in range(self._limits.media_fetch_redirects + 1):
            if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 65536:
                raise MediaError("The URL, or one that it redirects to, is not a valid http or https URL.")
            target = httpcore.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path)
            origin = (url.scheme, url.netloc)
            if url.userinfo:
                user, _, password = url.userinfo.partition(b":")
                logins[origin] = base64.b64encode(unquote_to_bytes(user + b":" + password))
            sent = [(b"Host", url.netloc), *HEADERS]
            if origin in logins:
                sent.append((b"Authorization", b"Basic " + logins[origin]))
            async with self._pool.stream("GET", target, headers=sent) as response:
                headers = httpx.Headers(response.headers)
                if response.status in REDIRECTS and "location" in headers:
                    url = url.join(headers["location"])
                    continue
                if response.status != 200:
                    raise MediaError(f"The URL answered with HTTP status {response.status}.")
                if (length := headers.get("content-length", "")).isdecimal():
                    self._limits.check_file_size(int(length))
                body = io.BytesIO()
                async for chunk in response.aiter_stream():
                    allowance.take(body.write(chunk))
                    self._limits.check_file_size(body.tell())
            # Object stores send a file as it was stored, whatever encoding was asked for.
            encodings = headers.get_list("content-encoding", split_commas=True)
            encodings = [encoding.lower() for encoding in encodings]
            if unread := {"br", "zstd", "compress"}.intersection(encodings):
                raise MediaError(f"The URL's host sent the file compressed with {min(unread)}, which is not read.")
            if {"gzip", "x-gzip", "deflate"}.intersection(encodings):
                return await self._inflate(body.getvalue(), allowance)
            return body.getvalue()
        raise MediaError("The URL redirects too many times (--media-fetch-redirects).")

    async def _inflate(self, deflated: bytes, allowance: Allowance) -> bytes:
        body = io.BytesIO()
        position = 0
        while position < len(deflated):  # gzip may have several members
            inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # with gzip's header or zlib's
            while not inflater.eof:
                piece = deflated[position : position + DEFLATED_SLICE]
                if not piece:
                    raise zlib.error
                allowance.take(body.write(inflater.decompress(piece)))
                self._limits.check_file_size(body.tell())
                position += len(piece) - len(inflater.unused_data)
                await asyncio.sleep(0)
        return body.getvalue()
