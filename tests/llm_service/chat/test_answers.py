"""Reasoning, calls and enforced formats. The sample texts are written from the publishers' descriptions."""

import json
import random
from datetime import date
from functools import cache
from typing import Literal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher
from pydantic import BaseModel, ConfigDict, Field

from llm_service.api.schema import parse
from llm_service.chat.answers import Forms
from llm_service.chat.choices import Choice
from llm_service.chat.request import ChatRequest
from llm_service.chat.splitter import Parts
from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from processors.layout import Prompt
from processors.text.tokenizer import load_tokenizer
from protocol.errors import RequestError
from protocol.generation import Output, Sampling
from tests.paths import KIMI, MIMO_CHECKPOINT


class Stop(BaseModel):
    model_config = ConfigDict(extra="forbid")
    hours: int = Field(ge=1, le=9)


class Trip(BaseModel):
    model_config = ConfigDict(extra="forbid")
    port: str = Field(max_length=12)
    unit: Literal["m", "ft", "1"]
    stops: list[Stop] = Field(max_length=2)
    code: str = Field("AB", pattern="^[A-Z]{2}$")
    day: date | None = None
    note: str | None = Field(None, max_length=6)
    fast: bool = False


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


TOOLS = [tool("trip", Trip.model_json_schema()), tool("now")]
ARGUMENTS = {"port": " 12\n)}", "unit": "1", "stops": [{"hours": 2}]}
JSON = json.dumps(ARGUMENTS)
# What ends the prompt, and then an answer that reasons "Hm." if it can, says "Wait." and calls both tools.
SAMPLES = {
    "mimo": (
        "assistant\n",
        "<think>Hm.</think>Wait.<tool_call>\n<function=trip>\n<parameter=port> 12\n)}</parameter>\n<parameter=unit>1"
        '</parameter>\n<parameter=stops>[{"hours": 2}]</parameter>\n</function>\n</tool_call>'
        "<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    "kimi": (
        "<think>",
        "Hm.</think>Wait.<|tool_calls_section_begin|><|tool_call_begin|>functions.trip:0<|tool_call_argument_begin|>"
        f"{JSON}<|tool_call_end|><|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{{}}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
    ),
    "minimax_m2": (
        "<think>\n",
        'Hm.\n</think>\n\nWait.\n<minimax:tool_call>\n<invoke name="trip">\n<parameter name="port"> 12\n)}</parameter>'
        '\n<parameter name="unit">1</parameter>\n<parameter name="stops">[{"hours": 2}]</parameter>\n</invoke>\n'
        '<invoke name="now">\n</invoke>\n</minimax:tool_call>',
    ),
    "minimax_text": (
        "assistant\n",
        f"Wait.\n<function_call>```typescript\nfunctions.trip({JSON})\n```"
        "<function_call>```typescript\nfunctions.now({})\n```",
    ),
    "minimax_m1": (
        "assistant\n",
        f'<think>\nHm.\n</think>\nWait.\n<tool_calls>\n{{"name": "trip", "arguments": {JSON}}}\n'
        '{"name": "now", "arguments": {}}\n</tool_calls>',
    ),
}
FAMILIES = pytest.mark.parametrize("family", SAMPLES)


@cache
def load(family):
    """Kimi's tags all have tokens. In the other vocabulary only the reasoning tags do."""
    tokenizer = load_tokenizer(Checkpoint(ModelOptions(str(KIMI if family == "kimi" else MIMO_CHECKPOINT))))
    return tokenizer, tokenizer.guidance(768)


def choose(family, ending=None, **fields):
    tokenizer = load(family)[0]
    body = parse(json.dumps({"messages": [{"role": "user", "content": ""}]} | fields).encode(), ChatRequest, 64)
    return Forms(family, family, tokenizer).choose(body, tokenizer.encode(ending or SAMPLES[family][0]))


def read(family, form, output, reason="stop", stops=()):
    tokenizer = load(family)[0]
    token_ids = tokenizer.encode(output) if isinstance(output, str) else output
    choice, parts = Choice(0, Prompt([0]), Sampling(1), list(stops), tokenizer, form.new_splitter()), Parts()
    for count, token_id in enumerate(token_ids, 1):
        delta = choice.advance(Output("r", [token_id], finish_reason=reason if count == len(token_ids) else None))
        parts.extend(delta.parts)
        assert delta.token_ids == [token_id]
        if delta.finish_reason:
            return parts, delta.finish_reason


