"""The official client against a real server. The tiny MiMo's token ids are bytes."""

import base64
import json
import re

import httpx
import openai
import pytest

from tests.paths import MEDIA, MIMO

CASES = json.loads((MIMO / "cases.json").read_text())["cases"]
CASE = next(case for case in CASES if not case["media"])
PROMPT, GREEDY, TEXT = CASE["prompt_token_ids"], CASE["greedy_token_ids"], CASE["greedy_text"]
END_OF_TURN, THINK, END_THINK = 258, 263, 264

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions


def chat(server, extra=None, **arguments):
    arguments = CASE["request"] | {"model": server.model, "logprobs": False} | arguments
    extra = {"return_token_ids": True, "chat_template_kwargs": arguments.pop("chat_template_kwargs", {})} | (
        extra or {}
    )
    return server.client.chat.completions.create(**arguments, extra_body=extra)


def complete(server, prompt, **arguments):
    return server.client.completions.create(model=server.model, prompt=prompt, **arguments)


def inline(path):
    return base64.b64encode(path.read_bytes()).decode()


def test_chat_gives_the_golden_text_and_logprobs(server):
    answer = chat(server, logprobs=True, top_logprobs=3, temperature=None)  # this checkpoint's default is greedy
    (choice,) = answer.choices
    assert (choice.message.content, choice.token_ids, choice.finish_reason) == (TEXT, GREEDY, "length")
    assert answer.prompt_token_ids == PROMPT
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(PROMPT), len(GREEDY))
    entries = choice.logprobs.content
    assert [entry.logprob for entry in entries] == pytest.approx(CASE["greedy_logprobs"], abs=1e-3)
    assert [entry.bytes for entry in entries] == [[token_id] for token_id in GREEDY]
    assert all(len(entry.top_logprobs) == 3 and entry.top_logprobs[0].token == entry.token for entry in entries)


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_stream_has_the_usual_shape(server, include_usage):
    chunks = list(chat(server, stream=True, stream_options={"include_usage": include_usage}))
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert len({chunk.id for chunk in chunks}) == 1
    assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * (len(choices) - 1)
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["length"]
    assert "".join(choice.delta.content for choice in choices) == TEXT
    assert [token_id for choice in choices for token_id in choice.token_ids] == GREEDY
    assert (chunks[-1].choices == []) == (chunks[-1].usage is not None) == include_usage
    assert chunks[-1].epd["timings_ms"]["decode"] > 0


def test_stop_strings_and_stop_tokens(server):
    stop = TEXT[3:5]
    num_stopped = server.metric("epd_requests_total", outcome="stop")
    choice = chat(server, stop=["never", stop], max_tokens=None, max_completion_tokens=50).choices[0]
    assert server.metric("epd_requests_total", outcome="stop") == num_stopped + 1
    assert (choice.message.content, choice.finish_reason) == (TEXT[: TEXT.index(stop)], "stop")
    ended = chat(server, logit_bias={END_OF_TURN: 100}, logprobs=True).choices[0]
    assert (ended.message.content, ended.token_ids, ended.finish_reason) == ("", [END_OF_TURN], "stop")
    assert [entry.token for entry in ended.logprobs.content] == ["<|im_end|>"]
    ignored = chat(server, {"ignore_eos": True}, logit_bias={END_OF_TURN: 100}).choices[0]
    assert (ignored.token_ids, ignored.finish_reason) == ([END_OF_TURN] * len(GREEDY), "length")


def test_seeded_choices_differ_and_repeat(server):
    first, again, other = (chat(server, {"ignore_eos": True}, n=3, temperature=1, seed=seed) for seed in (-7, -7, 8))
    drawn = [[choice.token_ids for choice in answer.choices] for answer in (first, again, other)]
    assert drawn[0] == drawn[1] != drawn[2]
    assert len(set(map(tuple, drawn[0]))) == 3
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (len(PROMPT), 3 * len(GREEDY))


@pytest.mark.parametrize("extra", [{"top_k": 1}, {"top_p": 1e-4}, {"top_p": 0}, {"min_p": 1}])
def test_a_filter_that_leaves_one_token_is_greedy(server, extra):
    assert chat(server, extra, temperature=2).choices[0].token_ids == GREEDY


