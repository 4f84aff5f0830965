"""Addresses as users write them, and as ZMQ takes them."""

import ipaddress
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

from protocol.errors import SetupError


@dataclass(frozen=True)
class Address:
    host: str  # for ipc, the path
    port: int | None  # None for ipc

    @classmethod
    def parse(cls, text: str) -> "Address":
        if text.startswith("ipc://") and text != "ipc://":
            return cls(text.removeprefix("ipc://"), None)
        try:
            url = urlsplit(text)
            if url.scheme == "tcp" and url.hostname and url.port and not url.path and url.hostname.encode("idna"):
                return cls("0.0.0.0" if url.hostname == "*" else url.hostname, url.port)
        except ValueError:
            pass
        raise SetupError(f"{text!r} is not an address. Write tcp://HOST:PORT or ipc://PATH.")

    def resolve(self) -> list["Address"]:
        """Every address of the name. Blocks, and raises `socket.gaierror`."""
        if self.port is None:
            return [self]
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        # One family only, or a dual-stack worker would count twice.
        found = [entry for entry in found if entry[0] == socket.AF_INET] or found
        return [Address(host, self.port) for host in sorted({str(entry[4][0]) for entry in found})]

    @property
    def is_local(self) -> bool:
        """Whether only this machine can reach it. For resolved addresses."""
        return self.port is None or ipaddress.ip_address(self.host).is_loopback

    @property
    def is_ipv6(self) -> bool:
        return self.port is not None and ":" in self.host

    @property
    def family(self) -> socket.AddressFamily:
        if self.port is None:
            return socket.AF_UNIX
        return socket.AF_INET6 if self.is_ipv6 else socket.AF_INET

    def __str__(self) -> str:
        if self.port is None:
            return f"ipc://{self.host}"
        return f"tcp://[{self.host}]:{self.port}" if self.is_ipv6 else f"tcp://{self.host}:{self.port}"
