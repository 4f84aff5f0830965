"""The Messages routes, through Anthropic's client, whose types and stream accumulator are the judges."""

import anthropic
import pytest
from anthropic.types import Message

from protocol.errors import Overloaded, Unavailable
from tests.llm_service.api.scripted import HANG, HELLO, image, inline, kimi_call, prompt_of, tool

ROUTE = "/v1/messages"
CHAT = "/v1/chat/completions"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"name": "weather", "input_schema": SCHEMA}
ARGUMENTS = '{"city": "Tromsø"}'
ANSWER = f"Hm.</think>Wait.{kimi_call('weather', ARGUMENTS)}"
UNREACHED = AssertionError("The request was let through.")
QUESTION = {"model": "m", "messages": HELLO, "max_tokens": 99}


@pytest.fixture(scope="module")
def messages(http):
    return anthropic.Anthropic(base_url=str(http.base_url), api_key="secret", max_retries=0).messages


def test_thinking_text_and_calls_are_blocks_streamed_or_not(service, messages):
    service.say(ANSWER)
    whole = Message.model_validate(messages.create(**QUESTION, tools=[WEATHER]).to_dict())
    with messages.stream(**QUESTION, tools=[WEATHER]) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        thinking, text, call = message.content
        assert (thinking.thinking, text.text, call.name, call.input) == ("Hm.", "Wait.", "weather", {"city": "Tromsø"})
        assert thinking.signature and message.stop_reason == "tool_use"
        assert message.usage.input_tokens == len(service.prompts[0].token_ids)
        assert message.usage.output_tokens == len(service.tokenizer.encode(ANSWER))


@pytest.mark.parametrize("stream", [False, True])
def test_the_clients_tool_runner_keeps_its_history(service, http, stream):
    @anthropic.beta_tool
    def weather(city: str) -> str:
        return "Sleet"

    service.say(ANSWER)
    beta = anthropic.Anthropic(base_url=str(http.base_url), api_key="secret", max_retries=0).beta
    beta.messages.tool_runner(**QUESTION, tools=[weather], max_iterations=2, stream=stream).until_done()
    assert all(words in service.prompt_text() for words in ("Hello", "Hm.", "Tromsø", "Sleet"))


def test_a_billing_line_stays_out_of_the_prompt(service, http):
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=4f2a;", "Be brief.")]
    plain = prompt_of(service, http, ROUTE, **QUESTION, system="Be brief.")
    assert prompt_of(service, http, ROUTE, **QUESTION, system=system) == plain


def test_arguments_come_before_their_call_has_ended(service, messages):
    service.say(ANSWER[: ANSWER.index("ø")], then=HANG)
    written = ""
    with messages.create(**QUESTION, tools=[WEATHER], stream=True) as events:
        while written != '{"city": "Troms':
            written += getattr(getattr(next(events), "delta", None), "partial_json", "")
    assert service.released.acquire(timeout=30)


@pytest.mark.parametrize(
    ("stops", "finish_reason", "text", "stop_reason"),
    [
        ([], "stop", "One. Two", "end_turn"),
        ([], "length", "One. Two", "max_tokens"),
        ([". "], "stop", "One", "stop_sequence"),
    ],
)
def test_the_stop_reason(service, messages, stops, finish_reason, text, stop_reason):
    service.say("One. Two", finish_reason)
    message = messages.create(**QUESTION, stop_sequences=stops, thinking={"type": "disabled"})
    assert ([block.text for block in message.content], message.stop_reason) == ([text], stop_reason)
    assert message.stop_sequence == (stops[0] if stops else None)


def test_its_own_output_as_history_gives_the_prompt_of_the_same_chat(service, http, messages):
    service.say(ANSWER)
    blocks = messages.create(**QUESTION, tools=[WEATHER]).to_dict()["content"]
    data = inline("twin_red.png")
    picture = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    result = {"type": "tool_result", "tool_use_id": blocks[-1]["id"], "content": [picture]}
    body = {
        "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            *HELLO,
            {"role": "assistant", "content": blocks},
            {"role": "user", "content": [result, {"type": "text", "text": "Well?"}]},
        ],
        "tools": [WEATHER],
    }
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": {"city": "Tromsø"}}}
    chat = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [image(f"data:;base64,{data}")]},
        {"role": "user", "content": "Well?"},
    ]
    token_ids, spans = prompt_of(service, http, CHAT, messages=chat, tools=[tool("weather", parameters=SCHEMA)])
    assert spans and prompt_of(service, http, ROUTE, **body) == (token_ids, spans)
    assert messages.count_tokens(model="m", **body).input_tokens == len(token_ids)


def test_a_last_assistant_turn_is_continued(service, messages):
    service.say(" Oslo.")
    begun = [*HELLO, {"role": "assistant", "content": "It is"}]
    assert messages.create(**QUESTION | {"messages": begun}).content[0].text == " Oslo."
    assert service.prompt_text().endswith("It is")


def test_a_thinking_budget_and_a_forced_tool_reach_the_engine(service, messages):
    service.say("")
    messages.create(**QUESTION, thinking={"type": "enabled", "budget_tokens": 7})
    messages.create(**QUESTION, tools=[WEATHER], tool_choice={"type": "tool", "name": "weather"})
    thinking, forced = service.samplings
    assert (thinking.reasoning_budget.num_tokens, thinking.grammar) == (7, None)
    assert "functions.weather:" in forced.grammar


@pytest.mark.parametrize(
    ("fields", "step", "status", "kind", "words"),
    [
        ({"model": "other"}, UNREACHED, 404, "not_found_error", "'m'"),
        (
            {"tools": [{"type": "bash_20250124", "name": "bash"}]},
            UNREACHED,
            400,
            "invalid_request_error",
            "runs no tools",
        ),
        ({"tools": [WEATHER | {"name": "a b"}]}, UNREACHED, 400, "invalid_request_error", "tools[0].name"),
        ({"stop_sequences": ["a" * 2000]}, UNREACHED, 400, "invalid_request_error", "stop_sequences"),
        ({}, Overloaded("Full."), 429, "rate_limit_error", "Full."),
    ],
)
def test_errors_have_anthropics_shape(service, messages, fields, step, status, kind, words):
    service.play(step)
    with pytest.raises(anthropic.APIStatusError) as refusal:
        messages.create(**QUESTION | fields)
    body = refusal.value.body
    assert (refusal.value.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert words in body["error"]["message"] and refusal.value.request_id.startswith("msg_")


@pytest.mark.parametrize(("key", "status"), [("secret", 200), ("wrong", 401)])
def test_the_key_is_read_from_anthropics_header(service, http, key, status):
    service.say("")
    response = http.post(ROUTE, json=QUESTION, headers={"Authorization": "", "x-api-key": key})
    assert (response.status_code, "authentication_error" in response.text) == (status, status == 401)


def test_a_later_failure_is_an_error_event(service, messages):
    service.say("Hm.", then=Unavailable("It broke."))
    with pytest.raises(anthropic.APIStatusError, match="It broke"):
        list(messages.create(**QUESTION, stream=True))
