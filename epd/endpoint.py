"""The HTTP API of a language service that this process has started."""

import socket
import ssl
from contextlib import suppress

import httpx

from llm_service.api.options import ApiOptions


class Endpoint:
    def __init__(self, api: ApiOptions) -> None:
        self._api = api
        self._host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(api.host, api.host)
        self.url = str(httpx.URL(scheme=api.scheme, host=self._host, port=api.port))

    def __str__(self) -> str:
        return f"/v1 on the socket {self._api.uds}" if self._api.uds else f"{self.url}/v1"

    def client(self, timeout: float | None) -> httpx.Client:
        """The certificate goes unchecked: it is our own, and is for a public name."""
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        transport = httpx.HTTPTransport(uds=self._api.uds, verify=False, limits=limits)
        return httpx.Client(base_url=self.url, transport=transport, timeout=timeout, trust_env=False)

    def why_not_ready(self, **workers: int) -> str | None:
        """None once it is ready with so many workers of each kind. Empty where it has given no reason."""
        if self._api.ssl_cert_reqs == ssl.CERT_REQUIRED:  # we have no certificate, so can only see that it listens
            return None if self._is_listening() else ""
        try:
            with self.client(timeout=2) as client:
                response = client.get("/ready")
        except httpx.TransportError:
            return ""
        if response.status_code == 503:
            return response.json()["error"]["message"]
        if response.is_success and all(response.json().get(kind, 0) >= count for kind, count in workers.items()):
            return None
        return ""

    def _is_listening(self) -> bool:
        with suppress(OSError), socket.create_connection((self._host, self._api.port), timeout=2):
            return True
        return False
