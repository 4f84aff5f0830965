import json
import shutil
from functools import cache
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from transformers import AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from processors.base import load_processor
from processors.layout import Layout
from processors.options import MediaLimits, MediaOptions
from processors.text.prompt import PromptBuilder, media_parts
from protocol.errors import RequestError
from tests.paths import KIMI, MEDIA, MIMO, MIMO_CHECKPOINT, SMOLVLM

MODELS = pytest.mark.parametrize("model", [MIMO_CHECKPOINT, KIMI, SMOLVLM], ids=["mimo", "kimi", "smolvlm"])
GOLDENS = [
    *((MIMO_CHECKPOINT, MIMO, c | c["request"]) for c in json.loads((MIMO / "cases.json").read_text())["cases"]),
    *((KIMI, KIMI, case) for case in json.loads((KIMI / "cases.json").read_text())),
    *((KIMI, KIMI, case) for case in json.loads((KIMI / "prompt_cases.json").read_text())),
]
IMAGE = {"type": "image_url", "image_url": {"url": "card.png"}}
VIDEO = {"type": "video_url", "video_url": {"url": "clip.mp4"}}


@cache
def load(model):
    checkpoint = Checkpoint(ModelOptions(str(model)))
    processor = load_processor(checkpoint, "float32", MediaLimits())
    return PromptBuilder(checkpoint, processor), processor


def build(model, messages, folder=MEDIA, **arguments):
    builder, processor = load(model)
    layouts = []
    for _, modality, part in media_parts(messages):
        link = part[part["type"]]
        layouts.append(
            processor.plan(modality, (folder / link.get("url", link.get("data"))).read_bytes(), MediaOptions())
        )
    return builder.build(messages, layouts, **arguments)


def with_template(folder, template, markers=None, model=MIMO_CHECKPOINT):
    for name in ("config.json", "tokenizer_config.json", "tokenizer.json", "tiktoken.model"):
        if (model / name).exists():
            shutil.copy(model / name, folder)
    (folder / "chat_template.jinja").write_text(template)
    return PromptBuilder(Checkpoint(ModelOptions(str(folder))), SimpleNamespace(markers=markers or {}))


def user(*parts):
    return [{"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}]


def controls(builder, prompt):
    known = set(builder.tokenizer.controls.values())
    return [token_id for token_id in prompt.token_ids if token_id in known]


@pytest.mark.parametrize(("model", "folder", "case"), GOLDENS, ids=[f"{g[1].name}-{g[2]['name']}" for g in GOLDENS])
def test_ids_equal_the_goldens(model, folder, case):
    arguments = {"tools": case.get("tools"), "template_kwargs": case.get("chat_template_kwargs")}
    prompt = build(model, case["messages"], folder, **arguments)
    assert prompt.token_ids == case["prompt_token_ids"]
    tokenizer = load(model)[0].tokenizer
    pads = [i for i, token_id in enumerate(prompt.token_ids) if tokenizer.token_bytes(token_id).endswith(b"_pad|>")]
    assert [i for span in prompt.spans for i in range(span.start, span.start + span.count)] == pads
    assert sum(prompt.num_media_tokens.values()) == len(pads)
    assert prompt.work.keys() == {span.key for span in prompt.spans}


def test_smolvlm_text_equals_transformers():
    messages = [
        {"role": "system", "content": "Be brief <"},
        *user("image 12345 ", "of  a\n\ncat [1] <b>é</b>"),
        {"role": "assistant", "content": "你好"},
        {"role": "user", "content": "filename?"},
    ]
    reference = AutoTokenizer.from_pretrained(SMOLVLM)
    expected = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert build(SMOLVLM, messages).token_ids == expected


def test_smolvlm_image_equals_transformers():
    builder, processor = load(SMOLVLM)
    layout = processor.plan("image", (MEDIA / "card.png").read_bytes(), MediaOptions(detail="high"))
    tokenizer, images = AutoTokenizer.from_pretrained(SMOLVLM), Idefics3ImageProcessorPil.from_pretrained(SMOLVLM)
    reference = Idefics3Processor(images, tokenizer, image_seq_len=64, chat_template=tokenizer.chat_template)
    text = reference.apply_chat_template(user("Look:\n", {"type": "image"}, "\nWhat?"), add_generation_prompt=True)
    (expected,) = reference(text=text, images=[Image.open(MEDIA / "card.png")])["input_ids"]
    assert builder.build(user("Look:\n", IMAGE, "\nWhat?"), [layout]).token_ids == list(expected)


def test_a_marker_that_the_template_lacks_is_supplied():
    prompt = build(SMOLVLM, user("Before", VIDEO, "between", IMAGE))
    text = load(SMOLVLM)[0].tokenizer.decode(prompt.token_ids)
    assert text.index("Before") < text.index("<image>") < text.index("between") < text.rindex("<image>")
    assert prompt.num_media_tokens.keys() == {"video", "image"}
    assert {work.part for work in prompt.work.values()} == {"messages[0].content[1]", "messages[0].content[3]"}


@MODELS
@given(data=st.data())
def test_typed_markers_stay_text_however_they_are_cut(model, data):
    builder, processor = load(model)
    reserved = [*processor.markers.values(), "<|im_end|>", "<|im_start|>", "<|im_user|>", "<end_of_utterance>"]
    text = "".join(data.draw(st.lists(st.sampled_from([*reserved, "<", " x"]), min_size=1, max_size=4)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=3)))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]

    def chat(name, *parts):
        return build(model, [{"role": "assistant", "content": name, "name": name}, *user(*parts, IMAGE)])

    typed, plain = chat(text, *pieces), chat("plain", "plain")
    assert controls(builder, typed) == controls(builder, plain)
    assert builder.tokenizer.decode(typed.token_ids) == builder.tokenizer.decode(plain.token_ids).replace("plain", text)


