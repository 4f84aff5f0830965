"""`epd llm`: the language service behind HTTP."""

import asyncio
import gc
import logging
import socket
import ssl
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn

from llm_service.api.app import create_app
from llm_service.api.connection import Connection
from llm_service.api.options import ApiOptions
from llm_service.api.settings import read_settings
from llm_service.front.scratch import scratch_folder
from llm_service.front.service import LanguageService
from llm_service.hub.supervisor import serve_fronts
from llm_service.parallel.hosts import torchrun_rank
from llm_service.stage import Stage, StageOptions, run_backend, run_stage
from protocol.errors import SetupError

log = logging.getLogger(__name__)


def run(options: StageOptions, api: ApiOptions) -> int:
    """Serves until a signal (0) or until a rank or the local encoder dies (1)."""
    with ExitStack() as stack:
        listener = stack.enter_context(_new_socket(api))
        if not torchrun_rank():  # whatever can fail does so before the long load
            read_settings(api)
            _check_certificate(api)
            _bind(listener, api)
            if api.uds:
                stack.callback(Path(api.uds).unlink, missing_ok=True)
        if api.api_server_count > 1:
            if not api.file_cache_dir:  # an upload and its question may reach different processes
                api = replace(api, file_cache_dir=str(stack.enter_context(scratch_folder())))
            return run_backend(options, partial(serve_fronts, options, api, listener), api.drain_timeout)
        return run_stage(options, partial(serve_http, api, listener), api.drain_timeout)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: LanguageService, drain_seconds: float) -> None:
        super().__init__(config)
        self._service = service
        self._drain_seconds = drain_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Requests that outlast the drain get a 503 or an error event, before uvicorn would cut them off."""
        asyncio.get_running_loop().call_later(self._drain_seconds, self._end_requests)
        await super().shutdown(sockets)

    def _end_requests(self) -> None:
        for connection in self.server_state.connections:
            if isinstance(connection, Connection):
                connection.drop_if_unread()
        self._service.fail("The server is shutting down.")


async def serve_http(api: ApiOptions, listener: socket.socket, stage: Stage) -> int:
    config = uvicorn.Config(
        create_app(stage.service, api),
        http=Connection,
        log_config=None,
        log_level="warning",
        access_log=False,
        timeout_keep_alive=75,  # longer than clients keep an idle connection, so none is closed as they reuse it
        timeout_graceful_shutdown=int(api.drain_timeout) + 2,
        **_tls_settings(api),
    )
    server = _Server(config, stage.service, api.drain_timeout)
    gc.freeze()  # a full collection of the imported modules would stall every stream
    address = f"unix:{api.uds}" if api.uds else f"{api.scheme}://{api.host}:{api.port}/v1"
    log.info("Serving %s at %s", stage.service.checkpoint.name, address)
    return await stage.supervise(server.serve([listener]), partial(setattr, server, "should_exit", True))


def _tls_settings(api: ApiOptions) -> dict[str, Any]:
    """Our flags have uvicorn's names."""
    return {name: value for name, value in vars(api).items() if name.startswith("ssl_") and value}


def _check_certificate(api: ApiOptions) -> None:
    if not api.ssl_certfile:
        return
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # Without a password, OpenSSL would ask for one at the terminal.
        context.load_cert_chain(api.ssl_certfile, api.ssl_keyfile, password=api.ssl_keyfile_password or "")
        if api.ssl_ca_certs:
            context.load_verify_locations(api.ssl_ca_certs)
        if api.ssl_ciphers:
            context.set_ciphers(api.ssl_ciphers)
    except OSError as error:
        raise SetupError(
            f"The --ssl flags cannot be used ({error}). They take a PEM certificate, its own key, and any password."
        ) from None


def _new_socket(api: ApiOptions) -> socket.socket:
    if api.uds:
        return socket.socket(socket.AF_UNIX)
    return socket.socket(socket.AF_INET6 if ":" in api.host else socket.AF_INET, proto=socket.IPPROTO_TCP)


def _bind(listener: socket.socket, api: ApiOptions) -> None:
    """Takes the address, but refuses connections until the server listens."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        if api.uds:
            _remove_stale_socket(Path(api.uds))
        listener.bind(api.uds or (api.host, api.port))
    except (OSError, OverflowError) as error:
        address = api.uds or f"{api.host}:{api.port}"
        flags = "--uds" if api.uds else "--port or --host"
        raise SetupError(f"Cannot listen on {address} ({error}). Choose another {flags}.") from None


def _remove_stale_socket(path: Path) -> None:
    """A server that was killed leaves its socket's file behind."""
    if not path.is_socket():
        return
    with socket.socket(socket.AF_UNIX) as probe, suppress(FileNotFoundError):
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            path.unlink()
