"""Both goldens through the real commands, over HTTP, in every way that a request can be served."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests import goldens, servers

EXACT = "--dtype=float32"
# Steps of 19 tokens end inside many images. The cache holds the longest case, but not CROWD answers of LONG tokens.
SMALL = ["--max-num-batched-tokens=19", "--block-size=4", "--max-num-seqs=19"]
CROWD, LONG = 19, 32
CACHE_BYTES = {"mimo": 640 * 400 * 5 // 3, "kimi": 960 * 528}  # at TP 1: 400 and 528 tokens


def ask(server, case, max_tokens=8, n=1, **extra):
    request = case.request(ignore_eos=True, **extra) | {"max_tokens": max_tokens, "n": n}
    response = server.client.chat.completions.create(model=server.model, **request)
    case.check(response)
    return response


def ask_together(server, cases, **extra):
    with ThreadPoolExecutor(len(cases)) as threads:
        return list(threads.map(lambda case: ask(server, case, **extra), cases))


def total(responses, origin):
    return sum(response.epd["units"][origin] for response in responses)


@contextmanager
def pipeline(family, tp):
    """No embedding is cached, so every unit that is needed is encoded."""
    model, flags = goldens.CHECKPOINTS[family], [EXACT, "--embedding-cache-mb=0"]
    cache_bytes = CACHE_BYTES[family] // (min(tp, 2) if family == "mimo" else 1)
    with (
        servers.encoder(model, *flags, wait=False) as encoder,
        servers.llm(
            model, *flags, *SMALL, f"--tp={tp}", f"--kv-cache-memory-bytes={cache_bytes}", encoders=[encoder]
        ) as server,
    ):
        yield encoder, server


@pytest.mark.timeout(600)
@pytest.mark.parametrize("tp", [1, 2, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", goldens.CHECKPOINTS)
def test_every_way_of_serving(family, tp):
    cases = goldens.cases(family)
    with pipeline(family, tp) as (encoder, server):
        for where, other in (("remote", "local"), ("local", "remote")):
            for case in cases:
                alone = ask(server, case, LONG if where == "remote" else 8, cache_salt=f"{where} {case.name}")
                assert alone.usage.prompt_tokens_details.cached_tokens == 0
                assert total([alone], other) == total([alone], "skipped") == 0
                assert bool(total([alone], where)) == bool(case.media)

                hit = ask(server, case, cache_salt=f"{where} {case.name}")
                assert hit.usage.prompt_tokens_details.cached_tokens == (len(case.prompt_token_ids) - 1) // 4 * 4
                assert total([hit], "skipped") == sum(alone.epd["units"].values())

                if where == "remote":
                    preemptions = server.metric("epd_preemptions_total")
                    crowd = ask(server, case, LONG, CROWD, cache_salt=f"{where} {case.name}")
                    assert server.metric("epd_preemptions_total") > preemptions
                    assert [choice.token_ids for choice in crowd.choices] == [alone.choices[0].token_ids] * CROWD

            batch = ask_together(server, cases, cache_salt=where)
            assert total(batch, where) > 0 and total(batch, other) == 0

            if where == "remote":
                os.kill(encoder.pid, signal.SIGKILL)
                server.wait_until(lambda: server.is_ready(encoders=0))
        assert all(server.metric("epd_local_units_total", rank=str(rank)) for rank in range(tp))
        assert server.metric("epd_expert_tokens_total", expert="0") > 0
        server.wait_until(lambda: server.metric("epd_kv_pages_in_use") == 0, seconds=10)
        assert server.metric("epd_embedding_bytes_in_use") == server.metric("epd_media_bytes_in_use") == 0
