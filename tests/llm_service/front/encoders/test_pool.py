import asyncio
import os
import signal
import socket
import time
from concurrent.futures import Future

import pytest

from benchmarks.network import delayed
from encoder_service.server.session import CREDIT
from llm_service.front.encoders import remote
from processors.layout import Work
from protocol import fleet, link
from protocol.errors import Unavailable
from protocol.link import Link
from protocol.messages import Attach, Credit, Encode, Ping
from protocol.units import MediaError
from tests.stand_ins import CACHE_BYTES, StandIn, free_port, in_loop, make_work, open_pool, rows_of, stand_ins, until


@pytest.fixture(scope="module")
def pair():
    with stand_ins(count=2) as servers:
        yield servers


def distinct(count, **recipe):
    return [make_work(os.urandom(64), **recipe) for _ in range(count)]


async def encode_all(pool, works):
    answers = await asyncio.gather(*(pool.encode(work, "request") for work in works))
    assert [bytes(data) for data, _ in answers] == [rows_of(work) for work in works]
    return [where for _, where in answers]


@in_loop
async def test_units_spread_and_repeats_find_their_cache(pair):
    works, before = distinct(8, wait=0.05), [server.num_encoded for server in pair]
    async with open_pool(*(server.address for server in pair)) as pool:
        assert await encode_all(pool, works) == ["remote"] * 8
        assert await encode_all(pool, works[::-1]) == ["cached"] * 8
    assert all(server.num_encoded - start >= 2 for server, start in zip(pair, before, strict=True))


@pytest.mark.parametrize(
    ("is_local", "num_bytes", "is_inline"),
    [
        (False, remote.INLINE_BYTES + 1, False),
        (True, remote.INLINE_BYTES + 1, True),
        (True, remote.LOCAL_INLINE_BYTES + 1, False),
    ],
)
@in_loop
async def test_a_small_source_goes_inline_and_a_large_one_once_when_asked(
    pair, monkeypatch, is_local, num_bytes, is_inline
):
    monkeypatch.setattr(Link, "is_local", is_local)
    sent, send = [], Link.send
    large = os.urandom(num_bytes)
    tiles = [make_work(large, tile=tile, wait=0.02) for tile in range(3)]
    async with open_pool(pair[0].address) as pool:

        def record(self, message, payload=None):
            if not isinstance(message, Ping | Attach):  # which come when they will
                sent.append((type(message).__name__, len(payload or b"")))
            send(self, message, payload)

        monkeypatch.setattr(Link, "send", record)
        for works in (distinct(1), tiles, tiles):
            await encode_all(pool, works)
    bare = ("Encode", 0)
    first_time = [("Encode", num_bytes), bare, bare] if is_inline else [bare, bare, bare, ("Source", num_bytes)]
    assert sent == [("Encode", 64), *first_time, bare, bare, bare]


@in_loop
async def test_identical_units_are_encoded_once_and_outlive_one_cancelled_request(pair):
    (work,), before = distinct(1, wait=0.3), pair[0].num_encoded
    async with open_pool(pair[0].address) as pool:
        first = asyncio.create_task(pool.encode(work, "first"))
        rest = asyncio.create_task(encode_all(pool, [work] * 5))
        await asyncio.sleep(0.1)
        first.cancel()
        assert await rest == ["remote"] * 5
    assert pair[0].num_encoded == before + 1


@in_loop
async def test_cancelling_frees_the_encoder(pair):
    server, before = pair[0], pair[0].num_encoded
    async with open_pool(server.address) as pool:
        task = asyncio.create_task(encode_all(pool, distinct(100, wait=0.5)))
        await until(lambda: server.metric("queued_units") > 90)
        task.cancel()
        await until(lambda: server.metric("queued_units") == server.metric("source_bytes") == 0, seconds=10)
        assert await asyncio.wait_for(encode_all(pool, distinct(1)), 10) == ["remote"]
    assert server.num_encoded < before + 10


