import json
import shutil
from functools import cache

import llguidance
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from processors.text.tokenizer import load_tokenizer
from protocol.errors import SetupError
from tests.paths import KIMI, MIMO_CHECKPOINT, SMOLVLM

MODELS = pytest.mark.parametrize("model", [MIMO_CHECKPOINT, KIMI, SMOLVLM], ids=["mimo", "kimi", "smolvlm"])
PIECES = st.sampled_from(["<|im_end|>", "<image>", "<think>", "<|im_", " ", "\n\n", "12345", "你好", "🙂", " the"])
TEXTS = st.lists(PIECES | st.text(max_size=8), max_size=12).map("".join)


@cache
def ours(model):
    return load_tokenizer(Checkpoint(ModelOptions(str(model))))


@cache
def theirs(model):
    return AutoTokenizer.from_pretrained(Checkpoint(ModelOptions(str(model))).file("tokenizer.json").parent)


def edited(folder, edit):
    for name in ("config.json", "tokenizer_config.json"):
        shutil.copy(MIMO_CHECKPOINT / name, folder)
    spec = json.loads((MIMO_CHECKPOINT / "tokenizer.json").read_text())
    edit(spec)
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return folder


@pytest.mark.parametrize("model", [MIMO_CHECKPOINT, SMOLVLM], ids=["mimo", "smolvlm"])
@given(text=TEXTS)
def test_ids_equal_transformers(model, text):
    assert ours(model).encode(text) == theirs(model).encode(text)


@pytest.mark.parametrize("case", json.loads((KIMI / "prompt_cases.json").read_text()), ids=lambda case: case["name"])
def test_kimi_ids_equal_the_publishers(case):
    assert ours(KIMI).encode(case["prompt_text"]) == case["prompt_token_ids"]


@pytest.mark.parametrize("model", [MIMO_CHECKPOINT, KIMI], ids=["mimo", "kimi"])
@given(text=TEXTS)
def test_token_bytes_spell_the_text(model, text):
    assert b"".join(map(ours(model).token_bytes, ours(model).encode(text))) == text.encode()


def test_real_vocabulary_decodes_as_in_transformers():
    token_ids = list(range(0, 49280, 7))
    assert ours(SMOLVLM).decode(token_ids) == theirs(SMOLVLM).decode(token_ids)
    assert ours(SMOLVLM).token_bytes(49280) == b""


def test_kimi_takes_a_run_that_overflows_its_split_expression():
    text = " " * 1_100_000 + "x"
    assert ours(KIMI).decode(ours(KIMI).encode(text)) == text


@pytest.mark.parametrize(("model", "ids"), [(MIMO_CHECKPOINT, {256, 258}), (KIMI, {513, 514}), (SMOLVLM, {49279})])
def test_stop_tokens_come_from_every_file(model, ids):
    assert ours(model).stop_token_ids == ids


@MODELS
def test_guidance_follows_a_grammar_to_a_stop_token(model):
    tokenizer = ours(model)
    size = max(tokenizer.vocabulary) + 33
    guidance = tokenizer.guidance(size)
    matcher = llguidance.LLMatcher(guidance, llguidance.LLMatcher.grammar_from_regex("the [0-9]{2}"))
    assert guidance.vocab_size == size
    assert matcher.validate_tokens(tokenizer.encode("x")) == 0
    assert matcher.consume_tokens(tokenizer.encode("the 42"))
    assert {i for i, allowed in enumerate(matcher.compute_logit_bias()[:size]) if allowed} == tokenizer.stop_token_ids


def test_control_tokens_that_swallow_whitespace(tmp_path):
    def edit(spec):
        spec["added_tokens"][1]["rstrip"] = spec["added_tokens"][2]["lstrip"] = True

    text = " a <|im_start|>\n b \n<|im_end|> c"
    assert ours(edited(tmp_path, edit)).encode(text) == theirs(tmp_path).encode(text)


def test_a_tokenizer_that_is_not_byte_level_is_refused(tmp_path):
    with pytest.raises(SetupError, match="byte-level"):
        ours(edited(tmp_path, lambda spec: spec.update(decoder={"type": "WordPiece"})))
