"""Other servers' fields and other providers' histories: each must act as its plain equivalent does."""

import json

import pytest

from llm_service.api.options import ApiOptions
from llm_service.api.schema import read_request
from llm_service.chat.request import ChatRequest
from tests.llm_service.api.scripted import HANG, HELLO, chat, image, inline, kimi_call, prompt_of, serving, tool

CHAT = "/v1/chat/completions"
NO_THINKING = {"reasoning_effort": "none"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
CLIP = {"type": "video_url", "video_url": {"url": "data:,a"}}
TOOLS = [tool("weather", parameters=SCHEMA)]


def held(**shape):
    return {"structured_outputs": shape}


def called(arguments='{"city": "Oslo"}', call_id="a", result="Rain", **turn):
    call = {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": arguments}}
    answer = {"role": "tool", "tool_call_id": call_id, "content": result}
    return [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call]} | turn, answer]


def text(words, kind="text"):
    return {"type": kind, "text": words}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"thinking": {"type": "disabled"}}, NO_THINKING),
        ({"reasoning": {"enabled": False}}, NO_THINKING),
        ({"reasoning": {"enable": False}}, NO_THINKING),
        ({"reasoning": {"reasoning_effort": "none"}}, NO_THINKING),
        ({"enable_thinking": False}, NO_THINKING),
        ({"thinking": {"type": "enabled", "budget_tokens": 5}}, {"thinking_token_budget": 5}),
        ({"thinking_budget": 5}, {"thinking_token_budget": 5}),
        ({"max_new_tokens": 9, "min_new_tokens": 2}, {"max_tokens": 9, "min_tokens": 2}),
        ({"regex": "a+"}, held(regex="a+")),
        ({"guided_choice": ["a", "b"]}, held(choice=["a", "b"])),
        ({"ebnf": 'root ::= "a"'}, held(grammar='root ::= "a"')),
        (
            held(json=json.dumps(SCHEMA)),
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        ),
        (held(regex="a+", json=None, whitespace_pattern=None, disable_any_whitespace=False), held(regex="a+")),
    ],
    ids=str,
)
def test_another_spelling_does_the_same(service, http, theirs, ours):
    service.say("")
    for fields in (theirs, ours, {}):
        assert chat(http, seed=1, **fields).status_code == 200
    first, second, plain = zip(service.prompts, service.samplings, strict=True)
    assert first == second != plain


def processing(**kwargs):
    return {"mm_processor_kwargs": kwargs}