def calls(parts):
    return [(call.name, json.loads(call.arguments)) for call in parts.calls]


def accepts(family, form, text):
    tokenizer, guidance = load(family)
    matcher = LLMatcher(guidance, form.grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(tokenizer.encode(text)) and matcher.is_accepting()


def wander(family, form, seed):
    """A random answer that the grammar allows, without its end token."""
    guidance, draws = load(family)[1], random.Random(seed)
    matcher, token_ids = LLMatcher(guidance, form.grammar, log_level=0), []
    while True:
        allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
        assert not matcher.is_error(), matcher.get_error()
        if (token_id := draws.choice(allowed)) in guidance.eos_tokens:
            return token_ids
        token_ids.append(token_id)
        matcher.consume_token(token_id)


@FAMILIES
def test_reasoning_content_and_calls_are_told_apart(family):
    parts, reason = read(family, choose(family, tools=TOOLS), SAMPLES[family][1])
    assert (parts.reasoning, parts.content, reason) == ("" if "text" in family else "Hm.", "Wait.", "tool_calls")
    assert calls(parts) == [("trip", ARGUMENTS), ("now", {})]
    assert [call.index for call in parts.calls] == [0, 1] and parts.calls[0].id != parts.calls[1].id


@FAMILIES
@given(data=st.data())
def test_the_cuts_make_no_difference(family, data):
    form, sample = choose(family, tools=TOOLS), SAMPLES[family][1]
    places = st.integers(0, len(sample))
    excerpt = st.builds(lambda start, end: sample[start:end], places, places)
    text = "".join(data.draw(st.lists(excerpt | st.sampled_from([sample, "\n", " ", "<"]), max_size=4)))
    for mark in form.new_splitter().marks.values():
        text = text.replace(mark[1:], mark)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))

    def split(pieces):
        splitter, parts = form.new_splitter(), Parts()
        for piece in pieces:
            splitter.feed(piece, parts)
        splitter.feed("", parts, final=True)
        return parts.reasoning, parts.content, calls(parts)

    assert split([text]) == split(text) == split(text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))


@FAMILIES
def test_an_unfinished_call_is_content(family):
    sample = SAMPLES[family][1]
    text = sample[: sample.index("hours")]
    parts, reason = read(family, choose(family, tools=TOOLS), text, "length")
    assert (parts.content, parts.calls, reason) == (text[text.index("Wait.") :], [], "length")


@FAMILIES
def test_tool_choice_none_and_one_call_at_a_time(family):
    sample = SAMPLES[family][1]
    parts, reason = read(family, choose(family, tools=TOOLS, tool_choice="none"), sample)
    assert (parts.content, parts.calls, reason) == (sample[sample.index("Wait.") :], [], "stop")
    parts, reason = read(family, choose(family, tools=TOOLS, parallel_tool_calls=False), sample, "length")
    assert (parts.content, calls(parts), reason) == ("Wait.", [("trip", ARGUMENTS)], "tool_calls")


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '"a" &amp; </function></parameter> b', '"a" &amp; </function></parameter> b'),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "\n12\n", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"$ref": "#/properties/x"}, "[1]", [1]),
        ({"type": {"malformed": []}, "enum": 3}, "1.5", 1.5),
    ],
)
def test_values_are_converted_by_their_schema(schema, text, value):
    form = choose("mimo", tools=[tool("f", {"properties": {"x": schema}})])
    parts, _ = read("mimo", form, f"<tool_call>\n<function=f>\n<parameter=x>{text}</parameter>\n</function>\n")
    assert (calls(parts), parts.content) == ([("f", {"x": value})], "")


