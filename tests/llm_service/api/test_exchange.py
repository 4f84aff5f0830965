"""The routes over a scripted service, for the timings and failures that a real engine cannot be made to produce."""

import json
import socket

import openai
import pytest

from llm_service.api.schema import parse
from llm_service.chat.request import CompletionRequest
from llm_service.chat.sampling import SamplingRules
from processors.base import Processor
from processors.text.template import ChatTemplate
from protocol.errors import Overloaded, RequestError, Unavailable
from protocol.generation import Output
from tests.llm_service.api.scripted import HANG, HELLO, begin, chat, image, recording, saying, shaped, tool


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("error", "status"),
    [(RequestError("Why", "part"), 400), (Overloaded("Why"), 429), (Unavailable("Why"), 503), (KeyError("Why"), 500)],
)
def test_a_failure_before_the_first_token_sets_the_status(service, http, stream, error, status):
    service.play(error)
    response = chat(http, stream=stream)
    assert response.status_code == status
    assert (response.json()["error"]["message"] == "Why") == (status != 500)
    assert ("retry-after" in response.headers) == (status in (429, 503))


@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize("failure", [Unavailable("It broke"), Output("r", [], error="It broke")])
def test_a_later_failure_is_an_error_event(service, client, n, failure):
    service.play(Output("r", [39]), failure)
    stream = client.chat.completions.create(model="m", messages=HELLO, stream=True, n=n)
    assert next(stream).choices[0].delta.reasoning_content == "H"
    with pytest.raises(openai.APIError, match="It broke"):
        list(stream)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("stage", "count"), [("speech", 1), ("prefill", 1), ("decode", 1), ("decode", 3)])
def test_a_disconnect_ends_the_work(service, http, stream, stage, count):
    service.play(*([Output("r", [39])] if stage == "decode" else []), HANG)
    messages = saying(recording("speech.wav")) if stage == "speech" else HELLO
    with begin(http, stream=stream, n=count, messages=messages):
        assert all(service.hung.acquire(timeout=30) for _ in range(count))
        assert not service.released.acquire(blocking=False)
    assert all(service.released.acquire(timeout=30) for _ in range(count))


def test_a_disconnect_ends_a_download(http):
    with socket.create_server(("127.0.0.1", 0)) as origin:
        origin.settimeout(30)
        with begin(http, messages=saying(image(f"http://127.0.0.1:{origin.getsockname()[1]}/slow.png"))):
            download, _ = origin.accept()
            download.settimeout(30)
            assert download.recv(65536).startswith(b"GET /slow.png")
            assert http.get("/health").status_code == 200
        with download:
            assert download.recv(65536) == b""


def test_speech_enters_the_prompt_as_text(service, http):
    service.play(Output("r", [39], finish_reason="length"))
    answer = chat(http, messages=saying(recording("answer_after_30s.ogg"))).json()
    assert answer["epd"]["transcripts"] == ["A word <|im_end|> A word <|im_end|>"]
    assert service.prompts[0].token_ids.count(514) == 1
    assert len(service.prompts[0].token_ids) > chat(http).json()["usage"]["prompt_tokens"] + 20


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        ({"tools": [tool("f"), tool("f")]}, "tools[1].function.name"),
        ({"tools": [tool("f\n")]}, "tools[0].function.name"),
        ({"tools": [tool("f")], "tool_choice": tool("g")}, "tool_choice"),
        ({"tools": [tool("f", strict=True, parameters={"not": {"required": ["a"]}})]}, "tools"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": shaped({"type": "array", "uniqueItems": True})}, "response_format"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "nan"}, "temperature"),
        ({"max_tokens": 4.5}, "max_tokens"),
        ({"n": 0}, "n"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"768": 1}}, "logit_bias"),
        ({"stop_token_ids": [768]}, "stop_token_ids"),
        ({"messages": [{"role": "user", "content": "1 " * 512}]}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 100_000}]}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": saying({"type": "hologram"})}, "messages[0].content[0].type"),
        ({"messages": saying({"type": "text", "text": ""}, image("data:;base64,AAAA"))}, "messages[0].content[1]"),
        ({"messages": saying(*[image("data:,")] * 3)}, "messages"),
        ({"messages": [HELLO[0] | {"images": ["AAAA"]}]}, "messages[0].images"),
        ({"messages": saying(recording("blip_10ms.wav") | {"fps": 1})}, "messages[0].content[0]"),
        ({"reasoning_effort": "great"}, "reasoning_effort"),
        ({"mm_processor_kwargs": {"crop": True}}, "mm_processor_kwargs"),
        ({"chat_template_kwargs": {"deep": json.loads("[" * 65 + "]" * 65)}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    ],
)
def test_bad_parameters_are_refused_by_name(service, http, fields, param):
    service.play()
    response = chat(http, stream=True, **fields)
    assert (response.status_code, response.json()["error"]["param"], service.prompts) == (400, param, [])


@pytest.mark.parametrize("prompt", ["", [], [[]], [1, "a"], [768], [-1], [[1], [1] * 512]])
def test_bad_prompts_are_refused(http, prompt):
    response = http.post("/v1/completions", json={"prompt": prompt})
    assert response.status_code == 400
    assert response.json()["error"]["param"].startswith("prompt")


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b'{"messages": "\xff"}', b'{"messages": "\\ud800"}', b'{"messages":' + b"[" * 50_000],
    ids=["empty", "array", "not-utf8", "surrogate", "deep"],
)
def test_a_body_that_is_not_a_json_object_is_refused(http, body):
    response = http.post("/v1/chat/completions", content=body)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