def showing(part):
    return {"messages": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (processing(fps=[1.5, 1.5], device="cuda"), processing(fps=1.5)),
        (processing(fps=[]), {}),
        (processing(videos_kwargs={"num_frames": 4}), processing(num_frames=4)),
        (
            processing(size={"longest_edge": 900}, videos_kwargs={"size": {"shortest_edge": 64}, "fps": 1}),
            processing(image_areas=[None, 900], video_areas=[64, None], fps=1),
        ),
        ({"preserve_thinking": True}, {"chat_template_kwargs": {"preserve_thinking": True}}),
        (
            {"thinking": {"type": "adaptive", "keep": "all"}},
            {"chat_template_kwargs": {"preserve_thinking": True}},
        ),
        (showing(CLIP | {"fps": 2, "media_resolution": "default"}), showing(CLIP | {"fps": 2})),
        (
            {"messages": [*HELLO, {"role": "model", "content": "Hi"}, *HELLO]},
            {"messages": [*HELLO, {"role": "assistant", "content": "Hi"}, *HELLO]},
        ),
        (showing({"video_url": CLIP["video_url"]}), showing(CLIP)),
    ],
)
def test_a_model_cards_spelling_is_read_as_ours(theirs, ours):
    first, second = (read_request({"messages": HELLO} | one, ChatRequest, is_strict=True) for one in (theirs, ours))
    assert first == second


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        (processing(fps=[1, 2]), "each part its own fps"),
        (showing(image(f"data:;base64,{inline('twin_red.png')}")) | processing(size={"longest_edge": 9}), "max_pixels"),
        (processing(total_pixels=4096), "max_pixels"),
        (processing(size={"shortest_edge": 9, "longest_edge": 8}), "above"),
        (showing(CLIP | {"media_resolution": "max"}), "media_resolution"),
    ],
)
def test_a_media_option_that_we_lack_is_refused(http, fields, advice):
    assert advice in chat(http, **fields).json()["error"]["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"use_beam_search": True},
        {"logits_processors": ["a.b"]},
        {"custom_logit_processor": "a"},
        {"lora_path": "a"},
        {"sampling_params": {"temperature": 0}},
        {"session_params": {"id": "a"}},
        {"stop_regex": "a"},
        {"chat_template": "a"},
        {"prompt": "a"},
        held(regex="a", disable_any_whitespace=True),
    ],
    ids=str,
)
def test_a_known_field_that_cannot_be_honoured_is_refused(http, fields):
    response = chat(http, **fields)
    assert response.status_code == 400 and response.json()["error"]["param"] in fields


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, {"messages": HELLO}),
        ("/v1/completions", {"prompt": "a"}),
        ("/v1/responses", {"input": "a"}),
        ("/v1/messages", {"messages": HELLO}),
    ],
)
def test_an_unknown_field_is_listed_or_under_the_flag_refused(service, http, route, body):
    service.say("")
    assert http.post(route, json=body | {"colour": 1, "user": "a"}).json()["epd"]["ignored"] == ["colour"]
    assert '"ignored":["colour"]' in http.post(route, json=body | {"colour": 1, "stream": True}).text
    with serving(type(service)(), ApiOptions(strict_requests=True)) as strict:
        refusal = strict.post(route, json=body | {"colour": 1})
    assert refusal.status_code == 400 and "colour" in refusal.json()["error"]["message"]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (called(None), called("{}")),
        (called("null"), called("")),
        (called(call_id=None), called()),
        (called(call_id="toolu_01"), called()),
        (called(result={"sky": "rain"}), called(result='{"sky": "rain"}')),
        (called(result=None), called(result="")),
        (called(result=[{"type": "rain"}]), called(result='[{"type": "rain"}]')),
        (called(call_id=1), called()),
        (called(tool_calls=[called()[1]["tool_calls"][0] | {"type": ""}]), called()),
        (called(content=[text("Wait."), {"type": "tool_use", "id": "a", "name": "weather"}]), called(content="Wait.")),
        (called(result=[text("Rain", "input_text")]), called()),
        (called(content=[{"type": "thinking", "thinking": "Hm.", "signature": "a"}]), called(reasoning_content="Hm.")),
        (called(reasoning_details=[text("Hm.", "reasoning.text")]), called(reasoning="Hm.")),
        (called(thinking_blocks=[{"type": "redacted_thinking", "data": "a"}]), called()),
        (called(refusal="No."), called(content="No.")),
        (called(content=[{"type": "refusal", "refusal": "No."}]), called(content="No.")),
        (called(content=[text("Yes.", "output_text") | {"annotations": []}]), called(content="Yes.")),
        (called(tool_calls=None, function_call={"name": "weather", "arguments": "{}"}, call_id=None), called("{}")),
        ([{"role": "user", "content": "Good \ud83d"}], [{"role": "user", "content": "Good \ufffd"}]),
    ],
)
def test_another_providers_history_gives_the_plain_ones_prompt(service, http, theirs, ours):
    plain = prompt_of(service, http, CHAT, messages=ours, tools=TOOLS)
    assert http.post(CHAT, content=json.dumps({"messages": theirs, "tools": TOOLS})).status_code == 200
    assert service.prompts[-1].token_ids == plain[0]


def test_a_call_that_was_cut_off_stays_in_the_history(service, http):
    prompt_of(service, http, CHAT, messages=called('{"city": "Os'), tools=TOOLS)
    before, _, after = service.prompt_text().partition("Os")
    assert "functions.weather:0" in before and "Rain" in after


