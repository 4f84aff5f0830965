"""The Responses route, through the official client, whose types and stream accumulator are the judges."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from protocol.errors import Unavailable
from tests.llm_service.api.scripted import HANG, image, inline, kimi_call, prompt_of, tool

ROUTE = "/v1/responses"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"type": "function", "name": "weather", "parameters": SCHEMA}
ARGUMENTS = '{"city": "Tromsø"}'
ANSWER = f"Hm.</think>Wait.{kimi_call('weather', ARGUMENTS)}Done."


def ask(client, **fields):
    return client.responses.create(**{"model": "m", "input": "Hello"} | fields)


def outline(response):
    return [(item.type, getattr(item, "arguments", None) or item.content[0].text) for item in response.output]


def test_reasoning_text_and_calls_are_items_in_their_order(service, client):
    service.say(ANSWER)
    whole = Response.model_validate(ask(client, tools=[WEATHER]).to_dict())
    assert outline(whole) == [
        ("reasoning", "Hm."),
        ("message", "Wait."),
        ("function_call", ARGUMENTS),
        ("message", "Done."),
    ]
    assert (whole.status, whole.output[2].name) == ("completed", "weather")
    assert whole.usage.input_tokens == len(service.prompts[0].token_ids)
    assert whole.usage.output_tokens == len(service.tokenizer.encode(ANSWER))
    with client.responses.stream(model="m", input="Hello", tools=[WEATHER]) as stream:
        assert outline(stream.get_final_response()) == outline(whole)


def test_the_order_holds_when_all_tokens_come_at_once(service, client):
    service.say(ANSWER)
    stepwise = outline(ask(client, tools=[WEATHER]))
    last = service.steps[-1]
    last.token_ids = service.tokenizer.encode(ANSWER)
    service.play(last)
    assert outline(ask(client, tools=[WEATHER])) == stepwise


def test_every_event_has_its_type_and_number(service, http):
    service.say(ANSWER)
    text = http.post(ROUTE, json={"input": "Hello", "tools": [WEATHER], "stream": True}).text
    pairs = [block.split("\n") for block in text.strip().split("\n\n")]
    events = [TypeAdapter(ResponseStreamEvent).validate_json(data.removeprefix("data: ")) for _, data in pairs]
    assert [name for name, _ in pairs] == [f"event: {event.type}" for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")


def test_arguments_come_before_their_call_has_ended(service, client):
    service.say(ANSWER[: ANSWER.index("ø")], then=HANG)
    written = ""
    with ask(client, tools=[WEATHER], stream=True) as events:
        while written != '{"city": "Troms':
            event = next(events)
            written += event.delta if event.type == "response.function_call_arguments.delta" else ""
    assert service.released.acquire(timeout=30)


def test_the_token_limit_leaves_it_incomplete(service, client):
    service.say("Hm.</think>Wa", "length")
    response = ask(client, max_output_tokens=9)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output[-1].status, service.samplings[0].max_tokens) == ("incomplete", 9)


def test_a_json_answer_is_enforced_and_parsed(service, client):
    class Place(BaseModel):
        city: str

    service.say(ARGUMENTS)
    response = client.responses.parse(model="m", input="Where?", text_format=Place, reasoning={"effort": "none"})
    assert response.output_parsed == Place(city="Tromsø") and '"city"' in service.samplings[0].grammar


def test_its_own_output_as_history_gives_the_prompt_of_the_same_chat(service, http, client):
    service.say(ANSWER.removesuffix("Done."))
    output = ask(client, tools=[WEATHER]).to_dict()["output"]
    url = f"data:image/png;base64,{inline('twin_red.png')}"
    question = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "Here?"}]
    result = {"type": "function_call_output", "call_id": output[-1]["call_id"], "output": "Rain"}
    items = [{"role": "user", "content": question}, *output, result]
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [image(url), {"type": "text", "text": "Here?"}]},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Rain"},
    ]
    body = {"instructions": "Be brief.", "input": items, "tools": [WEATHER]}
    tools = [tool("weather", parameters=SCHEMA)]
    token_ids, spans = prompt_of(service, http, "/v1/chat/completions", messages=messages, tools=tools)
    assert spans and prompt_of(service, http, ROUTE, **body) == (token_ids, spans)
    assert client.responses.input_tokens.count(model="m", **body).input_tokens == len(token_ids)


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "keeps no responses"),
        ({"extra_body": {"previous_input_messages": [{}]}}, "previous_input_messages", "keeps no responses"),
        ({"background": True}, "background", "keeps no responses"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].type", "store set to false"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "runs no tools"),
        ({"tools": [WEATHER | {"name": "a b"}]}, "tools[0].name", "tools[0].name"),
        ({"top_logprobs": 2}, "top_logprobs", "/v1/chat/completions"),
        ({"reasoning": {"effort": "great"}}, "reasoning.effort", "great"),
        ({"input": "1 " * 512}, "input", "context"),
        (
            {"instructions": "a", "input": [{"role": "user", "content": [{"type": "input_image", "image_url": "a"}]}]},
            "input[0].content[0]",
            "input[0].content[0]",
        ),
    ],
)
def test_a_refusal_names_the_callers_own_field(service, client, fields, param, words):
    service.play()
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(client, **fields)
    assert refusal.value.param == param and words in refusal.value.body["message"]


def test_a_later_failure_ends_the_stream_as_failed(service, http):
    service.say("Hm.", then=Unavailable("It broke."))
    last = http.post(ROUTE, json={"input": "Hello", "stream": True}).text.rpartition("data: ")[2]
    event = TypeAdapter(ResponseStreamEvent).validate_python(json.loads(last))
    assert (event.type, event.response.error.message) == ("response.failed", "It broke.")
