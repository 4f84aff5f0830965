"""Payloads from a listener to a link, by each transport."""

import asyncio
import os
import socket
import struct
from contextlib import asynccontextmanager, closing, suppress

import pytest
import zmq.asyncio

from protocol import link as links
from protocol.addresses import Address
from protocol.errors import SetupError
from protocol.framing import ProtocolError
from protocol.keys import SharedKey
from protocol.link import Link, Lost
from protocol.listener import Listener
from protocol.messages import Cancel, Credit, Parcel, Part
from protocol.options import LinkOptions
from protocol.transport.channel import MIN_STRIPED_BYTES, NUM_STRIPES
from protocol.transport.memory import allocate_private, descriptor_of, share
from protocol.transport.parts import PART_BYTES, Assembly
from protocol.transport.port import dial
from tests.protocol.test_handshake import KEY, Echo
from tests.stand_ins import FINGERPRINT, free_port, in_loop, until


def listen(transport, encrypt=False, payload_port=None):
    key, address = SharedKey(LinkOptions(KEY, encrypt=encrypt)), f"tcp://127.0.0.1:{free_port()}"
    return Listener(address, key, "encoder", FINGERPRINT, Credit(9, 9), Echo, transport, payload_port)


@asynccontextmanager
async def connect(listener, address=None):
    """The link, and the listener's record of it."""
    task, context = asyncio.create_task(listener.run()), zmq.asyncio.Context()
    link = Link(context, address or listener.address, listener._key)
    try:
        await link.open("encoder", FINGERPRINT)
        await link._dialing
        (peer,) = listener._peers.values()
        await until(lambda: peer.is_attached == (link.transport != "ZMQ"))
        yield link, peer
    finally:
        task.cancel()
        await asyncio.wait([task])
        link.close()
        listener.close()
        context.term()


@pytest.mark.parametrize(
    ("transport", "encrypt", "chosen"),
    [
        ("auto", False, "shared memory"),
        ("auto", True, "shared memory"),
        ("socket", False, "a socket of their own"),
        ("socket", True, "ZMQ"),  # nothing crosses a network in the clear
        ("zmq", False, "ZMQ"),
    ],
)
@in_loop
async def test_payloads_come_whole_and_in_order_ready_for_the_engine(transport, encrypt, chosen):
    sizes = (3 * PART_BYTES + 1, 0, 4095, 4096, MIN_STRIPED_BYTES + 1, PART_BYTES, 7, 3 * MIN_STRIPED_BYTES + 2)
    payloads = [os.urandom(size) for size in sizes]
    async with connect(listen(transport, encrypt)) as (link, _):
        assert link.transport == chosen
        for number, payload in enumerate(payloads):
            link.send(Cancel(number), payload)
        echoes = [await link.receive() for _ in payloads]
    assert echoes == [(Cancel(number), payload) for number, payload in enumerate(payloads)]
    assert descriptor_of(echoes[0][1]) is not None


@in_loop
async def test_on_one_host_the_caller_gets_the_workers_own_memory():
    listener, rows = listen("auto"), share(bytes(100_000))
    async with connect(listener) as (link, _):
        (session,) = listener.sessions.values()
        session.handle(Cancel(0), rows)
        _, received = await link.receive()
    rows[-1] = 9
    assert received[-1] == 9


@in_loop
async def test_a_port_that_cannot_be_reached_leaves_zmq(caplog):
    listener = listen("socket")
    listener._port.offer.port = free_port()
    async with connect(listener) as (link, _):
        link.send(Cancel(0), bytes(100_000))
        assert await link.receive() == (Cancel(0), bytes(100_000))
    assert "--payload-port" in caplog.text


