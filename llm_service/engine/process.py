"""One rank's process. The front starts it, with a socket to talk over and its place in the environment."""

import gc
import logging
import os
import queue
import signal
import socket
import sys
import threading

import msgspec
import torch

from llm_service.engine.build import build_engine
from llm_service.engine.engine import Engine
from llm_service.engine.launch import Launch, Proceed
from llm_service.engine.scheduling.step import Step
from llm_service.models.narrowing import gather_weights, narrow_weights
from llm_service.parallel import heartbeat
from llm_service.parallel.ranks import join
from llm_service.parallel.stalls import StallWatch
from modeling.device import choose_dtype
from modeling.loading.checkpoint import Checkpoint
from protocol import pipe
from protocol.errors import SetupError
from protocol.generation import Failed, FromEngine, Output, ToEngine
from protocol.logs import start_logging
from protocol.transport.channel import Channel

log = logging.getLogger(__name__)

_IDLE_SECONDS = 1.0  # between signs of life to the front and the other ranks
_STALL_SHARE = 0.75  # of --step-timeout: ranks that know that they hang end before the front gives them up
_WORTH_COMPILING = 512  # the hidden size from which a CPU's loops repay the seconds of their compilation


def main(connection: socket.socket) -> int:
    for number in (signal.SIGINT, signal.SIGTERM):  # sent to the whole process group, but the front's to handle
        signal.signal(number, signal.SIG_IGN)
    launch = msgspec.msgpack.decode(pipe.receive(connection), type=Launch)
    start_logging(f"rank {os.environ['RANK']}", launch.log_level)
    front = _Front(connection, launch.channel_descriptor)
    stalls = StallWatch(_STALL_SHARE * launch.engine.step_timeout)
    try:
        ranks = join(launch.model.device, launch.rendezvous, launch.engine)
        checkpoint = Checkpoint(launch.model)
        built = build_engine(checkpoint, launch.engine, ranks, on_loaded=stalls.start, await_others=front.proceeds.wait)
    except SetupError as error:
        front.send(Failed(str(error)))
        return 1
    except torch.OutOfMemoryError:
        reason = "The model does not fit in GPU memory. Use more GPUs (--tp, --pp), or lower --max-num-batched-tokens."
        front.send(Failed(reason))
        return 1
    model = built.engine.executor.runner.model
    if ranks.device.type == "cpu" and model.sizes.hidden >= _WORTH_COMPILING:
        from llm_service.engine.running.cpu_replay import CpuReplay  # numba is slow to import
        from modeling.kernels.cpu import compiled

        dtype = choose_dtype(launch.model.dtype, ranks.device)
        narrow = narrow_weights(model, compiled.narrow_dtypes()) if dtype == torch.float32 else set()
        gather_weights(model)
        compiled.install(dtype, int8=launch.engine.quantization == "int8", narrow=narrow)
        built.engine.executor.runner.run_layers = CpuReplay(model)
    gc.freeze()  # a full collection of the imported modules would stall a step
    heartbeat.has_loaded.set()
    row_width = model.sizes.hidden * (1 + model.num_deepstack_levels)
    front.send(msgspec.structs.replace(built.ready, row_width=row_width))
    if ranks.control.rank == 0:
        _lead(built.engine, front, stalls)
    else:
        built.engine.executor.follow()
    return 1


class _Front:
    """A rank's end of its front's sockets. Only rank 0 has a channel."""

    def __init__(self, connection: socket.socket, channel_descriptor: int | None) -> None:
        self.inbox: queue.SimpleQueue[ToEngine] = queue.SimpleQueue()
        self.proceeds = threading.Event()
        self._connection = connection
        self._channel = None if channel_descriptor is None else Channel(socket.socket(fileno=channel_descriptor))
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: FromEngine) -> None:
        if self._channel:
            pipe.send_payloads(message, self._channel)
        self._connection.sendall(pipe.frame(message))

    def _listen(self) -> None:
        decoder = msgspec.msgpack.Decoder(ToEngine)
        try:
            msgspec.msgpack.decode(pipe.receive(self._connection), type=Proceed)
            self.proceeds.set()
            while True:
                self.inbox.put(self._receive(decoder))
        except (EOFError, ConnectionError):
            os._exit(0)  # the front has gone, and the main thread may be stuck in a collective
        except Exception:
            log.exception("A message from the front cannot be read.")
            os._exit(1)

    def _receive(self, decoder: msgspec.msgpack.Decoder[ToEngine]) -> ToEngine:
        message = decoder.decode(pipe.receive(self._connection))
        if self._channel:
            for carrier in pipe.carriers(message):
                carrier.data = self._channel.receive()
        return message


def _lead(engine: Engine, front: _Front, stalls: StallWatch) -> None:
    while True:
        stalls.note_turn()
        while not front.inbox.empty():
            engine.receive(front.inbox.get())
        if needs := engine.take_needs():
            front.send(engine.report([], needs))
        if (outputs := engine.step()) is not None:
            _report(engine, outputs, front)
            continue
        needs = engine.take_needs()  # planning may have found a prefix gone
        front.send(engine.report([], needs))
        if not needs:
            _wait(engine, front)


def _report(engine: Engine, outputs: list[Output], front: _Front) -> None:
    for output in outputs:
        if output.pages:  # one to a message, so that the hops overlap
            front.send(engine.report([output], []))
    front.send(engine.report([output for output in outputs if not output.pages], []))


def _wait(engine: Engine, front: _Front) -> None:
    try:
        engine.receive(front.inbox.get(timeout=_IDLE_SECONDS))
    except queue.Empty:
        engine.executor.announce(Step())


if __name__ == "__main__":
    sys.exit(main(socket.socket(fileno=int(sys.argv[1]))))
