"""One front's process, of several. The hub starts it, with two sockets to talk over."""

import asyncio
import signal
import socket
import sys
from contextlib import closing
from functools import partial

from prometheus_client import CollectorRegistry, ProcessCollector

from llm_service.front.admission import Ledger
from llm_service.front.heap import keep_heap_small
from llm_service.hub.link import HubLink
from llm_service.hub.messages import Launch, Line, Loaded, ToFront
from llm_service.main import serve_http
from llm_service.stage import Backend, Stage, exit_on_sigterm, serve_stage
from modeling.loading.checkpoint import Checkpoint
from processors.base import load_processor
from protocol.logs import start_logging


async def _serve(messages: socket.socket, payloads: socket.socket) -> int:
    line = await Line.open(messages, payloads, receives=ToFront)
    if not isinstance(launch := await line.receive(), Launch):
        return 1
    start_logging(f"front {launch.place}", launch.log_level)
    checkpoint = Checkpoint(launch.stage.model)
    processor = load_processor(checkpoint, launch.dtype, launch.stage.limits)
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    with closing(HubLink(line, registry, launch.rank_pids)) as hub:
        line.send(Loaded())
        if (ready := await hub.ready) is None:
            return 1
        backend = Backend(checkpoint, processor, ready, ranks=hub, pool=hub, local=None, registry=registry)
        return await serve_stage(launch.stage, partial(_serve_as_one_of_several, launch, hub), backend)


async def _serve_as_one_of_several(launch: Launch, hub: HubLink, stage: Stage) -> int:
    stage.service.admission.ledger = Ledger(launch.ledger_descriptor, launch.place)
    stage.service.scrape = hub.scrape
    with socket.socket(fileno=launch.listener_descriptor) as listener:
        listener.set_inheritable(False)
        return await serve_http(launch.api, listener, stage)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # until it serves, a Ctrl-C is the hub's to handle
    exit_on_sigterm()
    keep_heap_small()
    sys.exit(asyncio.run(_serve(*(socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:]))))
