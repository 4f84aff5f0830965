"""A language service with two fronts. A test chooses the one that accepts its connection by stopping the other."""

import re
import socket
from contextlib import ExitStack, contextmanager

import httpx
import openai
import pytest

from benchmarks.client import about
from tests import goldens, servers
from tests.paths import MEDIA, MIMO_CHECKPOINT
from tests.test_goldens import EXACT, ask, total

MAX_QUEUED = 4
HELLO = {"prompt": "Hello", "max_tokens": 2}
HALF_AN_UPLOAD = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{"


@pytest.fixture(scope="module")
def llm():
    with servers.llm(MIMO_CHECKPOINT, EXACT, "--api-server-count=2", f"--max-queued-requests={MAX_QUEUED}") as server:
        yield server


def fronts(llm):
    return sorted(
        (child for child in llm.descendants() if "llm_service.api_server" in child.cmdline()),
        key=lambda child: child.pid,
    )


@contextmanager
def only(llm, place):
    other = fronts(llm)[1 - place]
    other.suspend()
    try:
        llm.__dict__.pop("client", None)  # and its open connections
        yield
    finally:
        other.resume()


def test_each_front_gives_the_goldens_and_both_report_the_sum(llm):
    cases = [case for case in goldens.cases("mimo") if case.name != "video_minute"]
    with only(llm, 0):
        first = [ask(llm, case) for case in cases]
    with only(llm, 1):
        second = [ask(llm, case) for case in cases]
    assert total(first, "local") > 0 and total(second, "local") == 0  # they share the engine's and the towers' caches
    assert set(re.findall(r"front (\d)\S+ id=", llm.log)) == {"0", "1"}
    llm.wait_until(lambda: llm.metric("epd_responses_total", status="200") == 2 * len(cases), seconds=5)
    assert llm.metric("epd_time_to_first_token_seconds_count") == 2 * len(cases)
    assert llm.metric("epd_pool_units_total", where="local") == total(first, "local")


def test_the_engines_gauges_are_not_added_up(llm):
    fields = HELLO | {"max_tokens": 8000, "stream": True, "extra_body": {"ignore_eos": True}}
    with llm.client.completions.create(model=llm.model, **fields) as stream:
        for _ in range(200):
            next(stream)
        assert llm.metric("vllm:num_requests_running") == llm.metric("epd_requests_in_progress") == 1
    llm.wait_until(lambda: llm.metric("epd_kv_pages_in_use") == 0, seconds=10)


def test_bad_media_is_named(llm):
    messages = about("image", (MEDIA / "truncated.jpg").read_bytes())["messages"]
    with pytest.raises(openai.BadRequestError, match=r"messages\[0\].content\[0\]: .*(truncated|cut short)"):
        llm.client.chat.completions.create(model=llm.model, messages=messages)


def test_a_stop_string_is_no_abort_and_half_an_upload_is_no_bad_request(llm):
    def counts():
        endings = [llm.metric("epd_requests_total", outcome=outcome) for outcome in ("stop", "aborted")]
        return [*endings, *(llm.metric("epd_responses_total", status=status) for status in ("499", "400"))]

    fields = HELLO | {"max_tokens": 200, "temperature": 0, "extra_body": {"ignore_eos": True}}
    text = llm.client.completions.create(model=llm.model, **fields).choices[0].text
    num_stopped, num_aborted, num_left, num_bad = counts()
    llm.client.completions.create(model=llm.model, stop=next(filter(str.isalpha, text)), **fields)
    with socket.create_connection(("127.0.0.1", httpx.URL(llm.url).port)) as upload:
        upload.sendall(HALF_AN_UPLOAD)
        llm.wait_until(lambda: llm.metric("epd_requests_in_progress") == 1, seconds=20)
    llm.wait_until(lambda: counts() == [num_stopped + 1, num_aborted, num_left + 1, num_bad], seconds=20)


def test_one_fronts_requests_fill_the_others_queue(llm):
    with ExitStack() as uploads:
        with only(llm, 0):
            for _ in range(MAX_QUEUED):
                upload = uploads.enter_context(socket.create_connection(("127.0.0.1", httpx.URL(llm.url).port)))
                upload.sendall(HALF_AN_UPLOAD)
            llm.wait_until(lambda: llm.metric("epd_requests_in_progress") == MAX_QUEUED, seconds=20)
        with only(llm, 1), pytest.raises(openai.RateLimitError):
            llm.client.completions.create(model=llm.model, **HELLO)
    llm.wait_until(lambda: llm.metric("epd_requests_in_progress") == 0, seconds=10)
    assert llm.client.completions.create(model=llm.model, **HELLO).choices[0].finish_reason


def test_a_dead_front_ends_the_service_once_the_other_has_drained(llm):
    fields = HELLO | {"max_tokens": 200, "stream": True, "extra_body": {"ignore_eos": True}}
    with only(llm, 0):
        stream = llm.client.completions.create(model=llm.model, **fields)
    processes = llm.descendants()
    fronts(llm)[1].kill()
    assert list(stream)[-1].choices[0].finish_reason == "length"
    assert llm.process.wait(30) == 1 and "Traceback" not in llm.log
    assert not any(process.is_running() and "llm_service" in str(process.cmdline()) for process in processes)