@in_loop
async def test_a_channel_needs_both_proofs():
    listener = listen("socket")
    async with connect(listener) as (_, peer):
        ours, theirs = (listener._key.channel_proof(role, peer.nonces) for role in ("caller", "worker"))
        place = listener.address, listener._port.offer
        assert await dial(*place, ours=ours, theirs=theirs) is None  # it has its channel already
        with closing(peer.channel):
            peer.channel = None
            peer.is_attached = False
        keyless = SharedKey(LinkOptions()).channel_proof("caller", peer.nonces)
        assert await dial(*place, ours=keyless, theirs=theirs) is None and peer.channel is None
        assert await dial(*place, ours=ours, theirs=bytes(32)) is None


@in_loop
async def test_a_stripe_that_the_caller_gave_up_is_not_used_and_one_that_breaks_loses_the_worker(monkeypatch):
    async def lose_the_last(*place, **proofs):
        connections.append(await dial(*place, **proofs))
        return connections[-1].close() if len(connections) > NUM_STRIPES else connections[-1]

    connections = []
    monkeypatch.setattr(links, "dial", lose_the_last)
    rows = os.urandom(MIN_STRIPED_BYTES)
    async with connect(listen("socket")) as (link, peer):
        assert len(peer.channel.stripes) == NUM_STRIPES - 1
        link.send(Cancel(0), rows)
        assert await link.receive() == (Cancel(0), rows)
        peer.channel.stripes[0]._shut_down()
        link.send(Cancel(1), rows)
        with pytest.raises(Lost, match="closed"):
            await link.receive()


def test_a_taken_port_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SetupError, match="--payload-port"):
        listen("auto", payload_port=taken.getsockname()[1])


@asynccontextmanager
async def throttled(target, bytes_per_second):
    async def carry(reader, writer):
        with closing(writer), suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                await asyncio.sleep(len(data) / bytes_per_second)
                writer.write(data)

    async def join(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(target.host, target.port)
        with suppress(asyncio.CancelledError):
            await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    with closing(await asyncio.start_server(join, "127.0.0.1", 0)) as proxy:
        yield Address("127.0.0.1", proxy.sockets[0].getsockname()[1])


@pytest.mark.parametrize("transport", ["zmq", "socket"])
@in_loop
async def test_a_result_that_takes_longer_than_the_patience_is_not_silence(transport, monkeypatch):
    monkeypatch.setattr(links, "MAX_SILENT_BEATS", 2)
    listener, rows = listen(transport), os.urandom(6 << 20)
    offer = listener._port.offer
    slow = Address("127.0.0.1", offer.port) if offer.port else listener.address
    async with throttled(slow, (3 << 20) / (1 + NUM_STRIPES if offer.port else 1)) as proxy:
        offer.port = offer.port and proxy.port
        async with connect(listener, None if offer.port else proxy) as (link, _):
            (session,) = listener.sessions.values()
            session.handle(Cancel(0), rows)
            assert await link.receive() == (Cancel(0), rows)


@pytest.mark.parametrize(("dies", "reason"), [(True, "closed"), (False, "no byte came")])
@in_loop
async def test_a_worker_that_dies_or_freezes_in_mid_payload_is_lost(dies, reason, monkeypatch):
    monkeypatch.setattr(links, "MAX_SILENT_BEATS", 2)
    listener = listen("socket")
    async with connect(listener) as (link, peer):
        (session,) = listener.sessions.values()
        peer.channel._connection.sendall(struct.pack("<Q?", 100_000, False) + bytes(50_000))
        session.handle(Parcel(), None)
        if dies:
            peer.channel.close()
        with pytest.raises(Lost, match=reason):
            await link.receive()


@pytest.mark.parametrize(("total", "sizes"), [(10, [6, 6]), (10, [6]), (1 << 40, [6]), (10, [None])])
def test_parts_that_do_not_add_up_are_refused(total, sizes):
    assembly = Assembly(allocate_private)
    with pytest.raises(ProtocolError, match="payload"):
        for size in sizes:
            assembly.add_part(Part(total), size and memoryview(bytes(size)))
        assembly.take(None)