@in_loop
async def test_a_burst_beyond_the_credit_waits_its_turn(pair):
    async with open_pool(pair[0].address) as pool:
        assert set(await encode_all(pool, distinct(1500))) == {"remote"}
        pool.fleet.ready()[0].link.credit = Credit(num_jobs=1024, num_bytes=100)
        task = asyncio.create_task(encode_all(pool, distinct(10, wait=0.05)))
        while not task.done():
            assert pair[0].metric("source_bytes") <= 128
            await asyncio.sleep(0.01)
        assert set(await task) == {"remote"}


@in_loop
async def test_a_source_that_only_the_caller_still_counts_may_be_used_again(pair):
    """A cached image, one that fills the credit, and the first again at another size."""
    small = os.urandom(64)
    works = [make_work(small), make_work(bytes(CREDIT.num_bytes)), make_work(small, max_pixels=1)]
    async with open_pool(pair[0].address) as pool:
        await encode_all(pool, works[:1])
        answers = await asyncio.gather(*(pool.encode(work, "request") for work in works))
        assert [answer.origin for answer in answers] == ["cached", "remote", "remote"]


@in_loop
async def test_a_caller_that_ignores_its_byte_credit_is_dropped(pair, caplog):
    async with open_pool(pair[0].address) as pool:
        (encoder,) = pool.fleet.ready()
        for number, work in enumerate(distinct(2)):
            encoder.link.send(Encode(number, work.unit, CREDIT.num_bytes, "request"))
        await until(lambda: "beyond its credit of bytes" in caplog.text)


@in_loop
async def test_a_short_request_does_not_wait_for_credit_behind_a_long_one(pair):
    async with open_pool(pair[0].address) as pool:
        pool.fleet.ready()[0].link.credit = Credit(num_jobs=2, num_bytes=1 << 20)
        video = [asyncio.create_task(pool.encode(work, "video")) for work in distinct(40, wait=0.01)]
        await video[0]
        await pool.encode(*distinct(1), "image")
        assert sum(task.done() for task in video) < 20
        await asyncio.gather(*video)


@in_loop
async def test_a_slow_encoder_loses_its_queue_to_a_fast_one():
    with stand_ins(count=2) as (slow, fast):
        async with open_pool(slow.address, fast.address) as pool:
            await until(lambda: pool.num_encoders == 2)
            assert await encode_all(pool, distinct(80, wait=0.03, slow_pid=slow.process.pid)) == ["remote"] * 80
            assert pool.metric("moves_total") > 0 == pool.metric("retries_total")
        assert slow.num_encoded < 20  # of the 40 that it was given


@in_loop
async def test_a_new_encoder_takes_over_part_of_a_backlog(pair, tmp_path):
    address = f"ipc://{tmp_path}/encoder"
    async with open_pool(pair[0].address, address) as pool:
        await until(lambda: pool.num_encoders == 1)
        backlog = asyncio.create_task(encode_all(pool, distinct(600, wait=0.1)))
        await until(lambda: pair[0].metric("queued_units") > 500)
        with stand_ins(address) as (new,):
            await until(lambda: new.metric("queued_units") > 50)
            backlog.cancel()
            await until(lambda: pair[0].metric("queued_units") == new.metric("queued_units") == 0)


