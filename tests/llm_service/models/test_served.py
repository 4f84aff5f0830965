"""The text families over HTTP, with their layers cut between ranks."""

import base64
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests import forked
from tests.goldens import LOGPROB_TOLERANCE, TEXT_GOLDENS, text_cases
from tests.llm_service.models.made import prompt_of
from tests.paths import MEDIA

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions

FLAGS = ["--dtype=float32", "--max-num-seqs=8", "--max-num-batched-tokens=100", f"--kv-cache-memory-bytes={64 << 20}"]
SIZES = [(name, tp) for name in TEXT_GOLDENS for tp in (1, 2, 4)]
SIZES += [("mimo-v2.5-pro-tiny", 8), ("minimax-m2-tiny", 8)]  # more ranks than KV heads


@pytest.fixture(scope="module")
def llm():
    with forked.starter() as start:
        yield start


def complete(server, prompts, count):
    """All at once, so that they share steps."""

    def one(prompt):
        extra = {"return_token_ids": True, "ignore_eos": True}
        return server.client.completions.create(
            model=server.model, prompt=prompt, max_tokens=count, temperature=0, logprobs=0, extra_body=extra
        )

    with ThreadPoolExecutor(len(prompts)) as threads:
        return list(threads.map(one, prompts))


@pytest.mark.parametrize(("name", "tp"), SIZES)
def test_goldens(reference, llm, name, tp):
    cases, _ = text_cases(reference / "golden" / name)
    with llm(reference / "golden" / name, *FLAGS, f"--tp={tp}") as server:
        responses = complete(server, [case["prompt"] for case in cases], 16)
    for case, response in zip(cases, responses, strict=True):
        assert response.prompt_token_ids == case["prompt_token_ids"]
        assert response.choices[0].token_ids == case["greedy_token_ids"]
        assert response.choices[0].logprobs.token_logprobs == pytest.approx(case["logprobs"], abs=LOGPROB_TOLERANCE)


@pytest.mark.parametrize(("name", "tp"), [("mimo-fused-fp8", 8), ("mimo-split-fp8", 4), ("m2", 4), ("text01", 4)])
def test_against_transformers(made, llm, name, tp):
    """Each size copies KV heads, and cuts chunks or FP8 blocks where the model has them."""
    model, prompts = made(name), [prompt_of(1), prompt_of(130)]
    with llm(model.folder, *FLAGS, f"--tp={tp}") as server:
        responses = complete(server, prompts, 6)
    for prompt, response in zip(prompts, responses, strict=True):
        model.check(prompt, response.choices[0].token_ids, response.choices[0].logprobs.token_logprobs)


def test_a_text_model_refuses_pictures_and_hears_speech(made, llm):
    """MiMo-V2.5-Pro's case: the architecture's name is that of a model with towers."""

    def ask(kind, file):
        url = "data:application/octet-stream;base64," + base64.b64encode((MEDIA / file).read_bytes()).decode()
        messages = [{"role": "user", "content": [{"type": f"{kind}_url", f"{kind}_url": {"url": url}}]}]
        extra = {"return_token_ids": True}
        return server.client.chat.completions.create(
            model=server.model, messages=messages, max_tokens=1, extra_body=extra
        )

    with llm(made("mimo-fused").folder, *FLAGS) as server:
        for kind, file in (("image", "card.png"), ("video", "clip.mp4")):
            with pytest.raises(openai.BadRequestError, match=rf"content\[0\]: this model takes no {kind}"):
                ask(kind, file)
        response = ask("audio", "speech.wav")
    (transcript,) = response.epd["transcripts"]
    assert "yellow train" in transcript.lower()
    assert transcript.encode() in bytes(token for token in response.prompt_token_ids if token < 256)
