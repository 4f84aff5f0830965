"""Bad networks on one machine: a link that can be cut, and one that is slow."""

import asyncio
import contextlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator

from protocol.addresses import Address

_ISOLATE = ["unshare", "--user", "--map-root-user", "--net"]
_MARK = "BENCHMARK_IS_ISOLATED"


def isolate(module: str) -> bool:
    """Starts this program again in a network namespace of its own, which leaves the machine's network as it is.

    Returns True there, and False where namespaces are not permitted.
    """
    if os.environ.get(_MARK):
        _run("ip", "link", "set", "lo", "up")
        return True
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return False
    if subprocess.run([*_ISOLATE, "ip", "link", "add", "type", "veth"], capture_output=True).returncode:
        return False
    os.execvpe(_ISOLATE[0], [*_ISOLATE, sys.executable, "-m", module, *sys.argv[1:]], os.environ | {_MARK: "1"})


class FarSide:
    """Another namespace behind a veth pair. Commands that start with `prefix` run in it, at the address `host`."""

    def __init__(self, pid: int, number: int) -> None:
        self.prefix = ("nsenter", f"--net=/proc/{pid}/ns/net")
        self.host = f"10.0.{number}.2"
        self.near_host = f"10.0.{number}.1"
        self.near_link = f"near{number}"
        _run("ip", "link", "add", self.near_link, "type", "veth", "peer", "name", "far", "netns", str(pid))
        _run("ip", "address", "add", f"{self.near_host}/30", "dev", self.near_link)
        _run("ip", "link", "set", self.near_link, "up")
        _run(*self.prefix, "ip", "address", "add", f"{self.host}/30", "dev", "far")
        _run(*self.prefix, "ip", "link", "set", "lo", "up")
        self.set_link("up")

    def set_link(self, state: str) -> None:
        """While it is down, packets vanish and no connection is closed."""
        _run(*self.prefix, "ip", "link", "set", "far", state)


@contextlib.contextmanager
def far_side(number: int = 0) -> Iterator[FarSide]:
    """Only after `isolate`."""
    assert os.environ.get(_MARK)
    command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]  # holds the namespace until its input closes
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout and holder.stdout.readline()
        yield FarSide(holder.pid, number)


@contextlib.asynccontextmanager
async def delayed(target: str, round_trip: float) -> AsyncIterator[str]:
    """The address of a loopback proxy that holds what it carries for half of `round_trip`, each way."""
    address = Address.parse(target)

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        held: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def deliver() -> None:
            while (piece := await held.get())[1]:
                await asyncio.sleep(piece[0] - time.monotonic())
                writer.write(piece[1])
            writer.close()

        delivering = asyncio.create_task(deliver())
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(1 << 20):
                held.put_nowait((time.monotonic() + round_trip / 2, data))
        held.put_nowait((0, b""))
        await delivering

    async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(ConnectionError, asyncio.CancelledError), contextlib.closing(writer):
            far_reader, far_writer = await asyncio.open_connection(address.host, address.port)
            with contextlib.closing(far_writer):
                await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    with contextlib.closing(await asyncio.start_server(join, "127.0.0.1", 0)) as proxy:
        yield f"tcp://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"


def _run(*command: str) -> None:
    subprocess.run(command, check=True)