@in_loop
async def test_a_key_is_tied_to_an_encoder_only_while_its_cache_can_have_it(pair):
    works = distinct(5, num_rows=CACHE_BYTES // 32 // 3 * 2)
    async with open_pool(pair[0].address) as pool:
        await encode_all(pool, works)
        assert list(pool.fleet.ready()[0].held) == [work.unit.key for work in works[2:]]


@pytest.mark.parametrize("num_bytes", [64, remote.INLINE_BYTES + 1])
@in_loop
async def test_other_bytes_under_a_sources_name_do_not_reach_the_cache(pair, num_bytes):
    work = make_work(os.urandom(num_bytes))
    async with open_pool(pair[0].address) as pool:
        with pytest.raises(Unavailable):
            await pool.encode(Work(work.unit, bytes(num_bytes), "part"), "request")
        assert await encode_all(pool, [work]) == ["remote"]


@in_loop
async def test_auto_keeps_quick_units_off_a_slow_link_unless_others_would_pay(pair):
    async with (
        delayed(pair[0].address, round_trip=0.3) as address,
        open_pool(address, local=StandIn(), placement="auto") as pool,
    ):
        await until(lambda: pool.num_encoders == 1)
        assert pool.fleet.ready()[0].link.round_trip >= 0.3
        for _ in range(5):
            assert await encode_all(pool, distinct(1, wait=0.02)) == ["local"]
        assert set(await encode_all(pool, distinct(60, wait=0.02))) == {"local", "remote"}
        pool.num_running = 1000
        assert await encode_all(pool, distinct(1, wait=0.02)) == ["remote"]
        assert pool.metric("fallbacks_total") == 0


@in_loop
async def test_auto_leaves_a_slow_local_encoder_once_it_has_measured_it():
    with stand_ins() as (server,):
        async with open_pool(server.address, local=StandIn(), placement="auto") as pool:
            places = [await encode_all(pool, distinct(1, wait=0.6 * (turn < 2))) for turn in range(5)]
    assert places == [["local"]] * 2 + [["remote"]] * 3


@in_loop
async def test_units_that_fell_back_leave_when_an_encoder_returns(tmp_path):
    address, local, futures = f"ipc://{tmp_path}/encoder", StandIn(), []
    local.submit = lambda *_: futures.append(Future()) or futures[-1]  # a queue that never moves
    async with open_pool(address, local=local) as pool:
        task = asyncio.create_task(encode_all(pool, distinct(10)))
        await until(lambda: pool.metric("fallbacks_total") == 10)
        with stand_ins(address):
            assert await task == ["remote"] * 10
    assert len(futures) == 10 and all(future.cancelled() for future in futures)


@in_loop
async def test_an_encoder_whose_device_is_broken_exits_and_costs_a_retry():
    with stand_ins() as (server,):
        async with open_pool(server.address, local=StandIn(waits=False)) as pool:
            assert await encode_all(pool, distinct(1, sticky=True)) == ["local"]
            assert (pool.metric("retries_total"), pool.metric("fallbacks_total")) == (1, 1)
            await until(lambda: server.process.poll() == 1)


@in_loop
async def test_the_queued_seconds_gauge_follows_the_queue(pair):
    async with open_pool(pair[1].address) as pool:
        await encode_all(pool, distinct(2, wait=0.1))
        task = asyncio.create_task(encode_all(pool, distinct(200, wait=0.1)))
        await until(lambda: pair[1].metric("queued_seconds") > 5)
        task.cancel()
        await until(lambda: pair[1].metric("queued_seconds") == 0)


@in_loop
async def test_bad_media_is_not_retried(pair):
    async with open_pool(*(server.address for server in pair), local=StandIn()) as pool:
        with pytest.raises(MediaError, match="broken"):
            await pool.encode(make_work(b"broken"), "request")
    assert sum(server.metric('units_total{outcome="bad_media"}') for server in pair) == 1


@in_loop
async def test_a_result_of_the_wrong_shape_is_not_used(pair):
    async with open_pool(pair[0].address, local=StandIn(waits=False)) as pool:
        assert await encode_all(pool, distinct(1, misshapen=True)) == ["local"]


@in_loop
async def test_encodes_locally_until_an_encoder_appears_and_after_it_dies(tmp_path):
    address = f"ipc://{tmp_path}/encoder"
    async with open_pool(address, local=StandIn()) as pool, open_pool(address) as strict:
        assert await encode_all(pool, distinct(1)) == ["local"]
        assert pool.can_encode and not strict.can_encode
        with pytest.raises(Unavailable):
            await encode_all(strict, distinct(1))
        with stand_ins(address):
            await until(lambda: pool.num_encoders == 1)
            assert await encode_all(pool, distinct(1)) == ["remote"]
        assert await encode_all(pool, distinct(1)) == ["local"]


@in_loop
async def test_an_encoder_whose_socket_was_cleaned_away_can_be_dialled_again(tmp_path):
    with stand_ins(f"ipc://{tmp_path}/socket") as (encoder,):
        (tmp_path / "socket").unlink()
        async with open_pool(encoder.address) as pool:
            await until(lambda: pool.num_encoders == 1, seconds=10)


@in_loop
async def test_a_burst_survives_one_killed_and_one_frozen_encoder(monkeypatch):
    monkeypatch.setattr(link, "MAX_SILENT_BEATS", 6)
    with stand_ins(count=3) as servers:
        async with open_pool(*(server.address for server in servers), trial=True) as pool:
            await until(lambda: pool.num_encoders == 3)
            task = asyncio.create_task(encode_all(pool, distinct(200, wait=0.01)))
            await until(lambda: servers[1].metric("queued_units") > 0)
            servers[0].process.kill()
            servers[1].process.send_signal(signal.SIGSTOP)
            await until(lambda: pool.num_encoders == 1)
            assert set(await task) == {"remote"}
            servers[1].process.send_signal(signal.SIGCONT)
            await until(lambda: pool.num_encoders == 2 and servers[1].metric("queued_units") == 0)


@in_loop
async def test_a_hung_tower_is_left_and_taken_back_when_it_recovers():
    with stand_ins(patience=1) as (server,):
        async with open_pool(server.address, local=StandIn(waits=False)) as pool:
            assert await encode_all(pool, distinct(1, wait=4)) == ["local"]
            assert (pool.num_encoders, server.get("/health")[0], server.get("/ready")[0]) == (0, 503, 503)
            await until(lambda: pool.num_encoders == 1)
            assert await encode_all(pool, distinct(1)) == ["remote"]


@in_loop
async def test_an_encoder_that_stays_stalled_exits():
    with stand_ins(patience=0.5, max_stall=1) as (server,):
        async with open_pool(server.address, local=StandIn(waits=False)) as pool:
            assert await encode_all(pool, distinct(1, wait=4)) == ["local"]
            await until(lambda: server.process.poll() == 1, seconds=15)


@in_loop
async def test_sigterm_finishes_accepted_units_and_takes_no_more():
    with stand_ins() as (server,):
        async with open_pool(server.address, local=StandIn(waits=False)) as pool:
            accepted = asyncio.create_task(encode_all(pool, distinct(5, wait=0.3)))
            await until(lambda: server.metric("queued_units") > 0)
            server.process.terminate()
            await until(lambda: pool.num_encoders == 0)
            assert (server.get("/health")[0], server.get("/ready")[0]) == (200, 503)
            assert await encode_all(pool, distinct(1)) == ["local"]
            time.sleep(2.5)  # the results wait unread, and the encoder must not leave before they are read
            assert await accepted == ["remote"] * 5
            await until(lambda: server.process.poll() == 0, seconds=10)


@pytest.mark.parametrize(("count", "num_survivors"), [(1, 0), (2, 1), (4, 2)])
@in_loop
async def test_a_file_that_crashes_decoders_is_stopped(count, num_survivors):
    with stand_ins(count=count) as servers:
        async with open_pool(*(server.address for server in servers), local=StandIn(), trial=True) as pool:
            await until(lambda: pool.num_encoders == count)
            for tile in range(2):
                with pytest.raises(MediaError, match="crashes"):
                    await pool.encode(make_work(b"crash", tile=tile), "request")
            assert pool.num_encoders == num_survivors
            await encode_all(pool, distinct(2))


@in_loop
async def test_a_name_stands_for_its_addresses_as_they_change(monkeypatch):
    port, hosts, resolve = free_port(), [], socket.getaddrinfo

    def stub(host, *args, **kwargs):
        if host == "encoders.test" and not hosts:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [
            entry for one in (hosts if host == "encoders.test" else [host]) for entry in resolve(one, *args, **kwargs)
        ]

    monkeypatch.setattr(socket, "getaddrinfo", stub)
    monkeypatch.setattr(fleet, "RESOLVE_SECONDS", 0.05)
    with stand_ins(f"tcp://127.0.0.1:{port}", f"tcp://127.0.0.2:{port}"):
        async with open_pool(f"tcp://encoders.test:{port}", local=StandIn()) as pool:
            for listed in (["127.0.0.1"], ["127.0.0.1", "127.0.0.2"], ["127.0.0.2"], []):
                hosts[:] = listed
                await until(lambda: pool.num_encoders == len(hosts))
                assert set(await encode_all(pool, distinct(4))) == {"remote" if listed else "local"}