@pytest.mark.parametrize("extra", [{"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 5}])
def test_penalties_reduce_repeats(server, extra):
    plain, penalised = (chat(server, {"ignore_eos": True} | more, max_tokens=24).choices[0] for more in ({}, extra))
    assert len(set(penalised.token_ids)) > len(set(plain.token_ids))


def test_completions_take_text_ids_and_lists(server):
    for prompt, count in [(CASE["prompt_text"], 1), (PROMPT, 1), ([PROMPT, PROMPT], 2), ([CASE["prompt_text"]] * 2, 2)]:
        answer = complete(server, prompt, max_tokens=len(GREEDY))
        assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate([TEXT] * count))
        assert answer.usage.prompt_tokens == count * len(PROMPT)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt(server, max_tokens):
    given = PROMPT + GREEDY[: len(GREEDY) - max_tokens]
    (choice,) = complete(server, given, max_tokens=max_tokens, echo=True, logprobs=1).choices
    table = choice.logprobs
    assert choice.text == CASE["prompt_text"] + TEXT
    assert table.token_logprobs[0] is None
    assert table.token_logprobs[len(PROMPT) :] == pytest.approx(CASE["greedy_logprobs"], abs=1e-3)
    assert [max(top, key=top.get) for top in table.top_logprobs[len(PROMPT) :]] == list(TEXT)
    assert table.text_offset[len(PROMPT)] == len(CASE["prompt_text"])


def test_media_is_counted_once_and_then_skipped(server):
    content = [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{inline(MIMO / 'inputs/photo.png')}"}},
        {"type": "input_audio", "input_audio": {"data": inline(MIMO / "inputs/short.wav"), "format": "wav"}},
        {"type": "text", "text": "Enough text to fill the page that the media ends in, and the one after it." * 2},
    ]
    messages = [{"role": "user", "content": content}]
    first, again, salted = (chat(server, {"cache_salt": salt}, messages=messages, n=2) for salt in ("a", "a", "b"))
    details = first.usage.prompt_tokens_details
    assert (details.image_tokens, details.audio_tokens, details.video_tokens, details.cached_tokens) == (15, 6, 0, 0)
    assert sum(first.epd["units"].values()) == first.epd["units"]["local"] == again.epd["units"]["skipped"] > 0
    assert again.usage.prompt_tokens_details.cached_tokens > salted.usage.prompt_tokens_details.cached_tokens == 0
    assert salted.epd["units"] == first.epd["units"]


def test_a_file_that_breaks_while_decoding_is_refused_before_the_stream(server):
    content = [{"type": "image_url", "image_url": {"url": f"data:;base64,{inline(MEDIA / 'truncated.jpg')}"}}]
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(server, messages=[{"role": "user", "content": content}], stream=True)
    assert refusal.value.param == "messages[0].content[0]"


def test_models_and_metrics(server):
    assert [model.id for model in server.client.models.list()] == [server.model]
    assert "# TYPE epd_" in httpx.get(f"{server.url}/metrics", trust_env=False).text


def test_every_choice_is_held_to_its_format_beside_a_free_request(server):
    schema = {"type": "array", "items": {"enum": ["é", 7]}, "minItems": 2, "maxItems": 3}
    shaped = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    arguments = {"response_format": shaped, "n": 3, "temperature": 1, "seed": 1, "max_tokens": 40, "logprobs": True}
    with chat(server, {"ignore_eos": True}, max_tokens=100, stream=True) as free:
        answer = chat(server, chat_template_kwargs={"enable_thinking": False}, **arguments)
        assert [token_id for chunk in free for token_id in chunk.choices[0].token_ids][: len(GREEDY)] == GREEDY
    for choice in answer.choices:
        items = json.loads(choice.message.content)
        assert choice.finish_reason == "stop" and 2 <= len(items) <= 3 and set(items) <= {"é", 7}
        assert len(choice.token_ids) == len(choice.logprobs.content) == len(choice.message.content.encode()) + 1


def test_a_forced_call_follows_the_reasoning_and_its_result_may_hold_media(server):
    tool = {"type": "function", "function": {"name": "look", "parameters": {"properties": {"x": {"const": 1}}}}}
    tool["function"]["parameters"]["required"] = ["x"]
    photo = {"type": "image_url", "image_url": {"url": f"data:;base64,{inline(MIMO / 'inputs/photo.png')}"}}
    messages, thinking = [{"role": "user", "content": "Look."}], {"enable_thinking": True}
    arguments = {"tools": [tool], "tool_choice": tool, "max_tokens": 99, "chat_template_kwargs": thinking}
    answer = chat(server, messages=messages, logit_bias={THINK: 100, END_THINK: 100}, **arguments)
    (choice,) = answer.choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, choice.token_ids[:2]) == (
        "tool_calls",
        None,
        [THINK, END_THINK],
    )
    assert (call.function.name, json.loads(call.function.arguments)) == ("look", {"x": 1})
    assert answer.usage.completion_tokens_details.reasoning_tokens == 1
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": [photo]}]
    assert chat(server, messages=messages, tools=[tool]).usage.prompt_tokens_details.image_tokens == 15


def test_a_schema_that_no_text_meets_fails_its_request_alone(server):
    shaped = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"$ref": "#"}}}
    with pytest.raises(openai.BadRequestError, match="format"):
        chat(server, response_format=shaped, chat_template_kwargs={"enable_thinking": False})
    assert chat(server).choices[0].token_ids == GREEDY


