"""Calls that a model wrote carelessly. None is lost or passed on as prose, streamed or not."""

import json

import pytest

from tests.llm_service.chat import test_answers
from tests.llm_service.chat.test_answers import SAMPLES, choose, read, tool

CITY = {"city": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [tool("weather", {"properties": CITY, "required": ["city"]}), tool("now", {"properties": {}})]
ARGUMENTS = {"city": "Oslo", "days": 3}
JSON = json.dumps(ARGUMENTS)
CALLS = {
    "mimo": "<tool_call>\n<function=weather>\n<parameter=city>Oslo</parameter>\n<parameter=days>3</parameter>\n"
    "</function>\n</tool_call>",
    "qwen3_5": "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n3\n"
    "</parameter>\n</function>\n</tool_call>",
    "minimax_m2": '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">Oslo</parameter>\n'
    '<parameter name="days">3</parameter>\n</invoke>\n</minimax:tool_call>',
    "kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>"
    f"{JSON}<|tool_call_end|><|tool_calls_section_end|>",
    "minimax_m1": f'<tool_calls>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_calls>',
    "qwen3_vl": f'<tool_call>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_call>',
}
# What may be left out of each, one at a time.
TAGS = {
    "mimo": ("<tool_call>", "</parameter>", "</function>", "</tool_call>"),
    "qwen3_5": ("<tool_call>", "</parameter>\n", "</function>", "</tool_call>"),
    "minimax_m2": ("<minimax:tool_call>", "</parameter>", "</invoke>", "</minimax:tool_call>"),
    "kimi": (
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>",
        "<|tool_call_argument_begin|>",
        "<|tool_call_end|>",
        "<|tool_calls_section_end|>",
    ),
    "minimax_m1": ("<tool_calls>", "</tool_calls>"),
    "qwen3_vl": ("<tool_call>", "</tool_call>"),
}

pytestmark = pytest.mark.parametrize("stream", [False, True])


def split(family, output, stream, finish_reason="stop"):
    """The reasoning, the content, and each call with its pieces joined."""
    form = choose(family, "<think>", tools=TOOLS, stream=stream)
    parts, reason = read(family, form, output, finish_reason)
    calls = {}
    for piece in parts.calls:
        calls.setdefault(piece.index, [piece.name, ""])[1] += piece.arguments
    assert reason == ("tool_calls" if calls and finish_reason == "stop" else finish_reason)
    return parts.reasoning, parts.content.strip(), [(name, json.loads(text)) for name, text in calls.values()]


@pytest.mark.parametrize("family", CALLS)
@pytest.mark.parametrize("shape", ["Hm.</think>{}", "Hm.\n{}", "Hm.\n{}\n</think>"])
def test_a_call_counts_wherever_the_reasoning_ends(family, shape, stream):
    assert split(family, shape.format(CALLS[family]), stream) == ("Hm.", "", [("weather", ARGUMENTS)])


@pytest.mark.parametrize(("family", "tag"), [(family, tag) for family, tags in TAGS.items() for tag in tags])
def test_any_one_tag_may_be_missing(family, tag, stream):
    pieces = CALLS[family].split(tag)
    for place in range(1, len(pieces)):
        call = tag.join(pieces[:place]) + tag.join(pieces[place:])
        assert split(family, f"Hm.</think>{call}", stream) == ("Hm.", "", [("weather", ARGUMENTS)])


@pytest.mark.parametrize(("family", "tag"), [(family, tag) for family, tags in TAGS.items() for tag in tags])
def test_any_one_tag_may_be_missing_from_two_calls_after_prose(family, tag, stream):
    begin, *_, end = TAGS[family]
    both = f"{CALLS[family]}\n{CALLS[family]}"
    if family in ("kimi", "minimax_m1", "minimax_m2"):  # which have them in one section
        both = both.replace(f"{end}\n{begin}", "")
    pieces = both.split(tag)
    for place in range(1, len(pieces)):
        calls = tag.join(pieces[:place]) + tag.join(pieces[place:])
        assert split(family, f"Hm.</think>Wait.\n{calls}", stream) == ("Hm.", "Wait.", [("weather", ARGUMENTS)] * 2)


@pytest.mark.parametrize("family", sorted(CALLS.keys() - {"kimi"}))
def test_a_mention_and_a_draft_that_was_dropped_stay_reasoning(family, stream):
    for reasoning in (f"No {TAGS[family][0]} is needed.", f"Maybe {CALLS[family]} but no."):
        assert split(family, f"{reasoning}</think>Cold.", stream) == (reasoning, "Cold.", [])


@pytest.mark.parametrize("family", sorted(CALLS.keys() - {"kimi"}))
def test_a_call_that_the_answer_repeats_is_made_once(family, stream):
    assert split(family, f"Hm.{CALLS[family]}</think>{CALLS[family]}", stream) == ("Hm.", "", [("weather", ARGUMENTS)])


@pytest.mark.parametrize("family", ["minimax_m1", "qwen3_vl"])
@pytest.mark.parametrize(
    "prose", ['{"name": "Ada", "arguments": {}}', '{"name": "weather"} is its name.', "{1, 2}", 'Use {"name": "now"}']
)
def test_json_in_an_answer_stays_prose(family, prose, stream):
    assert split(family, f"Hm.</think>{prose}", stream) == ("Hm.", prose, [])


@pytest.mark.parametrize("family", ["minimax_m1", "qwen3_vl"])
def test_bare_json_is_a_call_before_the_closing_tag_or_as_the_whole_answer(family, stream):
    _, line, end = CALLS[family].split("\n")
    assert split(family, f"</think>Wait.\n{line}\n{end}", stream) == ("", "Wait.", [("weather", ARGUMENTS)])
    assert split(family, f"</think>{line}\n{line}", stream) == ("", "", [("weather", ARGUMENTS)] * 2)
    assert split(family, f"</think>Send:\n{line}", stream) == ("", f"Send:\n{line}", [])


@pytest.mark.parametrize("call_id", ["call_8f2c61", "functions_weather_1", "weather:0", "functionsweather1"])
def test_kimi_may_copy_another_style_of_id(call_id, stream):
    call = CALLS["kimi"].replace("functions.weather:0", call_id)
    assert split("kimi", f"Hm.</think>{call}", stream) == ("Hm.", "", [("weather", ARGUMENTS)])


@pytest.mark.parametrize("family", SAMPLES)
def test_a_stream_gives_the_calls_of_a_whole_answer(family, stream):

    form = choose(family, tools=test_answers.TOOLS, stream=stream)
    parts, _ = read(family, form, SAMPLES[family][1])
    first = [piece.arguments for piece in parts.calls if piece.index == 0]
    assert json.loads("".join(first)) == test_answers.ARGUMENTS
    assert (len(first) > 5) == stream
    assert [piece.name for piece in parts.calls if piece.is_first] == ["trip", "now"]