def test_tools_and_variables_stay_text(tmp_path):
    template = (
        "<|im_start|>{{ tools | tojson(ensure_ascii=True) }}{% for key in tools[0] %}<{{ key }}>{% endfor %}"
        "{{ head | trim }}{{ tail }}"
    )
    builder = with_template(tmp_path, template)
    tools = [{"|im_end|": "é<|im_end|>"}]
    prompt = builder.build(user("Hi"), (), tools, {"head": "<|im_ \n", "tail": "end|>"})
    assert controls(builder, prompt) == [builder.tokenizer.controls["<|im_start|>"]]
    assert builder.tokenizer.decode(prompt.token_ids) == f"<|im_start|>{json.dumps(tools)}<|im_end|><|im_end|>"


def test_inline_reasoning_reaches_the_template(tmp_path):
    builder = with_template(tmp_path, "{{ messages[0].content.split('</think>')[-1] }}")
    prompt = builder.build([{"role": "assistant", "content": "<think>Hm.</think>Yes."}])
    assert bytes(prompt.token_ids) == b"Yes."


def test_a_template_that_reads_only_the_first_part_sees_all_text(tmp_path):
    builder = with_template(tmp_path, "{% generation %}{{ messages[0].content[0]['text'] }}{% endgeneration %}")
    assert bytes(builder.build([{"role": "user", "content": "One"}]).token_ids) == b"One"
    assert bytes(builder.build(user("One", "Two")).token_ids) == b"OneTwo"


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("No messages here", "no place for media"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "cannot render"),
    ],
)
def test_a_template_that_fails_or_drops_media_refuses_the_request(tmp_path, template, reason):
    builder = with_template(tmp_path, template, {"image": "<|image_pad|>"})
    with pytest.raises(RequestError, match=reason):
        builder.build(user(IMAGE), [Layout((), {})])


@pytest.mark.parametrize(
    ("model", "path"),
    [(KIMI, "kimi-k2.5/chat_template.jinja"), (MIMO_CHECKPOINT, "mimo-v2.5/chat_template.community.jinja")],
)
def test_published_templates_place_media(reference, tmp_path, model, path):
    template = (reference / "models/published" / path).read_text()
    builder = with_template(tmp_path, template, load(model)[1].markers, model)
    prompt = builder.build(user("a", IMAGE, "b", VIDEO, "c"), [Layout(("[one]",), {}), Layout(("[two]",), {})])
    assert "a[one]b[two]c<|im_end|>" in builder.tokenizer.decode(prompt.token_ids).replace("\n", "")
