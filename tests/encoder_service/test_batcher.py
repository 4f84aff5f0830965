"""Scheduling, with a tower that the test lets through one batch at a time."""

import queue
import subprocess
import sys
import threading
import time
import weakref
from collections import defaultdict

import numpy as np
import pytest
import torch

from encoder_service import batcher
from encoder_service.batcher import Batcher
from encoder_service.cache import EmbeddingCache
from encoder_service.fair_queue import FairQueue
from processors.inputs import Samples
from protocol.errors import Unavailable
from protocol.units import MediaError, Unit
from tests.servers import ROOT

WAIT = 10
SPIN_AND_CLOSE = """
import torch
from tests.encoder_service.test_batcher import Rig, batcher

class Spinning(Rig):
    def encode(self, units, media):
        self.batches.append(units)
        while True:
            torch.ones(64, 64) @ torch.ones(64, 64)

batcher.CLOSE_SECONDS = 0.1
Spinning().batcher.close()
"""


def unit(name, cost=1, tower="vision"):
    return Unit(name.encode(), b"", tower, b"", 1, cost)


def wait_until(condition):
    deadline = time.monotonic() + WAIT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Rig:
    """Decoded media takes 100 bytes. The tower starts out held, on a unit of its own."""

    def __init__(self, batch_cost=4, max_decoded_bytes=10_000):
        self.arrays, self.batches, self.permits = {}, [], queue.Queue()
        limits = {"num_threads": 2, "batch_cost": batch_cost, "max_decoded_bytes": max_decoded_bytes}
        self.batcher = Batcher(self.decode, self.encode, EmbeddingCache(1 << 20), **limits)
        self.submit("plug", "plug")
        wait_until(lambda: self.batches)

    def decode(self, unit, source):
        if source:
            raise {b"broken": MediaError("cut short"), b"crash": IndexError("/secret/path")}[source]
        values = np.zeros(25, np.float32)
        self.arrays[unit.key.decode()] = weakref.ref(values)
        return Samples(values)

    def encode(self, units, media):
        self.batches.append(names := [unit.key.decode() for unit in units])
        self.permits.get(timeout=WAIT)
        if "poison" in names:
            raise RuntimeError("bad shape")
        if sum(name.startswith("big") for name in names) > 1:
            raise torch.OutOfMemoryError
        return [memoryview(unit.key) for unit in units]

    def submit(self, name, owner, source=b"", **fields):
        return self.batcher.submit(unit(name, **fields), source, owner)

    def hold(self, count):
        """Waits until this many units are decoded behind the held one."""
        wait_until(lambda: self.batcher.decoded_bytes >= 100 * (count + 1))

    def release(self, count=1000):
        for _ in range(count):
            self.permits.put(None)


@pytest.fixture
def rig(request):
    rig = Rig(**getattr(request, "param", {}))
    yield rig
    rig.release()
    wait_until(lambda: rig.batcher.queued_cost == 0)
    assert rig.batcher.decoded_bytes == 0
    wait_until(lambda: not any(array() is not None for array in rig.arrays.values()))
    rig.batcher.close()


def test_batches_cross_owners_but_not_towers_or_the_cost(rig):
    futures = []
    for name, fields in {"a": {}, "b": {}, "c": {"tower": "audio", "cost": 2}, "d": {"cost": 9}}.items():
        futures.append(rig.submit(name, name, **fields))
        rig.hold(len(futures))
    assert rig.batcher.queued_cost == 14
    rig.release()
    assert [bytes(future.result(WAIT).data) for future in futures] == [b"a", b"b", b"c", b"d"]
    assert rig.batches[1:] == [["a", "b"], ["c"], ["d"]]


def test_identical_units_are_encoded_once_even_if_the_first_asker_leaves(rig):
    first, second, third = (rig.submit("same", owner) for owner in "abc")
    assert first.cancel()
    rig.release()
    assert [future.result(WAIT).cached for future in (second, third)] == [False, False]
    assert rig.submit("same", "d").result(WAIT).cached
    assert rig.batches[1:] == [["same"]]


@pytest.mark.parametrize("rig", [{"batch_cost": 1}], indirect=True)
@pytest.mark.parametrize("name", ["photo", "frame49"])
def test_a_short_request_passes_a_long_one(rig, name):
    for i in range(50):
        rig.submit(f"frame{i}", "video")
    rig.hold(2)
    short = rig.submit(name, "short")
    wait_until(lambda: name in rig.arrays)
    assert len(rig.arrays) <= 5
    time.sleep(0.05)
    rig.release()
    short.result(WAIT)
    assert rig.batches[1] == [name]


