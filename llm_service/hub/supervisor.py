"""Starts the fronts, and ends them together: on a signal, or when one of them, a rank or the local encoder fails."""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

from llm_service.api.options import ApiOptions
from llm_service.front.admission import Ledger
from llm_service.hub.messages import Launch, Line, ToHub
from llm_service.hub.relay import Front, Relay
from llm_service.stage import Backend, StageOptions
from protocol.generation import Failed

log = logging.getLogger(__name__)

BEAT_SECONDS = 0.25
MAX_SILENT_BEATS = 120  # counted, not timed: a pause of the whole machine must not condemn a front


async def serve_fronts(options: StageOptions, api: ApiOptions, listener: socket.socket, backend: Backend) -> int:
    """Returns the exit status: 0 after a signal, 1 after a death, and EX_TEMPFAIL (75) after a freeze."""
    with ExitStack() as stack:
        ledger = stack.enter_context(Ledger.new_file(api.api_server_count))
        processes: dict[Front, subprocess.Popen[bytes]] = {}
        for place in range(api.api_server_count):
            front, process = await _spawn(stack, inherited=[listener.fileno(), ledger.fileno()])
            processes[front] = process
            launch = Launch(
                options,
                api,
                dtype=backend.processor.fingerprint.dtype,
                log_level=logging.getLogger("llm_service").getEffectiveLevel(),
                place=place,
                rank_pids=backend.ranks.pids,
                listener_descriptor=listener.fileno(),
                ledger_descriptor=ledger.fileno(),
            )
            front.line.send(launch)
        listener.close()  # or connections would queue on it while the fronts drain
        return await _Supervisor(backend, processes).run()


async def _spawn(stack: ExitStack, inherited: list[int]) -> tuple[Front, subprocess.Popen[bytes]]:
    our_messages, their_messages = socket.socketpair()
    our_payloads, their_payloads = socket.socketpair()
    theirs = [their_messages.fileno(), their_payloads.fileno()]
    command = [sys.executable, "-P", "-m", "llm_service.api_server", *map(str, theirs)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}  # with -P: not the working directory's
    with their_messages, their_payloads:
        process = stack.enter_context(subprocess.Popen(command, env=environment, pass_fds=[*theirs, *inherited]))
    stack.callback(process.kill)
    line = await Line.open(our_messages, our_payloads, receives=ToHub)
    stack.callback(line.close)
    return Front(line), process


class _Supervisor:
    def __init__(self, backend: Backend, processes: dict[Front, subprocess.Popen[bytes]]) -> None:
        self._backend = backend
        self._processes = processes
        self._relay = Relay(backend, list(processes))
        self._status: int | None = None  # set by whatever ends the service first

    async def run(self) -> int:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop, 0)
        async with asyncio.TaskGroup() as tasks:
            watchers = [tasks.create_task(self._watch_engine()), tasks.create_task(self._beat())]
            await asyncio.wait([tasks.create_task(self._serve(front)) for front in self._processes])
            for watcher in watchers:
                watcher.cancel()
        return self._status or 0

    async def _serve(self, front: Front) -> None:
        await self._relay.serve(front)
        process = self._processes[front]
        while process.poll() is None:
            await asyncio.sleep(0.05)
        if self._status is None:
            log.error("A front has ended with status %d. Finishing the others' requests.", process.returncode)
            self._stop(os.EX_TEMPFAIL if process.returncode == os.EX_TEMPFAIL else 1)

    async def _watch_engine(self) -> None:
        reason = await self._backend.ranks.listen(self._relay.on_report)
        for front in self._processes:
            front.line.send(Failed(reason))
        self._stop(1)

    async def _beat(self) -> None:
        local = self._backend.local
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            self._relay.beat()
            if local and local.fault and self._status is None:
                log.error("%s Finishing the requests in progress and exiting.", local.fault)
                self._stop(1)
            for front, process in self._processes.items():
                if front.num_silent_beats > MAX_SILENT_BEATS and not front.has_gone:
                    log.error("A front has been silent for %g s. Ending it.", MAX_SILENT_BEATS * BEAT_SECONDS)
                    process.kill()
                    self._stop(os.EX_TEMPFAIL)

    def _stop(self, status: int) -> None:
        """Each front drains, and exits."""
        if self._status is None:
            self._status = status
            for process in self._processes.values():
                process.terminate()