@pytest.mark.parametrize("fields", [{"partial": True}, {"prefix": True}])
def test_a_partial_turn_is_continued(service, http, fields):
    service.say("lo.")
    answer = chat(http, messages=[*HELLO, {"role": "assistant", "content": "Os"} | fields]).json()
    assert service.prompt_text().endswith("Os") and answer["choices"][0]["message"]["content"] == "lo."


def test_reasoning_has_both_names_in_every_message_and_delta(service, client):
    service.say("Hm.</think>Yes.")
    message = client.chat.completions.create(model="m", messages=HELLO).choices[0].message
    assert (message.reasoning, message.reasoning_content, message.content) == ("Hm.", "Hm.", "Yes.")
    deltas = [
        chunk.choices[0].delta for chunk in client.chat.completions.create(model="m", messages=HELLO, stream=True)
    ]
    assert all(delta.reasoning == delta.reasoning_content for delta in deltas)
    assert "".join(delta.reasoning or "" for delta in deltas) == "Hm."


@pytest.mark.parametrize(
    ("fields", "content"), [({"include_reasoning": False}, "Yes."), ({"separate_reasoning": False}, "Hm.</think>Yes.")]
)
def test_reasoning_can_be_hidden_or_left_in_the_content(service, http, fields, content):
    service.say("Hm.</think>Yes.")
    message = chat(http, **fields).json()["choices"][0]["message"]
    assert (message["content"], message["reasoning"]) == (content, None)


def test_arguments_stream_as_they_are_written(service, client):
    answer = "</think>" + kimi_call("weather", '{"city": "Oslo"}')
    service.say(answer)
    with client.chat.completions.stream(model="m", messages=HELLO, tools=TOOLS) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("weather", '{"city": "Oslo"}')
    service.say(answer[: answer.index("lo")], then=HANG)
    written = ""
    with client.chat.completions.create(model="m", messages=HELLO, tools=TOOLS, stream=True) as chunks:
        while written != '{"city": "Os':
            written += "".join(call.function.arguments for call in next(chunks).choices[0].delta.tool_calls or ())
    assert service.released.acquire(timeout=30)


def test_tokenize_gives_the_prompt_even_past_the_context_and_detokenize_its_text(service, http):
    token_ids, _ = prompt_of(service, http, CHAT, messages=HELLO, tools=TOOLS)
    assert http.post("/tokenize", json={"messages": HELLO, "tools": TOOLS}).json()["tokens"] == token_ids
    words = "Grüße, 世界!\n" * 100
    counted = http.post("/tokenize", json={"prompt": words, "return_token_strs": True}).json()
    assert counted["count"] == len(counted["tokens"]) == len(counted["token_strs"]) > counted["max_model_len"]
    assert http.post("/detokenize", json={"tokens": counted["tokens"]}).json()["prompt"] == words
    assert http.post("/detokenize", json={"tokens": [768]}).json()["error"]["param"] == "tokens"


def test_a_router_gets_the_tokens_of_the_body_that_it_will_forward(service, http):
    body = {"messages": HELLO, "tools": TOOLS, "stream": True, "session_params": {"session_id": "a"}}
    assert http.post(f"{CHAT}/render", json=body).json()["token_ids"] == prompt_of(service, http, CHAT, **body)[0]
    rendered = http.post("/v1/completions/render", json={"prompt": ["Hello", [1, 2]]}).json()
    assert rendered == [{"token_ids": service.tokenizer.encode("Hello")}, {"token_ids": [1, 2]}]


@pytest.mark.parametrize(("side", "kept"), [("left", [4, 5]), ("right", [1, 2])])
def test_a_prompt_is_truncated_only_when_asked(service, http, side, kept):
    fields = {"prompt": [1, 2, 3, 4, 5], "truncate_prompt_tokens": 2, "truncation_side": side}
    assert prompt_of(service, http, "/v1/completions", **fields)[0] == kept
