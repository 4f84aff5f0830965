"""The Qwen goldens over HTTP, with their work cut between ranks and stages."""

import pytest

from tests import forked, goldens, servers
from tests.test_goldens import EXACT, SMALL, ask, ask_together, total

FLAGS = [EXACT, *SMALL, f"--kv-cache-memory-bytes={64 << 20}"]


@pytest.fixture(scope="module")
def llm():
    with forked.starter() as start:
        yield start


def check_all(server, folder):
    """All at once, and then each after a prefix hit. Returns the first responses."""
    cases = goldens.media_cases(folder)
    responses = ask_together(server, cases)
    for case in cases:
        hit = ask(server, case)
        assert hit.usage.prompt_tokens_details.cached_tokens == (len(case.prompt_token_ids) - 1) // 4 * 4
    return responses


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param("qwen2.5-vl-tiny", "--tp=4", marks=pytest.mark.slow),  # more ranks than KV heads
        ("qwen3-vl-tiny", "--pp=2"),  # the second stage takes the last DeepStack level
        ("qwen3-vl-tiny", "--tp=2 --dp-attention"),
        ("qwen3.5-tiny", "--tp=2 --pp=2"),
    ],
)
def test_layouts(reference, llm, name, layout):
    with llm(reference / "golden" / name, *FLAGS, *layout.split()) as server:
        check_all(server, reference / "golden" / name)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", goldens.QWEN_GOLDENS)
def test_a_remote_encoder_and_a_prefill_worker(reference, llm, name):
    """The worker runs on one rank, and hands over to two."""
    folder = reference / "golden" / name
    with servers.encoder(folder, EXACT, wait=False) as encoder:
        flags = [*FLAGS, f"--encoder={encoder.url}", "--no-local-encode"]
        with (
            servers.prefiller(folder, *flags) as worker,
            llm(folder, *flags, f"--prefill={worker.url}", "--min-remote-prefill-tokens=0", "--tp=2") as server,
        ):
            server.wait_until(lambda: server.metric("epd_prefill_workers") == 1)
            responses = check_all(server, folder)
            assert server.metric("epd_prefill_prompts_total") == len(responses)
            assert server.metric("epd_prefill_fallbacks_total") == 0
            assert total(responses, "remote") > 0 == total(responses, "local")
