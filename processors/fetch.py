"""Gets the bytes that a media URL names: inline, from a public host, or from an allowed folder."""

import asyncio
import binascii
import ipaddress
import socket
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import httpcore
import httpx

from processors.options import MediaLimits
from protocol.errors import SetupError
from protocol.units import MediaError

Resolver = Callable[[str, int], Awaitable[list[str]]]

HEADERS = [(b"User-Agent", b"epd-server"), (b"Accept", b"*/*"), (b"Accept-Encoding", b"identity")]
REDIRECTS = (301, 302, 303, 307, 308)
URL_SAFE = bytes.maketrans(b"-_", b"+/")
NAT64 = ipaddress.ip_network("64:ff9b::/96")
INLINE_BYTES = 1 << 16  # a data URL this short decodes faster than a thread wakes
CONNECT_SECONDS = 5  # for each address of a host but its last


def decode_base64(text: str) -> bytes:
    """Takes either alphabet, line breaks and missing padding."""
    try:
        letters = text.encode("ascii").translate(URL_SAFE, b" \t\r\n").rstrip(b"=")
        return binascii.a2b_base64(letters + b"=" * (-len(letters) % 4), strict_mode=True)
    except ValueError:
        raise MediaError("The data is not valid base64.") from None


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
        try:
            self._allowed = [ipaddress.ip_network(network, strict=False) for network in allowed]
        except ValueError as error:
            raise SetupError(f"--allowed-media-network: {error}.") from None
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
        if self._folder and not self._folder.is_dir():
            raise SetupError(f"--allowed-local-media-path: {folder} is not a folder.")
        # A bare pool keeps no cookies between clients, uses no proxy and inflates nothing.
        self._pool = httpcore.AsyncConnectionPool(
            ssl_context=httpx.create_ssl_context(),
            max_connections=256,
            max_keepalive_connections=32,
            keepalive_expiry=5,
            network_backend=GuardedNetwork(limits.allowed_media_network, resolve),
        )

    async def fetch(self, url: str) -> bytes:
        url = url.strip()
        scheme = url[:8].partition(":")[0].lower()
        if scheme == "data":
            return self._inline(url) if len(url) < INLINE_BYTES else await asyncio.to_thread(self._inline, url)
        if scheme == "file":
            return await asyncio.to_thread(self._read, url)
        if scheme not in ("http", "https"):
            raise MediaError("A media URL must start with data:, http://, https:// or file://.")
        try:
            async with asyncio.timeout(self._limits.media_fetch_timeout):
                return await self._download(httpx.URL(url))
        except TimeoutError:
            seconds = self._limits.media_fetch_timeout
            raise MediaError(f"The download took more than {seconds:g} seconds (--media-fetch-timeout).") from None
        except (httpx.InvalidURL, UnicodeError):
            raise MediaError("The URL is not valid.") from None
        except (OSError, httpcore.NetworkError, httpcore.ProtocolError, httpcore.TimeoutException) as error:
            raise MediaError("The URL's host could not be reached, or the download broke off.") from error

    async def close(self) -> None:
        await self._pool.aclose()

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > self._limits.max_media_bytes:
            raise MediaError(f"The file is larger than {self._limits.max_media_bytes:,} bytes (--max-media-bytes).")

    def _inline(self, url: str) -> bytes:
        # The last comma, since a parameter can hold one (`;codecs=vp8,opus`) and base64 cannot.
        header, _, payload = url.rpartition(",")
        if "base64" not in (parameter.strip() for parameter in header.lower().split(";")[1:]):
            raise MediaError("A data URL must have the form data:TYPE;base64,DATA.")
        data = decode_base64(unquote(payload))
        self._check_size(len(data))
        return data

    def _read(self, url: str) -> bytes:
        if self._folder is None:
            raise MediaError("This server does not read local files (--allowed-local-media-path).")
        try:
            parts = urlsplit(url)
            path = Path(unquote(parts.path)).resolve()
            if parts.netloc in ("", "localhost") and path.is_relative_to(self._folder) and path.is_file():
                self._check_size(path.stat().st_size)
                return path.read_bytes()
        except MediaError:
            raise
        except (OSError, ValueError, RuntimeError):
            pass
        # One message for every cause, so that it does not tell which files exist.
        raise MediaError("The URL names no readable file in the allowed folder.")

    async def _download(self, url: httpx.URL) -> bytes:
        for _ in range(self._limits.media_fetch_redirects + 1):
            if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 65536:
                raise MediaError("The URL, or one that it redirects to, is not a valid http or https URL.")
            target = httpcore.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path)
            async with self._pool.stream("GET", target, headers=[(b"Host", url.netloc), *HEADERS]) as response:
                headers = httpx.Headers(response.headers)
                if response.status in REDIRECTS and "location" in headers:
                    url = url.join(headers["location"])
                    continue
                if response.status != 200:
                    raise MediaError(f"The URL answered with HTTP status {response.status}.")
                if (length := headers.get("content-length", "")).isdecimal():
                    self._check_size(int(length))
                body = bytearray()
                async for chunk in response.aiter_stream():
                    body += chunk
                    self._check_size(len(body))
                return bytes(body)
        raise MediaError("The URL redirects too many times (--media-fetch-redirects).")