def test_kimi_may_call_from_its_reasoning_and_by_number():
    earlier = [{"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "now"}}] * 3}]
    text = (
        f"Hm.<|tool_calls_section_begin|> <|tool_call_begin|> 3 <|tool_call_argument_begin|> {JSON} <|tool_call_end|>"
    )
    parts, _ = read("kimi", choose("kimi", tools=TOOLS, messages=earlier), text)
    assert (parts.reasoning, calls(parts), parts.calls[0].id) == ("Hm.", [("trip", ARGUMENTS)], "functions.trip:3")


def test_reasoning_is_known_by_its_tokens_and_the_prompts_end():
    assert read("mimo", choose("mimo"), [263, *b"a</think>b", 264, *b"c"])[0] == Parts("c", "a</think>b")
    assert read("mimo", choose("mimo", "<think></think>"), "<think>a")[0] == Parts("<think>a")
    assert read("mimo", choose("mimo", "</think>a<think>"), " a ", "length")[0] == Parts("", " a ")
    assert read("mimo", choose("mimo"), "<think>a</think>b", stops=["a</think>"]) == (Parts(), "stop")


@FAMILIES
def test_a_grammar_lets_the_model_write_as_it_was_trained_to(family):
    sample = SAMPLES[family][1]
    silent = sample.replace("Wait.\n", "").replace("Wait.", "")
    required = choose(family, tools=TOOLS, tool_choice="required")
    assert accepts(family, required, silent) and not accepts(family, required, sample)
    assert not accepts(family, choose(family, tools=TOOLS, tool_choice=tool("now")), silent)
    strict = choose(family, tools=[tool("trip", Trip.model_json_schema(), strict=True), tool("now")])
    assert accepts(family, strict, sample) and accepts(family, strict, sample[: sample.index("Wait.") + 5])
    assert not accepts(family, strict, sample.replace('"hours": 2', '"hours": 0'))
    either = choose(family, tools=TOOLS, response_format={"type": "json_object"})
    assert accepts(family, either, silent) and accepts(family, either, sample[: sample.index("Wait.")] + JSON)


@FAMILIES
def test_whatever_a_grammar_allows_is_read_as_valid(family):
    named = choose(family, tools=TOOLS, tool_choice=tool("trip"))
    shaped = choose(
        family, response_format={"type": "json_schema", "json_schema": {"schema": Trip.model_json_schema()}}
    )
    for seed in range(12):
        parts, reason = read(family, named, wander(family, named, seed))
        assert (parts.content, len(parts.calls), reason) == ("", 1, "tool_calls")
        Trip.model_validate_json(parts.calls[0].arguments, strict=True)
        Trip.model_validate_json(read(family, shaped, wander(family, shaped, seed))[0].content, strict=True)


@FAMILIES
def test_only_a_strict_tool_is_refused_for_a_keyword_that_cannot_be_enforced(family):
    schema = {"type": "object", "properties": {"x": {"type": "array", "uniqueItems": True}}}
    assert choose(family, tools=[tool("f", schema)], tool_choice="required").grammar
    with pytest.raises(RequestError, match=r'enforced: Unimplemented keys: \["uniqueItems"\]\.$'):
        choose(family, tools=[tool("f", schema, strict=True)])


STOP_TAG = {"begin": "<call=stop>", "end": "</call>"}
TRIGGERED = {
    "type": "triggered_tags",
    "triggers": ["<call="],
    "tags": [STOP_TAG | {"content": {"type": "json_schema", "json_schema": Stop.model_json_schema()}}],
}


@pytest.mark.parametrize(
    "tag",
    [{"structures": [STOP_TAG | {"schema": Stop.model_json_schema()}], "triggers": ["<call="]}, {"format": TRIGGERED}],
)
def test_a_structural_tag_holds_what_follows_a_trigger(tag):
    form = choose("mimo", "</think>", response_format={"type": "structural_tag"} | tag)
    text = 'Wait.<call=stop>{"hours": 2}</call> Done.'
    assert accepts("mimo", form, text) and accepts("mimo", form, "Wait.") and accepts("mimo", form, text * 2)
    assert not accepts("mimo", form, text.replace("2", "0")) and not accepts("mimo", form, text.replace("stop", "go"))


@pytest.mark.parametrize(
    ("tag", "cause"),
    [
        ({}, "either"),
        ({"format": TRIGGERED | {"at_least_one": True}}, "at_least_one"),
        ({"format": {"type": "sequence"}}, "sequence"),
    ],
)
def test_a_structural_tag_that_cannot_be_enforced_is_refused(tag, cause):
    with pytest.raises(RequestError, match=cause):
        choose("mimo", response_format={"type": "structural_tag"} | tag)