def test_media_options_change_the_count_or_are_refused(server):
    def count(kind, name, detail=None, **options):
        link = {"url": f"data:;base64,{inline(MEDIA / name)}", "detail": detail}
        messages = [{"role": "user", "content": [{"type": f"{kind}_url", f"{kind}_url": link}]}]
        usage = chat(server, {"mm_processor_kwargs": options}, messages=messages, max_tokens=1).usage
        return getattr(usage.prompt_tokens_details, f"{kind}_tokens")

    assert count("image", "card.png", max_pixels=4096) < count("image", "card.png")
    assert count("video", "clip.mp4", max_frames=2) < count("video", "clip.mp4")
    with pytest.raises(openai.BadRequestError, match="max_frames"):
        count("video", "clip.mp4", max_frames=10**6)


def test_more_choices_than_the_queue_has_places(server):
    assert [choice.token_ids for choice in chat(server, n=20).choices] == [GREEDY] * 20
    assert [choice.text for choice in complete(server, [PROMPT] * 20, max_tokens=len(GREEDY)).choices] == [TEXT] * 20


def test_least_length_allowed_tokens_and_bad_words(server):
    ended = chat(server, {"min_tokens": 3}, logit_bias={END_OF_TURN: 100}).choices[0]
    assert (ended.token_ids.index(END_OF_TURN), ended.finish_reason) == (3, "stop")
    assert set(chat(server, {"allowed_token_ids": [65, 66]}).choices[0].token_ids) <= {65, 66}
    biased = {"logit_bias": {65: 100, 66: 50}, "max_tokens": 6}
    assert chat(server, {"bad_words": ["AAA"]}, **biased).choices[0].message.content == "AABAAB"


@pytest.mark.parametrize(
    ("shape", "pattern"),
    [
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"regex": r"\d{3}/[a-c]"}, r"\d{3}/[a-c]"),
        ({"ebnf": 'root ::= "(" digit digit ")"\ndigit ::= [0-9]'}, r"\(\d\d\)"),
        ({"structured_outputs": {"grammar": 'start: "a" B\nB: /b{2}/'}}, "abb"),
        ({"guided_grammar": '\n    ?start: pair\n\n    ?pair: "a" /b{2}/\n'}, "abb"),
    ],
)
def test_an_answer_is_held_to_choices_a_pattern_or_a_grammar(server, shape, pattern):
    choice = chat(server, shape, max_tokens=20, reasoning_effort="none").choices[0]
    assert choice.finish_reason == "stop" and re.fullmatch(pattern, choice.message.content)


def test_a_thinking_budget_ends_the_reasoning(server):
    arguments = {"chat_template_kwargs": {"enable_thinking": True}, "max_tokens": 8, "logit_bias": {THINK: 100}}
    choice = chat(server, {"thinking_token_budget": 3}, **arguments).choices[0]
    assert choice.token_ids.index(END_THINK) == 1 + 3


def test_prompt_logprobs_are_the_goldens(server):
    (choice,) = complete(server, PROMPT + GREEDY, max_tokens=1, extra_body={"prompt_logprobs": 0}).choices
    entries = choice.prompt_logprobs[len(PROMPT) :]
    scores = [entry[str(token_id)]["logprob"] for token_id, entry in zip(GREEDY, entries, strict=True)]
    assert scores == pytest.approx(CASE["greedy_logprobs"], abs=1e-3)
