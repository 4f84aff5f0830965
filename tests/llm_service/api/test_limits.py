"""One client must not end the server or stall the others. `benchmarks.neighbours` times the same requests."""

import asyncio
import json
import signal
import socket
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import httpx
import psutil
import pytest

from llm_service.api import gate, replies
from llm_service.api.decoding import decode
from llm_service.api.options import ApiOptions
from llm_service.api.scores import Scores
from llm_service.chat import generation, grammar_trial, trials
from llm_service.front.admission import Admission
from protocol.generation import Logprob, Output, Progress
from protocol.units import MediaError
from tests import heavy_requests as heavy
from tests import servers
from tests.llm_service.api.scripted import HANG, ScriptedService, chat, image, inline, saying, serving
from tests.paths import MIMO_CHECKPOINT

CONTEXT = 1 << 20
MEMORY_CAP = 2 << 30
LARGE = json.dumps({"vocab_size": 151_936, "max_position_embeddings": CONTEXT})


def endless(n):
    return heavy.chat(max_tokens=CONTEXT, ignore_eos=True, stream=True, logprobs=True, top_logprobs=20, n=n)


def post(http, request):
    route, body = request
    return http.post(route, json=body)


def send_and_never_read(url, request):
    route, body = request
    content = json.dumps(body)
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", httpx.URL(url).port))
    connection.sendall(f"POST {route} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode())
    return connection


@pytest.fixture(scope="module")
def capped():
    """A real model's vocabulary and context, with the front's memory capped."""
    if sys.platform != "linux":
        pytest.skip("only Linux can cap another process's memory")
    flags = ("--load-format=dummy", f"--hf-overrides={LARGE}", f"--max-model-len={CONTEXT}")
    with servers.llm(
        MIMO_CHECKPOINT, "--dtype=float32", "--device=cpu", "--no-local-encode", *flags, wait=False
    ) as llm:
        llm.wait_until(lambda: "Serving" in llm.log)
        psutil.Process(llm.pid).rlimit(psutil.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        with httpx.Client(
            base_url=llm.url, trust_env=False, timeout=240, transport=httpx.HTTPTransport(retries=5)
        ) as http:
            llm.http = http
            yield llm


@pytest.mark.parametrize(
    ("build", "status", "words"),
    [
        (heavy.long_text, 400, "maximum context length"),
        (lambda: heavy.long_text(sentence="a"), 400, "maximum context length"),
        (lambda: heavy.long_text(sentence="<|im_end|>"), 400, "maximum context length"),
        (lambda: ("/tokenize", heavy.long_text()[1]), 400, "At most 2097152 tokens"),
        (lambda: heavy.overlong_prompts(CONTEXT // 8, count=16), 400, "maximum context length"),
        (lambda: (heavy.COMPLETIONS, {"prompt": ["a" * 1_000_000] * 9}), 400, "8,388,608 tokens"),
        (lambda: heavy.many_prompts(1025), 400, "at most 1024 choices"),
        (lambda: heavy.many_biases(n=128), 400, "The limit is 4,000,000"),
        (lambda: heavy.scored_prompts(1000, 1000), 400, "The limit is 10,000,000"),
        (lambda: heavy.large_enum(size=200_000), 400, "too large to enforce"),
        (heavy.slow_gbnf, 400, "cannot be read: it is too complex"),
        (lambda: heavy.chat(["a"] * 100_000), 400, "over 100,000 messages"),
        (lambda: ("/v1/responses", {"input": [{"role": "user"}] * 100_001}), 400, "input has over 100,000"),
        (lambda: heavy.chat(**dict.fromkeys(map(str, range(1024)))), 400, "over 1,024 fields"),
        (lambda: heavy.chat(metadata=dict.fromkeys(range(500_000))), 413, "colons"),
        (lambda: heavy.chat(metadata=[0] * 2_000_001), 413, "--max-json-values"),
    ],
)
def test_past_a_limit_the_request_is_refused_within_the_memory_cap(capped, build, status, words):
    response = post(capped.http, build())
    assert response.status_code == status and words in response.text
    assert post(capped.http, heavy.chat(max_tokens=1)).is_success


def test_a_header_without_end_is_refused(capped):
    with socket.create_connection(("127.0.0.1", httpx.URL(capped.url).port), timeout=60) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nName: " + b"a" * 70_000)
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


def test_what_users_really_bring_is_served(capped):
    route, body = heavy.large_enum(n=4)
    answer = post(capped.http, (route, body | {"max_tokens": 2})).json()
    assert [choice["finish_reason"] for choice in answer["choices"]] == ["length"] * 4
    route, body = heavy.many_biases()
    assert post(capped.http, (route, body | {"max_tokens": 2})).json()["usage"]["completion_tokens"] == 32


def test_an_unread_stream_is_paused_and_a_shutdown_ends_it_without_a_traceback():
    steps = []

    def has_stood_still():
        steps.append(llm.metric("epd_steps_total"))
        return len(steps) > 10 and steps[-1] == steps[-10] > steps[0] + 256

    with servers.llm(MIMO_CHECKPOINT, "--dtype=float32", "--max-model-len=4096", "--drain-timeout=1") as llm:
        with send_and_never_read(llm.url, endless(n=32)):
            llm.wait_until(has_stood_still)
            assert llm.metric("epd_requests_running") + llm.metric("epd_requests_waiting") == 32
            assert llm.client.completions.create(model=llm.model, prompt="a").usage.completion_tokens
            llm.process.send_signal(signal.SIGTERM)
            assert llm.process.wait(60) == 0
        assert "Traceback" not in llm.log


def test_a_connection_that_is_never_read_is_dropped(monkeypatch):
    monkeypatch.setattr(gate, "STALL_SECONDS", 0.1)
    service = ScriptedService()
    has_ended = threading.Event()

    async def generate(*_, **__):
        try:
            while True:
                yield Output("r", [39] * 100, [Logprob(0, [(39, 0)] * 20)] * 100)
                await asyncio.sleep(0)
        finally:
            has_ended.set()

    service.generate = generate
    with (
        serving(service, ApiOptions()) as http,
        send_and_never_read(http.base_url, endless(n=1)),
    ):
        assert has_ended.wait(60)


def test_slow_schemas_hold_up_no_plain_chat_and_no_known_schema(service, http, monkeypatch):
    service.say("")
    known = heavy.shaped({"type": "boolean"})
    assert post(http, known).is_success
    has_begun = threading.Semaphore(0)
    may_finish = threading.Event()

    def find_fault(grammar):
        has_begun.release()
        return "" if may_finish.wait(60) else "it was never let go"

    monkeypatch.setattr(trials, "find_fault", find_fault)
    with ThreadPoolExecutor(8) as threads:
        slow = [threads.submit(post, http, heavy.slow_schema(seed)) for seed in range(8)]
        assert all(has_begun.acquire(timeout=60) for _ in range(4))
        assert chat(http).is_success and post(http, known).is_success
        assert not any(one.done() for one in slow)
        may_finish.set()
    assert all(one.result().is_success for one in slow)


def test_many_slow_videos_hold_up_no_other_request_s_media(monkeypatch):
    service = ScriptedService()
    service.say("")
    has_begun = threading.Semaphore(0)
    may_finish = threading.Event()

    def lay_out_video(*_):
        has_begun.release()
        may_finish.wait(60)
        raise MediaError("It was slow.")

    monkeypatch.setattr(service.processor, "_lay_out_video", lay_out_video)
    videos = [{"type": "video_url", "video_url": f"data:;base64,{number:04}"} for number in range(32)]
    with serving(service, ApiOptions()) as http, ThreadPoolExecutor(1) as threads:
        slow = threads.submit(chat, http, messages=saying(*videos))
        assert has_begun.acquire(timeout=60)
        assert chat(http, messages=saying(image(f"data:;base64,{inline('one_pixel.png')}"))).is_success
        assert not slow.done()
        may_finish.set()
        assert "It was slow" in slow.result().text


def test_mending_half_an_emoji_takes_memory_by_the_body_and_not_by_its_escapes():
    body = json.dumps({"text": "\\" * 100_000 + "\ud83d"}).encode()
    tracemalloc.start()
    try:
        assert decode(body, 8)["text"].endswith("\\\ufffd")
        assert tracemalloc.get_traced_memory()[1] < 8 * len(body)
    finally:
        tracemalloc.stop()


def test_a_trial_goes_on_where_a_memory_limit_cannot_be_set():
    def refuse_as_macos_does(kind, limits):
        if kind == grammar_trial.resource.RLIMIT_DATA:
            raise ValueError("current limit exceeds maximum limit")

    with mock.patch("os.nice"), mock.patch("resource.setrlimit", side_effect=refuse_as_macos_does) as setrlimit:
        grammar_trial._limit_resources()
    assert setrlimit.call_count == 3


def test_many_scores_are_written_off_the_event_loop(service, http, monkeypatch):
    scores = [Logprob(-1.0, [(token_id, -1.0) for token_id in range(20)])] * 199
    progress = Progress(num_cached_tokens=0, queue_ms=0, encode_wait_ms=0, prefill_ms=0, prompt_logprobs=scores)
    service.play(Output("r", [], finish_reason="length", progress=progress))
    write_table = Scores.table

    def table(*arguments):
        with pytest.raises(RuntimeError, match="no running event loop"):
            asyncio.get_running_loop()
        return write_table(*arguments)

    monkeypatch.setattr(Scores, "table", table)
    (choice,) = post(http, heavy.scored_prompts(count=1)).json()["choices"]
    assert len(choice["logprobs"]["top_logprobs"]) == 200


def test_tokenising_ends_at_the_first_prompt_that_is_too_long(service, http):
    kind = type(service.tokenizer)
    with mock.patch.object(kind, "encode", autospec=True, side_effect=kind.encode) as encode:
        response = post(http, (heavy.COMPLETIONS, {"prompt": ["1 " * 300] * 256}))
    assert (response.json()["error"]["code"], encode.call_count) == ("context_length_exceeded", 1)


@pytest.mark.parametrize(("num_biased", "most_starting"), [(300, 1), (100, 3), (1, 9)])
def test_choices_with_many_biases_start_a_few_at_a_time(service, http, monkeypatch, num_biased, most_starting):
    monkeypatch.setattr(generation, "_MAX_BIASED_AT_ONCE", 300)
    starting = set()
    counts = []

    async def generate(request_id, *_, **__):
        starting.add(request_id)
        counts.append(len(starting))
        for _ in range(100):  # the turns of the event loop that a step takes
            await asyncio.sleep(0)
        starting.remove(request_id)
        yield Output("r", [39], finish_reason="length")

    monkeypatch.setattr(service, "generate", generate)
    assert post(http, heavy.many_biases(num_biased, n=10)).is_success
    assert (len(counts), max(counts)) == (10, most_starting)


def test_a_thousand_prompts_take_no_more_than_the_queue_holds_and_leave_room():
    service = ScriptedService()
    service.admission = Admission(8, 1 << 30, 600)
    service.play(HANG)
    with serving(service, ApiOptions()) as http, send_and_never_read(http.base_url, heavy.many_prompts()):
        assert all(service.hung.acquire(timeout=60) for _ in range(1 + 8))
        service.steps = [Output("r", [39], finish_reason="length")]
        assert chat(http).is_success
        assert len(service.prompts) == 1 + 8 + 1


def test_a_whole_answer_ends_once_it_holds_too_many_scores(http, service, monkeypatch):
    monkeypatch.setattr(replies, "MAX_HELD_SCORES", 20)
    step = Output("", [70], [Logprob(-1.0, [(70, -1.0), (71, -2.0)])])
    service.play(*[step] * 7, HANG)
    refusal = chat(http, logprobs=True, top_logprobs=2)
    assert refusal.status_code == 400 and "Stream it" in refusal.json()["error"]["message"]