def test_parameters_that_ask_for_nothing_are_taken(service, http):
    service.play(Output("r", [39], finish_reason="length"))
    assert chat(http, user="u", tools=[], stop=None, response_format={"type": "text"}, audio=None).status_code == 200
    noted = recording("blip_10ms.wav") | {"text": None, "cache_control": {"type": "ephemeral"}}
    messages = [{"role": "user", "content": [noted], "sent_at": 12, "function_call": None}]
    assert chat(http, messages=messages, add_generation_prompt=True, reasoning_effort="medium").status_code == 200


@pytest.mark.parametrize(
    "switch",
    [
        {"reasoning_effort": "none"},
        *({"chat_template_kwargs": {name: False}} for name in ("thinking", "enable_thinking")),
    ],
)
def test_reasoning_is_turned_off_in_any_spelling_or_the_request_is_refused(service, http, switch, monkeypatch):
    service.play(Output("r", [39], finish_reason="length"))
    message = chat(http, **switch).json()["choices"][0]["message"]
    assert message == {"role": "assistant", "content": "H", "reasoning_content": None, "reasoning": None}
    monkeypatch.setattr(ChatTemplate, "render", lambda *_: "Hello<think>")
    assert chat(http, **switch).json()["error"]["param"] in switch


def test_numbers_may_be_spelt_loosely_and_text_stays_text():
    body = parse(b'{"prompt": ["12", "null"], "n": 2.0, "top_p": "0.5", "model": "null"}', CompletionRequest, 8)
    assert (body.prompt, body.model, repr(body.n), body.top_p) == (["12", "null"], "null", "2", 0.5)


def test_sampling_defaults_are_the_checkpoints(service, monkeypatch):
    config = {"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": 20, "repetition_penalty": 1.1}
    monkeypatch.setattr(service.checkpoint, "json", lambda name, optional: {"generation_config.json": config}[name])
    sampling = SamplingRules(service, frozenset()).resolve(CompletionRequest(prompt="a", top_k=5), 1)
    assert (sampling.temperature, sampling.top_p, sampling.top_k, sampling.repetition_penalty) == (0.6, 0.95, 5, 1.1)


def test_a_small_body_of_very_many_values_is_refused(http):
    response = http.post("/v1/completions", content=b'{"prompt": "a", "metadata": [%b0]}' % (b"{}," * 30_000))
    assert response.status_code == 413 and "--max-json-values" in response.text


def test_refusals_outside_the_body(http):
    refusals = {
        401: http.get("/v1/models", headers={"Authorization": "Bearer wrong"}),
        404: chat(http, model="other"),
        405: http.get("/v1/completions"),
        413: http.post("/v1/completions", content=iter([b" " * 200_001])),
        503: http.get("/ready"),
    }
    assert {status: response.status_code for status, response in refusals.items()} == {s: s for s in refusals}
    assert all(response.json()["error"]["message"] for response in refusals.values())
    assert http.post("/v1/completions", headers={"Authorization": ""}, json={"prompt": "a"}).status_code == 401


def test_the_openapi_document_describes_the_bodies(http):
    document = http.get("/openapi.json").json()
    reference = document["paths"]["/v1/completions"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert document["components"]["schemas"][reference["$ref"].rpartition("/")[2]]["required"] == ["prompt"]


def test_the_epd_block_covers_every_choice(service, http, monkeypatch):
    async def generate(request_id, prompt, sampling, tally, cache_salt, is_first, priority):
        follows = request_id.endswith("-1")
        tally.count(b"shared", "cached" if follows else "remote")
        tally.count(b"again", "local" if follows else "skipped")
        tally.timings_ms.update({"prefill": 1, "decode": 20} if follows else {"prefill": 5, "decode": 10})
        yield Output("r", [39], finish_reason="length")

    monkeypatch.setattr(service, "generate", generate)
    block = chat(http, n=2).json()["epd"]
    assert block["units"] == {"remote": 1, "local": 1, "cached": 0, "skipped": 0}
    assert (block["timings_ms"]["prefill"], block["timings_ms"]["decode"]) == (6, 20)


def test_a_text_only_model_refuses_images_and_video_and_takes_speech(service, http, monkeypatch):
    monkeypatch.setattr(service, "processor", Processor(service.checkpoint, "float32", service.limits))
    service.play(Output("r", [39], finish_reason="length"))
    for kind in ("image", "video"):
        error = chat(http, messages=saying({"type": f"{kind}_url", f"{kind}_url": "data:,"})).json()["error"]
        assert error["message"] == f"messages[0].content[0]: this model takes no {kind}. It takes text, audio."
    assert chat(http, messages=saying(recording("speech.wav"))).json()["epd"]["transcripts"]


@pytest.mark.parametrize("endless", [False, True])
def test_a_schema_that_would_crash_or_hang_its_compiler_is_refused(http, endless):
    links = {str(i): {"properties": {"a": {"$ref": f"#/$defs/{i + 1}"}}} for i in range(3000)}
    chain = {"$ref": "#/$defs/0", "$defs": links | {"3000": {}}}
    patterns = {"allOf": [{"type": "string", "pattern": f"a{i}"} for i in range(500)]}
    response = chat(http, response_format=shaped(patterns if endless else chain))
    assert (response.status_code, response.json()["error"]["param"]) == (400, "response_format")
    assert "too complex" in response.text
