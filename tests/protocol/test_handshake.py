import asyncio
from contextlib import asynccontextmanager

import pytest
import zmq
import zmq.asyncio

from protocol.addresses import Address
from protocol.errors import SetupError
from protocol.framing import ProtocolError, pack, unpack
from protocol.keys import SharedKey
from protocol.link import Link, Lost
from protocol.listener import Listener
from protocol.messages import Cancel, Credit, Refusal, Status
from protocol.options import LinkOptions
from protocol.units import Fingerprint
from tests.stand_ins import FINGERPRINT, free_port, in_loop

KEY, OTHER_KEY = "a" * 32, "b" * 32


class Echo:
    def __init__(self, send):
        self.handle = send

    def beat(self):
        self.handle(Status(), None)

    def close(self):
        pass


@asynccontextmanager
async def ends(worker, caller):
    listener = Listener(f"tcp://127.0.0.1:{free_port()}", SharedKey(worker), "encoder", FINGERPRINT, Credit(9, 9), Echo)
    task, context = asyncio.create_task(listener.run()), zmq.asyncio.Context()
    link = Link(context, listener.address, SharedKey(caller))
    try:
        yield listener, link
    finally:
        task.cancel()
        link.close()
        listener.close()
        context.term()


@pytest.mark.parametrize("options", [LinkOptions(), LinkOptions(KEY), LinkOptions(KEY, encrypt=True)])
@in_loop
async def test_matching_ends_pair(options):
    async with ends(options, options) as (_, link):
        await link.open("encoder", FINGERPRINT)
        link.send(Cancel(1), b"payload")
        assert await link.receive() == (Cancel(1), b"payload")


@pytest.mark.parametrize(
    ("worker_key", "caller_key", "stage", "fingerprint", "reason"),
    [
        (KEY, OTHER_KEY, "encoder", FINGERPRINT, "shared keys differ"),
        (KEY, None, "encoder", FINGERPRINT, "shared keys differ"),
        (None, KEY, "encoder", FINGERPRINT, "shared keys differ"),
        (KEY, KEY, "prefill", FINGERPRINT, "stage is 'encoder'"),
        (KEY, KEY, "encoder", Fingerprint("stand-in", "bfloat16", "none"), "dtype is 'float32' .* 'bfloat16'"),
    ],
)
@in_loop
async def test_a_mismatch_is_refused_and_both_sides_know_why(
    worker_key, caller_key, stage, fingerprint, reason, caplog
):
    async with ends(LinkOptions(worker_key), LinkOptions(caller_key)) as (listener, link):
        with pytest.raises(ProtocolError, match=reason) as refusal:
            await link.open(stage, fingerprint)
        assert str(refusal.value) in caplog.text and not listener.sessions


@in_loop
async def test_a_worker_must_prove_the_key_too():
    async with ends(LinkOptions(KEY), LinkOptions(KEY)) as (listener, link):
        proof = listener._key.proof
        listener._key.proof = lambda role, nonces: proof("caller", nonces)  # echoes the caller's own proof
        with pytest.raises(ProtocolError, match="did not prove"):
            await link.open("encoder", FINGERPRINT)


@pytest.mark.parametrize(
    ("worker", "caller"),
    [
        (LinkOptions(KEY, encrypt=True), LinkOptions(KEY)),
        (LinkOptions(KEY), LinkOptions(KEY, encrypt=True)),
        (LinkOptions(KEY, encrypt=True), LinkOptions(OTHER_KEY, encrypt=True)),
    ],
)
@in_loop
async def test_encryption_must_match(worker, caller):
    async with ends(worker, caller) as (_, link):
        with pytest.raises(Lost, match="--encrypt"):
            await link.open("encoder", FINGERPRINT)


@in_loop
async def test_bad_messages_are_answered_and_harm_no_other_caller():
    async with ends(LinkOptions(KEY), LinkOptions(KEY)) as (listener, link):
        await link.open("encoder", FINGERPRINT)
        with zmq.asyncio.Context() as context, context.socket(zmq.DEALER) as stranger:
            stranger.connect(str(listener.address))
            for frames, reason in [
                (pack(Cancel(1)), "outside a session"),
                ([b"EPD\0\1"], "versions"),
                ([b""], "speak"),
            ]:
                await stranger.send_multipart(frames)
                reply, _ = unpack(await stranger.recv_multipart())
                assert isinstance(reply, Refusal) and reason in reply.reason
        link.send(Cancel(2))
        assert await link.receive() == (Cancel(2), None)


def test_only_a_key_allows_a_reachable_address(tmp_path):
    (tmp_path / "key").write_text(KEY + "\n")
    from_file = SharedKey(LinkOptions(shared_key_file=str(tmp_path / "key")))
    assert from_file.proof("caller", b"") == SharedKey(LinkOptions(KEY)).proof("caller", b"")
    for text in ("tcp://*:5555", "tcp://0.0.0.0:5555", "tcp://[::]:5555"):
        assert not from_file.bindable(text).is_local
        with pytest.raises(SetupError, match="needs a shared key"):
            SharedKey(LinkOptions()).bindable(text)


@pytest.mark.parametrize(
    "options", [LinkOptions("short"), LinkOptions(encrypt=True), LinkOptions(None, "missing"), LinkOptions(KEY, "both")]
)
def test_unusable_key_settings_are_refused(options):
    with pytest.raises(SetupError, match="key"):
        SharedKey(options)


@pytest.mark.parametrize(
    "text", ["host:5555", "tcp://host", "tcp://host:99999", "tcp://a..b:1", "http://a:1", "ipc://"]
)
def test_a_misspelt_address_is_refused(text):
    with pytest.raises(SetupError, match="tcp://HOST:PORT"):
        Address.parse(text)
