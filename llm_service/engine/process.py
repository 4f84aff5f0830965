"""One rank's process. The front starts it, with a socket to talk over and its place in the environment."""

import os
import queue
import signal
import socket
import sys
import threading
from contextlib import suppress

import msgspec
import torch

from llm_service.engine.build import build_engine
from llm_service.engine.engine import Engine
from llm_service.engine.launch import Launch
from llm_service.engine.scheduling.step import Step
from llm_service.parallel.ranks import join
from modeling.device import choose_dtype
from modeling.loading.checkpoint import Checkpoint
from protocol import pipe
from protocol.errors import SetupError
from protocol.generation import Failed, ToEngine
from protocol.logs import start_logging

_IDLE_SECONDS = 1.0  # between signs of life to the front and the other ranks
_WORTH_COMPILING = 512  # the hidden size from which a CPU's loops repay the seconds of their compilation


def main(connection: socket.socket) -> int:
    for number in (signal.SIGINT, signal.SIGTERM):  # sent to the whole process group, but the front's to handle
        signal.signal(number, signal.SIG_IGN)
    launch = msgspec.msgpack.decode(pipe.receive(connection), type=Launch)
    start_logging(f"rank {os.environ['RANK']}", launch.log_level)
    inbox: queue.SimpleQueue[ToEngine] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(connection, inbox), daemon=True).start()
    try:
        ranks = join(launch.model.device, launch.rendezvous, launch.engine)
        built = build_engine(Checkpoint(launch.model), launch.engine, ranks)
    except SetupError as error:
        connection.sendall(pipe.frame(Failed(str(error))))
        return 1
    except torch.OutOfMemoryError:
        reason = "The model does not fit in GPU memory. Use more GPUs (--tp, --pp), or lower --max-num-batched-tokens."
        connection.sendall(pipe.frame(Failed(reason)))
        return 1
    model = built.engine.executor.runner.model
    if ranks.device.type == "cpu" and model.sizes.hidden >= _WORTH_COMPILING:
        from modeling.kernels.cpu import compiled  # numba is slow to import

        compiled.install(choose_dtype(launch.model.dtype, ranks.device), int8=launch.engine.quantization == "int8")
    row_width = model.sizes.hidden * (1 + model.num_deepstack_levels)
    connection.sendall(pipe.frame(msgspec.structs.replace(built.ready, row_width=row_width)))
    if ranks.control.rank == 0:
        _lead(built.engine, inbox, connection)
    else:
        built.engine.executor.follow()
    return 1


def _listen(connection: socket.socket, inbox: queue.SimpleQueue[ToEngine]) -> None:
    decoder = msgspec.msgpack.Decoder(ToEngine)
    with suppress(EOFError, ConnectionError):
        while True:
            inbox.put(decoder.decode(pipe.receive(connection)))
    os._exit(0)  # the front has gone, and the main thread may be stuck in a collective


def _lead(engine: Engine, inbox: queue.SimpleQueue[ToEngine], connection: socket.socket) -> None:
    while True:
        while not inbox.empty():
            engine.receive(inbox.get())
        if needs := engine.take_needs():
            connection.sendall(pipe.frame(engine.report([], needs)))
        outputs = engine.step()
        needs = engine.take_needs() if outputs is None else []  # planning may have found a prefix gone
        for piece in (output for output in outputs or () if output.pages):  # one to a message, so that the hops overlap
            connection.sendall(pipe.frame(engine.report([piece], [])))
        connection.sendall(pipe.frame(engine.report([output for output in outputs or () if not output.pages], needs)))
        if outputs is None and not needs:
            try:
                engine.receive(inbox.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                engine.executor.announce(Step())


if __name__ == "__main__":
    sys.exit(main(socket.socket(fileno=int(sys.argv[1]))))
