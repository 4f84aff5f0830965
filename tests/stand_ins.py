"""The real encoder server around an encoder whose tower is a timed wait, and whose recipes are instructions."""

import asyncio
import functools
import hashlib
import json
import logging
import os
import signal
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry

from encoder_service.cache import EmbeddingCache
from encoder_service.server import progress as server_progress
from encoder_service.server import worker as server_worker
from encoder_service.server.options import ServerOptions
from encoder_service.server.worker import serve
from llm_service.front.encoders.options import PoolOptions
from llm_service.front.encoders.pool import EncoderPool
from llm_service.front.encoders.trial import DecodeTrial, answer_trials
from processors.layout import Work
from protocol.options import LinkOptions
from protocol.units import Encoded, Fingerprint, MediaError, Unit
from tests.ports import free_port

FINGERPRINT = Fingerprint("stand-in", "float32", "none")
COMMAND = [sys.executable, "-m", "tests.stand_ins"]
ROOT = Path(__file__).parent.parent
CACHE_BYTES = 1 << 20
SLOWDOWN = 20


def make_work(source, num_rows=2, **recipe):
    packed = json.dumps(recipe).encode()
    name = hashlib.sha256(source).digest()
    return Work(Unit(hashlib.sha256(name + packed).digest(), name, "vision", packed, num_rows, 100), source, "part")


def rows_of(work):
    return hashlib.sha256(work.source + work.unit.recipe).digest() * (work.unit.num_rows // 2)


def decode(unit, source):
    if source == b"crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if source == b"broken":
        raise MediaError("The file is broken.")


class StandIn:
    fingerprint, fault, decoded_bytes = FINGERPRINT, None, 0

    def __init__(self, waits=True):
        self.cache, self._waits, self._tower = EmbeddingCache(CACHE_BYTES), waits, ThreadPoolExecutor(1)

    def lookup(self, key):
        return None if (data := self.cache.get(key)) is None else Encoded(data, cached=True)

    def submit(self, unit, source, owner):
        return self._tower.submit(self._encode, unit, source)

    def _encode(self, unit, source):
        decode(unit, source)
        recipe = json.loads(unit.recipe)
        if self._waits:
            time.sleep(recipe.get("wait", 0) * (SLOWDOWN if recipe.get("slow_pid") == os.getpid() else 1))
            if recipe.get("sticky"):
                self.fault = "The device is unusable."
                raise RuntimeError(self.fault)
        rows = memoryview(rows_of(Work(unit, source, "")))
        self.cache.put(unit.key, rows := rows[:24] if recipe.get("misshapen") and self._waits else rows)
        return Encoded(rows, cached=False)


@dataclass
class Running:
    process: subprocess.Popen
    address: str
    metrics_port: int

    def get(self, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        host = urlsplit(self.address).hostname or "127.0.0.1"
        try:
            with opener.open(f"http://{host}:{self.metrics_port}{path}", timeout=5) as response:
                return response.status, response.read().decode()
        except OSError as error:
            return getattr(error, "code", 0), ""

    def metric(self, name):
        values = dict(line.rsplit(" ", 1) for line in self.get("/metrics")[1].splitlines())
        return float(values.get(f"epd_encoder_{name}", 0))

    @property
    def num_encoded(self):
        return self.metric('units_total{outcome="encoded"}')


@contextmanager
def stand_ins(
    *addresses, count=1, stderr=None, patience=server_progress.IDLE_PATIENCE, max_stall=60, transport="auto", **link
):
    servers = []
    try:
        for address in addresses or [f"tcp://127.0.0.1:{free_port()}" for _ in range(count)]:
            port = free_port()
            process = subprocess.Popen(
                [*COMMAND, address, str(port), json.dumps(link), str(patience), str(max_stall), transport],
                cwd=ROOT,
                stderr=stderr,
            )
            servers.append(Running(process, address, port))
        for server in servers:
            while server.get("/ready")[0] != 200:
                assert server.process.poll() is None
                time.sleep(0.02)
        yield servers
    finally:
        for server in servers:
            server.process.kill()
            server.process.wait()


@asynccontextmanager
async def open_pool(
    *addresses, local=None, fingerprint=FINGERPRINT, trial=False, hidden_size=4, placement="remote", **link
):
    trial = DecodeTrial(COMMAND) if trial else None
    options, registry = PoolOptions(addresses, placement=placement), CollectorRegistry()
    pool = EncoderPool(options, LinkOptions(**link), fingerprint, local, registry, hidden_size=hidden_size, trial=trial)
    pool.metric = lambda name: registry.get_sample_value(f"epd_pool_{name}")
    await pool.start()
    try:
        yield pool
    finally:
        await pool.close()


def in_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


async def until(condition, seconds=30):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.02)


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    if len(sys.argv) == 1:
        answer_trials(lambda: decode)
    else:
        server_progress.IDLE_PATIENCE = float(sys.argv[4])
        server_worker.MAX_STALLED_SECONDS = float(sys.argv[5])
        serve(
            StandIn(),
            ServerOptions(sys.argv[1], int(sys.argv[2]), transport=sys.argv[6]),
            LinkOptions(**json.loads(sys.argv[3])),
        )
