"""The real NIXL, over loopback TCP in place of RDMA."""

import asyncio
import os
import threading
from unittest.mock import Mock

import psutil
import pytest

from protocol import link as links
from protocol.errors import SetupError
from protocol.link import Lost
from protocol.messages import Cancel
from protocol.transport import nixl
from protocol.transport.memory import descriptor_of
from tests.protocol.transport.test_links import connect, listen
from tests.stand_ins import in_loop, make_work, open_pool, rows_of, stand_ins, until

needs_nixl = pytest.mark.skipif(not nixl.is_installed(), reason="NIXL is not installed.")
WINDOW_BYTES = nixl.NUM_SLOTS * nixl.SLOT_BYTES


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")


@needs_nixl
@in_loop
async def test_payloads_come_whole_and_in_order_and_a_closed_link_keeps_no_socket():
    payloads = [os.urandom(size) for size in (WINDOW_BYTES + nixl.SLOT_BYTES + 1, 0, 4096, nixl.SLOT_BYTES, 7)]
    num_sockets = []
    for _ in range(2):
        listener = listen("nixl")
        async with connect(listener) as (link, peer):
            assert link.transport == peer.channel.transport == "NIXL"
            (session,) = listener.sessions.values()
            for number, payload in enumerate(payloads):
                session.handle(Cancel(number), payload)
            echoes = [await link.receive() for _ in payloads]
        assert echoes == [(Cancel(number), payload) for number, payload in enumerate(payloads)]
        assert descriptor_of(echoes[0][1]) is not None
        num_sockets.append(len(psutil.Process().net_connections()))
    assert num_sockets[1] <= num_sockets[0]


@needs_nixl
@pytest.mark.parametrize("dies", [True, False])
@in_loop
async def test_a_worker_that_dies_or_freezes_in_mid_read_is_lost(dies, monkeypatch):
    monkeypatch.setattr(links, "MAX_SILENT_BEATS", 6)
    listener = listen("nixl")
    thawed = threading.Event()

    def fail(_):
        if not dies:
            thawed.wait()
        peer.channel._writer.close()
        raise ConnectionError

    async with connect(listener) as (link, peer):
        (session,) = listener.sessions.values()
        session.handle(Cancel(0), bytes(100_000))
        await link.receive()
        peer.channel._writer._wait_until_unread = lambda limit: limit or fail(limit)
        session.handle(Cancel(1), bytes(nixl.SLOT_BYTES))
        try:
            with pytest.raises(Lost, match="NIXL"):
                await link.receive()
        finally:
            thawed.set()


@needs_nixl
@in_loop
async def test_units_come_from_encoder_processes_and_outlive_one_that_is_killed():
    works = [make_work(bytes([number]), num_rows=4000, wait=0.02) for number in range(40)]
    with stand_ins(count=2, transport="nixl") as encoders:
        async with open_pool(*(encoder.address for encoder in encoders)) as pool:
            await until(lambda: [worker.link.transport for worker in pool.fleet.ready()] == ["NIXL"] * 2, 120)
            encoding = [asyncio.create_task(pool.encode(work, "request")) for work in works]
            await until(lambda: sum(task.done() for task in encoding) >= 4)
            encoders[0].process.kill()
            answers = await asyncio.gather(*encoding)
    assert [answer.data for answer in answers] == [rows_of(work) for work in works]


@in_loop
async def test_a_trial_that_fails_leaves_zmq(monkeypatch, caplog):
    monkeypatch.setattr(nixl, "is_installed", lambda: True)
    monkeypatch.setattr(nixl, "_new_agent", Mock(side_effect=RuntimeError("no device")))
    async with connect(listen("nixl")) as (link, _):
        link.send(Cancel(0), bytes(100_000))
        assert await link.receive() == (Cancel(0), bytes(100_000))
        assert link.transport == "ZMQ"
    assert "cannot be reached through NIXL" in caplog.text and "no device" in caplog.text


@in_loop
async def test_a_caller_without_nixl_uses_the_socket(monkeypatch, caplog):
    monkeypatch.setattr(nixl, "is_installed", iter([True, False]).__next__)
    async with connect(listen("nixl")) as (link, _):
        link.send(Cancel(0), bytes(100_000))
        assert await link.receive() == (Cancel(0), bytes(100_000))
    assert "epd-server[nixl]" in caplog.text


def test_a_worker_that_cannot_use_nixl_says_why(monkeypatch):
    with pytest.raises(SetupError, match="--encrypt"):
        listen("nixl", encrypt=True)
    monkeypatch.setattr(nixl, "is_installed", lambda: False)
    with pytest.raises(SetupError, match=r"epd-server\[nixl\]"):
        listen("nixl")