@pytest.mark.parametrize("rig", [{"max_decoded_bytes": 300}], indirect=True)
def test_decoding_pauses_at_its_budget(rig):
    futures = [rig.submit(str(i), str(i)) for i in range(30)]
    rig.hold(2)
    time.sleep(0.1)
    assert len(rig.arrays) <= 4
    rig.release()
    assert all(future.result(WAIT) for future in futures)


def test_cancelled_units_never_reach_the_tower(rig):
    futures = [rig.submit(str(i), "video") for i in range(30)]
    rig.hold(8)
    assert all(future.cancel() for future in futures)
    wait_until(lambda: rig.batcher.queued_cost == 1)
    rig.release()
    rig.submit("0", "again").result(WAIT)
    assert rig.batches[1:] == [["0"]]


def test_a_bad_unit_fails_alone_and_a_large_batch_is_split(rig, caplog):
    caplog.set_level("CRITICAL", "encoder_service")  # a captured traceback would keep the media alive
    broken, crash = (rig.submit(name, "a", name.encode()) for name in ("broken", "crash"))
    poison, *good = (rig.submit(name, "a") for name in ("poison", "big1", "big2", "big3"))
    rig.hold(4)
    rig.release()
    assert [bytes(future.result(WAIT).data) for future in good] == [b"big1", b"big2", b"big3"]
    assert len(rig.batches[1]) == 4
    assert repr(broken.exception(WAIT)) == "MediaError('cut short')"
    assert repr(crash.exception(WAIT)) == "MediaError('The media could not be decoded.')"
    assert isinstance(poison.exception(WAIT), Unavailable)


def test_closing_ends_every_future(rig):
    futures = [rig.submit(str(i), "video") for i in range(2000)]
    rig.release(2000)
    rig.batcher.close()
    assert all(future.done() for future in futures)
    assert isinstance(rig.submit("late", "a").exception(0), Unavailable)


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_closing_does_not_wait_for_a_hung_tower(rig, monkeypatch):
    monkeypatch.setattr(batcher, "CLOSE_SECONDS", 0.1)
    held, start = rig.submit("plug", "a"), time.monotonic()
    rig.batcher.close()
    assert time.monotonic() - start < WAIT / 2
    assert isinstance(held.exception(0), Unavailable)


def test_a_process_exits_without_aborting_while_its_tower_spins():
    ended = subprocess.run([sys.executable, "-c", SPIN_AND_CLOSE], cwd=ROOT, capture_output=True, timeout=120)
    assert ended.returncode == 1 and b"without waiting for the tower thread" in ended.stderr


def test_threads_spread_over_clips_and_at_most_two_share_one():
    started, gates = [], defaultdict(threading.Event)

    def decode(unit, source):
        started.append(unit.key.decode())
        assert gates[unit.key.decode()].wait(WAIT)
        return Samples(np.zeros(1, np.float32))

    limits = {"num_threads": 3, "batch_cost": 100, "max_decoded_bytes": 10_000, "is_from_clip": lambda unit: True}
    clips = Batcher(decode, lambda units, _: [memoryview(unit.key) for unit in units], EmbeddingCache(0), **limits)

    def submit(*names):
        return [clips.submit(Unit(name.encode(), name[0].encode(), "vision", b"", 1, 1), b"", "one") for name in names]

    futures = submit("a1", "a2", "a3", "a4")
    wait_until(lambda: len(started) == 2)
    futures += submit("b1", "b2", "c1")
    wait_until(lambda: len(started) == 3)
    gates["a1"].set()
    wait_until(lambda: len(started) == 4)
    assert sorted(started[:2]) + started[2:] == ["a1", "a2", "b1", "c1"]
    for name in ("a2", "a3", "a4", "b1", "b2", "c1"):
        gates[name].set()
    assert len({bytes(future.result(WAIT).data) for future in futures}) == 7
    clips.close()


def test_a_stream_of_newcomers_does_not_starve_a_costly_unit():
    waiting, served = FairQueue(), []
    waiting.add(unit("large", cost=10), "old")
    for i in range(12):
        waiting.add(unit(str(i)), str(i))
        served.append(waiting.pop().key)
    assert 5 < served.index(b"large") < 12


def test_cache_keeps_the_recently_used_within_its_bytes():
    cache, data = EmbeddingCache(25_000), memoryview(bytes(10_000))
    cache.put(b"a", data)
    cache.put(b"b", data)
    cache.get(b"a")
    cache.put(b"c", data)
    cache.put(b"huge", memoryview(bytes(30_000)))
    assert [key for key in (b"a", b"b", b"c", b"huge") if cache.get(key)] == [b"a", b"c"]
    assert cache.num_bytes <= 25_000
