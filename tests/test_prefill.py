"""All three stages as real processes. The two prefill workers are harmed more with each test."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from benchmarks.client import about
from tests import goldens, servers
from tests.deploy import dashboard
from tests.paths import KIMI, MEDIA, MIMO_CHECKPOINT
from tests.test_goldens import EXACT, ask, ask_together, total

PAGE = 4
FLAGS = [EXACT, f"--block-size={PAGE}", "--max-num-batched-tokens=19"]
LONG_PROMPT = [index * index % 251 for index in range(3000)]


@pytest.fixture(scope="module")
def stages():
    """The language service has no way to encode but through the encoder, and runs on two ranks."""
    with contextlib.ExitStack() as stack:
        encoder = stack.enter_context(servers.encoder(MIMO_CHECKPOINT, EXACT, wait=False))
        flags = [*FLAGS, f"--encoder={encoder.url}", "--no-local-encode"]
        workers = [stack.enter_context(servers.prefiller(MIMO_CHECKPOINT, *flags, wait=False)) for _ in range(2)]
        flags += [*(f"--prefill={worker.url}" for worker in workers), "--min-remote-prefill-tokens=0", "--tp=2"]
        llm = stack.enter_context(servers.llm(MIMO_CHECKPOINT, *flags))
        llm.wait_until(lambda: llm.metric("epd_prefill_workers") == 2)
        llm.encoder = encoder
        yield llm, workers


def complete(llm, salt, **fields):
    extra = {"return_token_ids": True, "ignore_eos": True, "cache_salt": salt}
    fields = {"prompt": LONG_PROMPT, "max_tokens": 8, "temperature": 0} | fields
    return llm.client.completions.create(model=llm.model, extra_body=extra, **fields).choices[0].token_ids


def wait_until_nothing_is_held(*stages):
    for stage in stages:
        stage.wait_until(lambda stage=stage: stage.metric("epd_kv_pages_in_use") == 0, seconds=45)
        assert stage.metric("epd_embedding_bytes_in_use") == stage.metric("epd_requests_waiting") == 0


def test_the_goldens_come_through_workers_and_a_hit_asks_for_nothing(stages):
    (llm, workers), cases = stages, goldens.cases("mimo")
    for count, case in enumerate(cases, 1):
        first = ask(llm, case, cache_salt=case.name)
        assert llm.metric("epd_prefill_prompts_total") == count
        assert bool(total([first], "remote") + total([first], "cached")) == bool(case.media)
        hit = ask(llm, case, cache_salt=case.name)
        assert hit.usage.prompt_tokens_details.cached_tokens == (len(case.prompt_token_ids) - 1) // PAGE * PAGE
    assert llm.metric("epd_prefill_prompts_total") == len(cases)
    ask_together(llm, cases, cache_salt="together")
    assert all(worker.metric("epd_steps_total") for worker in workers)
    assert llm.metric("epd_prefill_retries_total") == llm.metric("epd_prefill_fallbacks_total") == 0
    wait_until_nothing_is_held(llm, *workers)


def test_every_query_of_the_dashboard_reads_what_the_stages_export(stages):
    llm, _ = stages
    ask(llm, next(case for case in goldens.cases("mimo") if case.media), cache_salt="dashboard")
    dashboard.check([llm, llm.encoder])


def test_bad_media_is_named_and_not_retried(stages):
    llm, workers = stages
    messages = about("image", (MEDIA / "truncated.jpg").read_bytes())["messages"]
    with pytest.raises(openai.BadRequestError, match=r"messages\[0\].content\[0\]: .*(truncated|cut short)"):
        llm.client.chat.completions.create(model=llm.model, messages=messages)
    assert llm.metric("epd_prefill_retries_total") == 0
    wait_until_nothing_is_held(llm, *workers)


def test_a_client_that_leaves_stops_the_worker(stages):
    llm, workers = stages
    num_prompts = llm.metric("epd_prefill_prompts_total")
    with pytest.raises(openai.APITimeoutError):
        complete(llm, "leaves", prompt=LONG_PROMPT * 2, timeout=0.5)
    wait_until_nothing_is_held(llm, *workers)
    assert llm.metric("epd_prefill_prompts_total") == num_prompts


def test_workers_frozen_and_killed_in_mid_transfer_lose_nothing(stages):
    llm, workers = stages
    expected = complete(llm, "undisturbed")

    def mid_transfer(candidates):
        num_bytes = llm.metric("epd_prefill_bytes_total")
        llm.wait_until(lambda: llm.metric("epd_prefill_bytes_total") > num_bytes)
        return next(worker for worker in candidates if worker.metric("epd_requests_running"))

    with ThreadPoolExecutor() as threads:
        answer = threads.submit(complete, llm, "disturbed")
        frozen = mid_transfer(workers)
        os.kill(frozen.pid, signal.SIGSTOP)
        llm.wait_until(lambda: llm.metric("epd_prefill_retries_total") == 1, seconds=30)
        mid_transfer([worker for worker in workers if worker is not frozen]).kill()
        assert answer.result() == expected
    assert (llm.metric("epd_prefill_retries_total"), llm.metric("epd_prefill_fallbacks_total")) == (2, 1)

    os.kill(frozen.pid, signal.SIGCONT)
    llm.wait_until(lambda: llm.metric("epd_prefill_workers") == 1)
    wait_until_nothing_is_held(llm, frozen)

    with ThreadPoolExecutor() as threads:  # and one that is told to stop finishes its transfer first
        answer = threads.submit(complete, llm, "drained")
        mid_transfer([frozen]).process.terminate()
        assert answer.result() == expected and frozen.process.wait(30) == 0
    assert llm.metric("epd_prefill_retries_total") == 2


def test_serve_starts_a_worker_and_sends_it_every_prompt():
    cases = goldens.cases("kimi")
    with servers.serve(KIMI, *FLAGS, "--prefillers=1", "--encoders=0", "--pp=2") as server:
        responses = [ask(server, case, cache_salt=case.name) for case in cases]
        assert server.metric("epd_prefill_prompts_total") == len(cases) and total(responses, "local") > 0
