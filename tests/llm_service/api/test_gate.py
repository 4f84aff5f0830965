"""The bounded queue and the deadline, through the routes of a scripted service."""

import asyncio
import json
import logging
import os
from unittest.mock import AsyncMock

import httpx
import pytest

from llm_service.api import gate
from llm_service.api.app import create_app
from llm_service.api.options import ApiOptions
from llm_service.front.admission import Admission
from protocol.errors import Expired
from protocol.generation import Output
from tests.llm_service.api.scripted import HANG, HELLO, ScriptedService, image, saying
from tests.stand_ins import in_loop, make_work, open_pool, stand_ins, until

ROUTE = "/v1/chat/completions"
LAST = Output("r", [39], finish_reason="length")


def serve(*steps, max_requests=10, max_bytes=10_000):
    service = ScriptedService()
    service.admission = Admission(max_requests, max_bytes, 600)
    service.play(*steps)
    transport = httpx.ASGITransport(create_app(service, ApiOptions(max_body_bytes=50_000)))
    return service, httpx.AsyncClient(transport=transport, base_url="http://test")


def padded(num_bytes):
    return json.dumps({"messages": HELLO}).encode().rjust(num_bytes)


async def upload(body, gap=None):
    """With no declared length. The last byte waits for `gap`."""
    yield body[:-1]
    if gap:
        await gap.wait()
    yield body[-1:]


@in_loop
async def test_health_fails_while_the_engine_is_frozen():
    service, http = serve()
    service.why_not_healthy = lambda: "The language model is frozen."
    response = await http.get("/health")
    assert response.status_code == 503 and "frozen" in response.text


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("limit", [{"max_requests": 1}, {"max_bytes": 9000}])
@in_loop
async def test_a_body_that_is_still_coming_fills_the_queue(limit, declared):
    (service, http), gap = serve(LAST, **limit), asyncio.Event()
    first = asyncio.create_task(http.post(ROUTE, content=upload(padded(6000), gap)))
    await until(lambda: service.admission.num_bytes == 5999)
    refusal = await http.post(ROUTE, content=padded(4000) if declared else upload(padded(4000)))
    assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
    assert (await http.get("/health")).is_success
    gap.set()
    assert (await first).is_success and (await http.post(ROUTE, content=padded(4000))).is_success
    assert service.admission.num_requests == service.admission.num_bytes == 0
    counted = [service.registry.get_sample_value("epd_responses_total", {"status": s}) for s in ("200", "429")]
    assert counted == [2, 1]


