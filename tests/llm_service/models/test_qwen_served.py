"""The Qwen goldens over HTTP, with their work cut between ranks and stages."""

import base64
import json

import pytest
from tokenizers import Tokenizer

from tests import forked, goldens, servers
from tests.paths import DATA
from tests.test_goldens import EXACT, SMALL, ask, ask_together, total

FLAGS = [EXACT, *SMALL, f"--kv-cache-memory-bytes={64 << 20}"]
ARGUMENTS = {"port": {"enum": ["Oslo", "12"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}}
SCHEMA = {"type": "object", "properties": ARGUMENTS, "required": list(ARGUMENTS), "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "tides", "parameters": SCHEMA, "strict": True}}]
JSON_CALL = '<tool_call>\n{{"name": "tides", "arguments": {{"port": "{port}", "days": {days}}}}}\n</tool_call>'
TAGGED_CALL = "<function=tides>\n<parameter=port>\n{port}\n</parameter>\n<parameter=days>\n{days}\n</parameter>\n"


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


@pytest.mark.parametrize("name", goldens.QWEN_GOLDENS)
def test_reasoning_calls_and_a_videos_sound(reference, llm, name):
    with llm(reference / "golden" / name, EXACT) as server:

        def chat(messages, *, thinks=False, **fields):
            extra = {"chat_template_kwargs": {"enable_thinking": thinks}, "return_token_ids": True}
            fields = {"max_tokens": 6, "temperature": 0, "extra_body": extra} | fields
            return server.client.chat.completions.create(model=server.model, messages=messages, **fields)

        question = [{"role": "user", "content": "When is high tide?"}]
        for thinks in (False, True):
            message = chat(question, thinks=thinks).choices[0].message
            has_reasoning = thinks and name == "qwen3.5-tiny"
            assert bool(message.model_extra.get("reasoning_content")) == has_reasoning != bool(message.content)

        forced = {"type": "function", "function": {"name": "tides"}}
        message = chat(question, tools=TOOLS, tool_choice=forced, max_tokens=300).choices[0].message
        (call,) = message.tool_calls
        arguments = json.loads(call.function.arguments)
        assert arguments["port"] in ("Oslo", "12") and arguments["days"] in range(1, 10)
        result = {"role": "tool", "tool_call_id": call.id, "content": "At noon."}
        token_ids = chat([*question, message.model_dump(exclude_none=True), result], tools=TOOLS).prompt_token_ids
        prompt = Tokenizer.from_file(str(reference / "golden" / name / "tokenizer.json")).decode(token_ids, False)
        assert (TAGGED_CALL if name == "qwen3.5-tiny" else JSON_CALL).format(**arguments) in prompt
        assert "<tools>\n{" in prompt and "user\n<tool_response>\nAt noon.\n</tool_response><|im_end|>" in prompt

        url = (
            "data:video/webm;base64," + base64.b64encode((DATA / "media/browser_recording.webm").read_bytes()).decode()
        )
        (note,) = chat([{"role": "user", "content": [{"type": "video_url", "video_url": {"url": url}}]}]).epd["notes"]
        assert "sound was not used" in note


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
