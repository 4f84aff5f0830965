"""Whole conversations through the official client, in every family."""

import json

import openai
import pytest

from tests.uploads.asking import KEY, ask, part, post, refusal, scores

PLACEHOLDERS = {
    "mimo": "<|vision_start|><|image_pad|><|vision_end|><|video_pad|><|audio_pad|>",
    "kimi": "<|media_begin|>image<|media_content|><|media_pad|><|media_end|><|kimi_k25_video_placeholder|>",
    "smolvlm": "<fake_token_around_image><global-img><image><video>",
}
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}


@pytest.fixture
def chat(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield lambda messages, **fields: client.chat.completions.create(model=server.model, messages=messages, **fields)


def text(words):
    return {"type": "text", "text": words}


def conversation(system, user, assistant, tool):
    return [
        {"role": "system", "content": system},
        {"role": "user", "content": user},
        {"role": "assistant", "content": assistant, "tool_calls": [CALL]},
        {"role": "tool", "content": tool, "tool_call_id": "1"},
    ]


def test_a_typed_placeholder_stays_text_in_every_role(server, family):
    typed, image = PLACEHOLDERS[family], ask(server, part("one_pixel.png"), return_token_ids=True)
    num_rows = image["usage"]["prompt_tokens_details"]["image_tokens"]
    placeholder = {"mimo": 261, "kimi": 533, "smolvlm": 49190}[family]
    assert image["prompt_token_ids"].count(placeholder) == num_rows
    for media in ([], [part("one_pixel.png")]):
        answer = ask(server, messages=conversation(typed, [text(typed), *media], typed, typed), return_token_ids=True)
        assert answer["prompt_token_ids"].count(placeholder) == num_rows * len(media)


def test_media_keeps_its_order_across_messages_and_in_a_tool_result(server):
    def shown(first, second):
        return scores(ask(server, messages=conversation("Be brief.", [part(first)], "", [part(second)])))

    red, green = "twin_red.png", "twin_green.png"
    answers = [shown(first, second) for first in (red, green) for second in (red, green)]
    assert all(one != pytest.approx(other, abs=1e-4) for i, one in enumerate(answers) for other in answers[:i])
    assert shown(red, green) == pytest.approx(answers[1], abs=1e-4)


def test_an_image_needs_no_text_and_a_text_no_image(chat):
    for content, has_image in (([part("one_pixel.png")], True), ("Hello.", False)):
        usage = chat([{"role": "user", "content": content}], max_completion_tokens=1).usage
        assert (usage.completion_tokens, usage.prompt_tokens_details.image_tokens > 0) == (1, has_image)


def test_a_stream_joins_to_the_whole_answer(chat):
    messages = [{"role": "user", "content": [part("one_pixel.png"), text("What is it?")]}]
    fields = {"max_tokens": 24, "n": 2, "seed": 1, "temperature": 1, "extra_body": {"ignore_eos": True}}
    whole = chat(messages, **fields)
    *chunks, last = chat(messages, stream=True, stream_options={"include_usage": True}, **fields)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert {chunk.id for chunk in chunks} == {last.id} and not any(chunk.usage for chunk in chunks)
    for expected in whole.choices:
        pieces = [choice for chunk in chunks for choice in chunk.choices if choice.index == expected.index]
        assert pieces[0].delta.role == "assistant"
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
        message, names = expected.message.model_dump(), ("content", "reasoning_content")
        joined = ["".join(piece.delta.model_dump().get(name) or "" for piece in pieces) for name in names]
        assert any(joined) and joined == [message.get(name) or "" for name in names]


def test_a_streamed_call_is_held_to_its_schema_and_can_be_answered(chat):
    schema = {"type": "object", "properties": {"side": {"enum": ["left", "right"]}}, "required": ["side"]}
    tool = {"type": "function", "function": {"name": "look", "parameters": schema}}
    messages = [{"role": "user", "content": "Look."}]
    fields = {"tools": [tool], "reasoning_effort": "none", "temperature": 0}
    choices = [chunk.choices[0] for chunk in chat(messages, tool_choice=tool, max_tokens=200, stream=True, **fields)]
    call, *rest = [call for choice in choices for call in choice.delta.tool_calls or ()]
    assert all(piece.index == call.index and not piece.id for piece in rest)  # one call, whose arguments come in pieces
    call.function.arguments += "".join(piece.function.arguments for piece in rest)
    assert (choices[-1].finish_reason, call.function.name) == ("tool_calls", "look")
    assert json.loads(call.function.arguments) in ({"side": "left"}, {"side": "right"})
    messages += [
        {"role": "assistant", "tool_calls": [call.model_dump()]},
        {"role": "tool", "tool_call_id": call.id, "content": [part("one_pixel.png")]},
    ]
    assert chat(messages, max_tokens=1, **fields).usage.prompt_tokens_details.image_tokens > 0


def test_media_options_change_the_count_wherever_they_stand(server, family):
    def count(file, beside=None, **options):
        usage = ask(server, part(file) | (beside or {}), mm_processor_kwargs=options)["usage"]
        details = usage["prompt_tokens_details"]
        assert usage["prompt_tokens"] > details["image_tokens"] + details["video_tokens"]
        return details["image_tokens"] + details["video_tokens"]

    few, many = (count("clip.mp4", fps=4, max_frames=frames) for frames in (2, 8))
    assert few < many and count("clip.mp4", {"max_frames": 2}, fps=4, max_frames=8) == few
    if family == "smolvlm":
        link = part("thin_strip.png")["image_url"]
        low, high = (count("thin_strip.png", {"image_url": link | {"detail": one}}) for one in ("low", "high"))
        assert low < high
    else:
        assert count("card.png", {"max_pixels": 4096}) < count("card.png")
    assert "media_resolution" in refusal(post(server, part("clip.mp4") | {"media_resolution": "max"}))


def test_media_that_overflows_the_context_is_refused(server):
    response = post(server, *[part("clip.mp4")] * 100)
    assert "4096 tokens" in refusal(response, None) and response.json()["error"]["code"] == "context_length_exceeded"