@in_loop
async def test_a_download_counts_as_it_arrives():
    service, http = serve(LAST)

    async def origin(reader, writer):
        await reader.readline()
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 99999\r\n\r\n" + bytes(9000))
        await reader.read()

    async with await asyncio.start_server(origin, "127.0.0.1", 0) as server:
        body = {"messages": saying(image(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/"))}
        first = asyncio.create_task(http.post(ROUTE, json=body))
        await until(lambda: service.admission.num_bytes > 9000)
        assert (await http.post(ROUTE, json=body)).status_code == 429
        first.cancel()
        await until(lambda: service.admission.num_bytes == 0)


@in_loop
async def test_a_lone_body_always_fits_and_one_that_never_can_is_not_told_to_retry():
    (service, http), gap = serve(LAST), asyncio.Event()
    first = asyncio.create_task(http.post(ROUTE, content=upload(padded(20_000), gap)))
    await until(lambda: service.admission.num_bytes)
    assert (await http.post(ROUTE, content=padded(60_000))).status_code == 413
    gap.set()
    assert (await first).is_success


@in_loop
async def test_a_body_that_stops_coming_gives_its_place_up(monkeypatch):
    monkeypatch.setattr(gate, "STALL_SECONDS", 0.05)
    service, http = serve(LAST)
    assert (await http.post(ROUTE, content=upload(padded(100), asyncio.Event()))).status_code == 408
    assert service.admission.num_requests == 0


@pytest.mark.parametrize("stream", [False, True])
@in_loop
async def test_the_deadline_ends_a_request_once_and_stops_its_work(stream):
    service, http = serve(Output("r", [39]), HANG)
    asking = asyncio.create_task(http.post(ROUTE, json={"messages": HELLO, "stream": stream}))
    await until(lambda: service.hung.acquire(blocking=False))
    (ticket,) = service.admission._tickets.values()
    ticket.timer.reschedule(0)  # the deadline comes now, however long the first token took
    response = await asking
    assert response.status_code == (200 if stream else 504)
    last = response.text.strip().rpartition("data: ")[2]
    assert "--request-timeout" in json.loads(last)["error"]["message"] and response.text.count('"error"') == 1
    assert service.released.acquire(blocking=False) and service.admission.num_requests == 0


@in_loop
async def test_a_failure_is_logged_under_the_id_that_the_client_gets(caplog):
    _, http = serve(KeyError("Why"))
    response = await http.post(ROUTE, json={"messages": HELLO})
    assert caplog.messages and all(response.headers["x-request-id"] in message for message in caplog.messages)
    _, http = serve(LAST)
    response = await http.post(ROUTE, json={"messages": HELLO})
    assert response.headers["x-request-id"] == response.json()["id"]


@pytest.mark.parametrize(
    ("headers", "fields", "name"),
    [
        ({"x-request-id": "mine-1"}, {"request_id": "other"}, "mine-1"),
        ({}, {"request_id": "mine-2"}, "mine-2"),
        ({"x-request-id": "a status=500"}, {"request_id": "a\n"}, None),
    ],
)
@in_loop
async def test_the_access_line_has_the_id_status_tokens_and_times_and_no_prompt(caplog, headers, fields, name):
    caplog.set_level(logging.INFO, gate.__name__)
    _, http = serve(LAST)
    response = await http.post(ROUTE, json={"messages": HELLO} | fields, headers=headers)
    (line,) = caplog.messages
    logged = dict(pair.split("=") for pair in line.split(" "))
    assert logged["id"] == response.headers["x-request-id"] == (name or response.json()["id"])
    assert (logged["route"], logged["status"], logged["output_tokens"]) == (ROUTE, "200", "1")
    assert int(logged["prompt_tokens"]) == response.json()["usage"]["prompt_tokens"]
    assert {"total_ms", "queue_ms", "prefill_ms", "decode_ms"} <= logged.keys() and "Hello" not in line


@pytest.mark.parametrize("route", [ROUTE, "/v1/audio/transcriptions", "/v1/files"])
@in_loop
async def test_a_client_that_leaves_in_mid_upload_is_not_counted_as_a_bad_request(route):
    service = ScriptedService()
    received = iter([{"type": "http.request", "body": b"--", "more_body": True}, {"type": "http.disconnect"}])
    headers = [(b"content-type", b"multipart/form-data; boundary=a")]
    scope = {"type": "http", "method": "POST", "path": route, "query_string": b"", "headers": headers}
    await create_app(service, ApiOptions())(scope, AsyncMock(side_effect=received), AsyncMock())
    counts = [service.registry.get_sample_value("epd_responses_total", {"status": s}) for s in ("400", "499")]
    assert counts == [None, 1]


@in_loop
async def test_a_unit_that_expires_behind_a_slow_one_never_runs():
    slow, late, after = (make_work(os.urandom(8), wait=wait) for wait in (1.5, 0, 0))
    with stand_ins() as (server,):
        async with open_pool(server.address) as pool:
            first = asyncio.create_task(pool.encode(slow, "slow"))
            await asyncio.sleep(0)
            with pytest.raises(Expired):
                async with Admission(1, 1, 0.05).admit("late"):
                    await pool.encode(late, "late")
            await first
            await pool.encode(after, "after")
            assert server.metric('units_total{outcome="cancelled"}') == 1
            assert (await pool.encode(late, "again"))[1] == "remote"  # not cached, so it did not run
