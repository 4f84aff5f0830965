"""A language service and three encoders as real processes, harmed more with each test; and the short fault run."""

import asyncio
import contextlib
import json
import socket
import subprocess
import sys

import httpx
import openai
import pytest

from benchmarks import client
from benchmarks.fleet import disturbed_burst, start_tiny_fleet
from tests import goldens, servers
from tests.stand_ins import in_loop

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.timeout(600)
def test_a_short_fault_run():
    command = [sys.executable, "-m", "benchmarks.faults", "--requests=150"]
    run = subprocess.run(command, cwd=servers.ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "| Endings counted by the server | 150 | pass |" in run.stdout


@pytest.fixture(scope="module")
def fleet():
    with contextlib.ExitStack() as stack:
        llm, encoders = start_tiny_fleet(stack, "--allowed-media-network=127.0.0.1")
        llm.wait_until(lambda: llm.is_ready(encoders=3))
        yield llm, encoders


def chat(llm, **fields):
    return llm.client.chat.completions.create(model=llm.model, **{"messages": HELLO, "max_tokens": 2} | fields)


@in_loop
async def test_a_video_is_spread_and_its_second_turn_encodes_nothing(fleet):
    llm, encoders = fleet
    case = next(case for case in goldens.cases("mimo") if case.name == "video_minute")
    request = case.request(ignore_eos=True)
    case.check(first := chat(llm, **request))
    async with client.connect() as http:

        async def counts():
            return [(await client.metrics(http, one)).get("epd_encoder_units_total", 0) for one in encoders]

        shares, num_units = await counts(), first.epd["units"]["remote"]
        assert sum(shares) >= num_units and max(shares) < num_units  # how evenly depends on the machine's load
        request["messages"] += [{"role": "assistant", "content": "A pan."}, {"role": "user", "content": "Of what?"}]
        assert chat(llm, **request).epd["units"] == {"remote": 0, "local": 0, "cached": 0, "skipped": num_units}
        assert await counts() == shares


@in_loop
async def test_a_stalled_download_holds_up_nothing_else(fleet):
    llm, _ = fleet
    with socket.create_server(("127.0.0.1", 0)) as origin:
        origin.settimeout(60)
        body = client.about("image", b"")
        body["messages"][0]["content"][0]["image_url"]["url"] = f"http://127.0.0.1:{origin.getsockname()[1]}/slow"
        async with client.connect() as http:
            slow = asyncio.create_task(client.ask(http, llm, body))
            with (await asyncio.to_thread(origin.accept))[0] as download:
                assert (await client.ask(http, llm, client.about("image", client.noise(999), stream=True))).is_whole
                assert llm.is_ready() and not slow.done()
                image = client.noise(998)
                download.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(image), image))
                assert (await slow).is_whole


@in_loop
async def test_a_burst_is_answered_as_if_no_encoder_were_killed_or_frozen(fleet):
    async with client.connect() as http:
        answers, *_ = await disturbed_burst(http, *fleet)
    assert answers.passed, answers
    losses = [line for line in fleet[0].log.splitlines() if "lost a unit" in line]
    assert losses and all("chatcmpl-" in line for line in losses)


def test_a_paused_engine_turns_readiness_off_until_it_moves(fleet):
    llm, _ = fleet
    rank(llm).suspend()
    try:
        llm.wait_until(lambda: not llm.is_ready(), seconds=25)
        with pytest.raises(openai.InternalServerError, match="frozen") as refusal:
            chat(llm)
        assert refusal.value.status_code == 503
        assert httpx.get(f"{llm.url}/health", trust_env=False).is_success
    finally:
        rank(llm).resume()
    llm.wait_until(llm.is_ready)
    assert chat(llm).choices[0].finish_reason


def test_a_dead_rank_ends_every_request_and_the_service(fleet):
    llm, _ = fleet
    body = json.dumps({"messages": HELLO}).encode()
    with socket.create_connection(("127.0.0.1", httpx.URL(llm.url).port), timeout=60) as uploading:
        uploading.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n{" % len(body))
        stream = chat(llm, max_tokens=None, stream=True, extra_body={"ignore_eos": True})
        next(stream)
        rank(llm).kill()
        with pytest.raises(openai.APIError, match="has stopped"):
            list(stream)
        assert uploading.recv(65536).startswith(b"HTTP/1.1 503")
    assert llm.process.wait(60) == 1


def rank(llm):
    return next(process for process in llm.descendants() if "llm_service.engine.process" in process.cmdline())
