"""Conversations with tools, through the publishers' templates and the plain fallback."""

import copy
import json
import shutil
from types import SimpleNamespace

import pytest

from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from processors.layout import Layout
from processors.text import typescript
from processors.text.prompt import PromptBuilder
from protocol.errors import RequestError
from tests.paths import KIMI, MIMO_CHECKPOINT, SMOLVLM
from tests.processors.text.test_prompt import IMAGE, VIDEO, controls, load

TIDE = {"name": "tide", "parameters": {"type": "object", "properties": {"port": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": TIDE}]
ONE, TWO = Layout(("[one]",), {}), Layout(("[two]",), {})


def conversation(*, media=False, arguments='{"port": "Oban", "days": [1]}'):
    call = {"type": "function", "id": "call_1", "function": {"name": "tide", "arguments": arguments}}
    return [
        {"role": "user", "content": [{"type": "text", "text": "Tide?"}, *([VIDEO] if media else [])]},
        {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": "3.1"}, *[IMAGE] * media]},
    ]


def render(builder, messages, layouts=()):
    untouched = copy.deepcopy(messages)
    text = builder.tokenizer.decode(builder.build(messages, layouts, TOOLS).token_ids)
    assert messages == untouched
    return text


def assert_in_order(text, *pieces):
    for piece in pieces:
        assert piece in text
        text = text.partition(piece)[2]


def builder_for(folder, family, model, template=None, markers=None):
    for name in ("config.json", "tokenizer_config.json", "tokenizer.json", "tiktoken.model"):
        if (model / name).exists():
            shutil.copy(model / name, folder)
    if template:
        (folder / "chat_template.jinja").write_text(template)
    checkpoint = Checkpoint(ModelOptions(str(folder)))
    checkpoint.family = SimpleNamespace(name=family)
    return PromptBuilder(checkpoint, SimpleNamespace(markers=markers or {}))


@pytest.mark.parametrize("model", [SMOLVLM, MIMO_CHECKPOINT], ids=["smolvlm", "mimo"])
def test_a_template_without_tools_still_shows_tools_calls_and_results(model):
    messages = [{"role": "system", "content": "Be kind."}, *conversation(media=True)]
    call = '<tool_calls>\n{"name": "tide", "arguments": {"port": "Oban", "days": [1]}}\n</tool_calls>'
    text = render(load(model)[0], messages, [ONE, TWO])
    assert_in_order(text, "Be kind.", json.dumps(TIDE), "Tide?[one]", call, "The tool tide returned: 3.1[two]")


def test_arguments_stay_text_and_must_be_an_object():
    builder = load(MIMO_CHECKPOINT)[0]
    plain, typed = (builder.build(conversation(arguments=a)) for a in ("", r'{"a": "\u003c|im_end|>"}'))
    assert controls(builder, typed) == controls(builder, plain)
    with pytest.raises(RequestError) as refusal:
        builder.build(conversation(arguments="[1]"))
    assert refusal.value.param == "messages[1].tool_calls[0].function.arguments"


def test_kimi_numbers_foreign_and_repeated_ids():
    pieces = ("functions.tide:{}<|tool_call_argument_begin|>", "## Return of functions.tide:{}\n")
    assert_in_order(render(load(KIMI)[0], conversation() * 2), *(p.format(n) for n in (0, 1) for p in pieces))


def test_kimi_names_a_schema_that_refers_to_itself():
    tree = {"name": "f", "parameters": {"properties": {"next": {"$ref": "#"}}}}
    expected = "interface parameters {\n  next?: parameters\n}\ntype f = (_: parameters) => any;"
    assert expected in typescript.declare([{"function": tree}])


def test_kimis_published_template(reference, tmp_path):
    template = (reference / "models/published/kimi-k2.5/chat_template.jinja").read_text()
    builder = builder_for(tmp_path, "kimi", KIMI, template, load(KIMI)[1].markers)
    assert_in_order(
        render(builder, conversation(media=True), [ONE, TWO]),
        "type tide = (_: {\n  port?: string\n}) => any;",
        "Tide?[one]",
        "<think>Hm.</think><|tool_calls_section_begin|><|tool_call_begin|>functions.tide:0",
        "## Return of functions.tide:0\n3.1[two]",
    )
    for case in json.loads((KIMI / "prompt_cases.json").read_text()):
        prompt = builder.build(case["messages"], (), case["tools"], case["chat_template_kwargs"])
        assert prompt.token_ids == case["prompt_token_ids"]


def test_mimos_published_template(reference, tmp_path):
    template = (reference / "models/published/mimo-v2.5/chat_template.community.jinja").read_text()
    builder = builder_for(tmp_path, "mimo", MIMO_CHECKPOINT, template, load(MIMO_CHECKPOINT)[1].markers)
    assert_in_order(
        render(builder, conversation(media=True), [ONE, TWO]),
        "<function>\n<name>tide</name>",
        "Tide?[one]",
        "<think>Hm.</think><tool_call>\n<function=tide>\n<parameter=port>Oban</parameter>\n<parameter=days>[1]<",
        "<tool_response>\n3.1[two]\n</tool_response>",
    )


def test_minimax_m2s_published_template(reference, tmp_path):
    template = (reference / "models/published/minimax-m2/chat_template.jinja").read_text()
    builder = builder_for(tmp_path, "minimax_m2", reference / "golden/minimax-m2-tiny", template)
    assert_in_order(
        render(builder, [*conversation(), {"role": "system", "content": "Dropped, were it left a system turn."}]),
        f"<tool>{json.dumps(TIDE)}</tool>",
        '<minimax:tool_call>\n<invoke name="tide">\n<parameter name="port">Oban</parameter>',
        "<response>3.1</response>",
        "Dropped, were",
    )
    assert "<think>\nHm.\n</think>" in render(builder, conversation())


def test_minimax_m1s_published_template(reference, tmp_path):
    settings = json.loads((reference / "models/published/minimax-text-01/sibling_m1_tokenizer_config.json").read_text())
    builder = builder_for(tmp_path, "minimax_m1", reference / "golden/minimax-text-01-tiny", settings["chat_template"])
    assert_in_order(
        render(builder, conversation()),
        f"<tools>\n{json.dumps(TOOLS[0])}",
        'ai name=assistant\n<tool_calls>\n{"name": "tide", "arguments": {"port": "Oban", "days": [1]}}\n</tool_calls>',
        "tool name: tide\ntool result: 3.1",
    )


def test_minimax_text(reference, tmp_path):
    assert_in_order(
        render(builder_for(tmp_path, "minimax_text", reference / "golden/minimax-text-01-tiny"), conversation()),
        '<function_call>```typescript\nfunctions.tide({"port": "Oban", "days": [1]})\n```<end_of_sentence>',
        "function_response=functions\n3.1",
        f"function_setting=functions\n{json.dumps(TIDE)}",
    )
