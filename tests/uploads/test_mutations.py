"""Seeded damage to the sample files and to the wire's messages. EPD_TEST_MUTATIONS=100 runs 100 times as many."""

import hashlib
import os
import random
from collections import Counter
from contextlib import suppress

import msgspec
import zmq

from processors.media.recipes import Recipe
from protocol.framing import pack, unpack
from protocol.keys import SharedKey
from protocol.messages import Cancel, Encode, Failure, Hello, Proof, Refusal, Result, Source, Welcome
from protocol.options import LinkOptions
from protocol.units import MediaError
from tests.paths import MEDIA
from tests.processors.media.files import make_processor, plan, units_of
from tests.uploads.asking import ENTRIES, HTTP, ask, part, post, refusal

ROUNDS = int(os.environ.get("EPD_TEST_MUTATIONS", "1"))
EXTREMES = [b"\x00" * 4, b"\xff" * 4, b"\x7f\xff\xff\xff", b"\xff\xff\xff\x7f", b"\x00\x00\xff\xff", b"\x80", b"\x01"]


def mutate(data, chance):
    """Aims mostly at the two ends, where headers and indexes are."""
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 8])):
        reach = min(len(data), chance.choice([64, 512, 2048, len(data)])) + 1
        at = chance.randrange(reach) if chance.random() < 0.7 else len(data) - chance.randrange(reach)
        match chance.randrange(10):
            case 0:
                del data[at : at + chance.choice([1, 16, len(data)])]
            case 1:
                data[at:at] = data[(start := chance.randrange(reach)) : start + chance.choice([1, 16, 512])]
            case 2 | 3 | 4:
                value = chance.choice(EXTREMES)
                data[at : at + len(value)] = value
            case _:
                data[at : at + 1] = chance.randbytes(1)
    return bytes(data)


def test_a_damaged_file_is_served_or_refused(server, family):
    chance, outcomes = random.Random(family), Counter()
    # Recordings are decoded alike for every family, and Whisper is slow.
    files = [entry["file"] for entry in ENTRIES if family == "mimo" or entry["kind"] != "audio"]
    for file in files * ROUNDS:
        response = post(server, part(file, mutate((MEDIA / file).read_bytes(), chance)), stream=chance.random() < 0.5)
        outcomes[response.status_code] += 1
        if response.status_code == 200:
            assert '"finish_reason":"length"' in response.text, file
        else:
            refusal(response, None)
    print(dict(outcomes))
    assert set(outcomes) == {200, 400} and "Traceback" not in server.log
    assert family != "mimo" or ("Traceback" not in server.encoder.log and server.encoder.is_ready())


class Caller:
    """Speaks the handshake, and then whatever it is given."""

    def __init__(self, context, url):
        self.socket = context.socket(zmq.DEALER)
        self.socket.linger, self.socket.rcvtimeo = 0, 120_000  # a hang fails here
        self.socket.connect(url)

    def expect(self, *kinds):
        while not isinstance(message := unpack(self.socket.recv_multipart())[0], kinds):
            pass
        return message

    def open(self, fingerprint, change=pack):
        self.socket.send_multipart(pack(Hello(bytes(32))))
        nonces = bytes(32) + self.expect(object).nonce
        self.socket.send_multipart(
            change(Proof(SharedKey(LinkOptions()).proof("caller", nonces), "encoder", fingerprint))
        )
        return self.expect(object)


def test_an_encoder_outlives_damaged_messages(server_of):
    server, processor, chance, outcomes = server_of("mimo"), make_processor("mimo"), random.Random(0), Counter()
    files = {"image": "alpha.png", "video": "one_frame.mp4", "audio": "blip_10ms.wav"}
    layouts = [plan(processor, kind, MEDIA / file) for kind, file in files.items()]
    works = [(unit, layout.sources[unit.source]) for layout in layouts for unit in units_of(layout)]

    def damage(message, payload=None):
        frames = pack(message, payload)
        index = chance.choice([0, 1, 1, 1, -1])
        frames[index] = mutate(frames[index], chance)
        return chance.choice([frames] * 8 + [frames[:-1], [*frames, b""]])

    def send_damaged(caller):
        unit, source = chance.choice(works)
        order = Encode(1, unit, len(source), "mutations")
        if (choice := chance.randrange(4)) == 0:
            frames = damage(order, source)
        elif choice == 1:
            caller.socket.send_multipart(pack(order))
            frames = damage(*chance.choice([(Source(unit.source), source), (Cancel(1),), (Hello(bytes(32)),)]))
        else:  # a sound header, so that the damage reaches the decoders
            if choice == 2:
                source = mutate(source, chance)
            else:
                with suppress(ValueError, MediaError):
                    unit = processor._unit(
                        unit.source, msgspec.msgpack.decode(mutate(unit.recipe, chance), type=Recipe)
                    )
            unit = processor._unit(hashlib.sha256(source).digest(), msgspec.msgpack.decode(unit.recipe, type=Recipe))
            caller.socket.send_multipart(pack(Encode(1, unit, len(source), "mutations"), source))
            reply = caller.expect(Result, Failure, Refusal)
            assert isinstance(reply, Result) or reply.bad_media, reply
            return reply
        caller.socket.send_multipart(frames)
        caller.socket.send_multipart(pack(Hello(bytes(32))))  # out of place, so it is always refused
        return caller.expect(Refusal)

    with zmq.Context() as context:
        for _ in range(200 * ROUNDS):
            caller = Caller(context, server.encoder.url)
            with caller.socket:
                reply = caller.open(processor.fingerprint, damage if chance.random() < 0.15 else pack)
                outcomes[type(send_damaged(caller) if isinstance(reply, Welcome) else reply).__name__] += 1
    print(dict(outcomes))
    assert {"Result", "Failure", "Refusal"} <= set(outcomes) and "Traceback" not in server.encoder.log
    server.encoder.wait_until(
        lambda: "source_bytes 0.0" in HTTP.get(f"{server.encoder.http_url}/metrics").text, seconds=60
    )
    assert ask(server, part("card.png"))["epd"]["units"]["remote"] == 1
