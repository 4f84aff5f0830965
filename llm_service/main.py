"""`epd llm`: the language service behind HTTP."""

import asyncio
import logging
import socket
from functools import partial

import uvicorn

from llm_service.api.app import create_app
from llm_service.api.options import ApiOptions
from llm_service.front.service import LanguageService
from llm_service.parallel.hosts import torchrun_rank
from llm_service.stage import DRAIN_SECONDS, Stage, StageOptions, run_stage
from protocol.errors import SetupError

log = logging.getLogger(__name__)


def run(options: StageOptions, api: ApiOptions) -> int:
    """Serves until a signal (0) or until a rank or the local encoder dies (1)."""
    with socket.socket(socket.AF_INET6 if ":" in api.host else socket.AF_INET, proto=socket.IPPROTO_TCP) as listener:
        if not torchrun_rank():
            _bind(listener, api)
        return run_stage(options, partial(_serve_http, api, listener))


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: LanguageService) -> None:
        super().__init__(config)
        self._service = service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Requests that outlast the drain get a 503 or an error event, before uvicorn would cut them off."""
        asyncio.get_running_loop().call_later(DRAIN_SECONDS, self._service.fail, "The server is shutting down.")
        await super().shutdown(sockets)


async def _serve_http(api: ApiOptions, listener: socket.socket, stage: Stage) -> int:
    config = uvicorn.Config(
        create_app(stage.service, api),
        log_config=None,
        log_level="warning",
        access_log=False,
        timeout_keep_alive=75,  # longer than clients keep an idle connection, so none is closed as they reuse it
        timeout_graceful_shutdown=DRAIN_SECONDS + 1,
    )
    server = _Server(config, stage.service)
    log.info("Serving %s at http://%s:%d/v1", stage.service.checkpoint.name, api.host, api.port)
    return await stage.supervise(server.serve([listener]), partial(setattr, server, "should_exit", True))


def _bind(listener: socket.socket, api: ApiOptions) -> None:
    """Takes the port before the long load, but refuses connections until the server listens."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((api.host, api.port))
    except (OSError, OverflowError) as error:
        raise SetupError(
            f"Cannot listen on {api.host}:{api.port} ({error}). Choose another --port or --host."
        ) from None
