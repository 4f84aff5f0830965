import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from llm_service.models.load import check_layout, load_decoder
from llm_service.parallel.group import Group
from llm_service.parallel.layout import ParallelLayout
from llm_service.parallel.ranks import Ranks
from modeling.loading import weights
from modeling.loading.checkpoint import Checkpoint
from modeling.loading.quantised import Scheme
from modeling.loading.weights import open_weights
from modeling.options import ModelOptions
from protocol.errors import SetupError
from tests import goldens
from tests.llm_service.models.made import tensors_of
from tests.paths import KIMI, MIMO_CHECKPOINT

CPU = torch.device("cpu")
NAME = "model.layers.2.self_attn.o_proj.weight"


def load(folder, tp=None, **options):
    return load_decoder(Checkpoint(ModelOptions(str(folder), **options)), Ranks(CPU, tp or Group()), torch.float32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(NAME), f"{NAME} is missing"),
        (lambda tensors: tensors.update({"model.layers.4.mlp.up": torch.ones(1)}), "explain: model.layers.4.mlp.up"),
        (lambda tensors: tensors.update({"stray": torch.ones(1)}), "explain: stray"),
        (lambda tensors: tensors.update({NAME: torch.ones(64, 64)}), rf"{NAME} has shape \[64, 64\].*\[64, 128\]"),
        (lambda tensors: tensors.update({NAME: tensors[NAME].to(torch.float8_e4m3fn)}), f"{NAME} is stored as"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, change, message):
    tensors = {k: v for file in MIMO_CHECKPOINT.glob("*.safetensors") for k, v in load_file(file).items()}
    change(tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    shutil.copy(MIMO_CHECKPOINT / "config.json", tmp_path)
    with pytest.raises(SetupError, match=message):
        load(tmp_path)


def test_a_shard_cut_short_is_named(tmp_path):
    shutil.copytree(KIMI, tmp_path, dirs_exist_ok=True)
    shard = tmp_path / "model-00002-of-000006.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1000])
    with pytest.raises(SetupError, match=f"{shard.name} .* cut short"):
        load(tmp_path)


def test_the_decoder_opens_no_shard_of_the_tower(tmp_path):
    shutil.copytree(KIMI, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model-0000[56]*"))
    assert len(load(tmp_path).blocks) == 3


def test_a_rank_holds_its_slice_and_copies_of_scarce_kv_heads():
    whole, third = load(MIMO_CHECKPOINT), load(MIMO_CHECKPOINT, Group(2, 4))
    full = whole.blocks[0].attention.qkv.matrix.data  # 8 queries and 2 keys of 24, 2 values of 16
    expected = torch.cat((full[4 * 24 : 6 * 24], full[9 * 24 : 10 * 24], full[10 * 24 + 16 :]))
    assert torch.equal(third.blocks[0].attention.qkv.matrix.data, expected)
    assert third.blocks[1].feed_forward.down.data.shape == (8, 64, 6)
    assert len(third.embedding.rows) == 288 // 4


@pytest.mark.parametrize(("model", "tp", "valid"), [(MIMO_CHECKPOINT, 3, "1, 2, 4, 8"), (KIMI, 8, "1, 2, 4")])
def test_a_size_that_cannot_work_lists_those_that_can(model, tp, valid):
    with pytest.raises(SetupError, match=f"These work: {valid}.$"):
        check_layout(Checkpoint(ModelOptions(str(model))), ParallelLayout(tp))


@pytest.mark.parametrize("change", [{"n_group": 2}, {"hidden_act": "gelu"}, {"rope_scaling": {"rope_type": "llama3"}}])
def test_a_variant_that_would_answer_wrongly_is_refused(change):
    with pytest.raises(SetupError, match="supported"):
        load(MIMO_CHECKPOINT, hf_overrides=json.dumps(change))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_theta": None}, "lacks 'rope_theta'"),
        ({"num_attention_heads": 0}, "num_attention_heads to 0, but it must be above 0"),
        ({"rope_scaling": "yarn"}, "rope_scaling to 'yarn', but it must be a JSON object"),
        ({"hybrid_layer_pattern": [0, 1]}, "hybrid_layer_pattern must list each of its 4 layers"),
        ({"quantization_config": {"quant_method": "awq"}}, r"quantisation \(awq\) is not supported"),
        ({"quantization_config": {"quant_method": "fp8"}}, "Block FP8"),
    ],
)
def test_a_mistake_in_the_config_is_named(change, message):
    with pytest.raises(SetupError, match=message):
        load(MIMO_CHECKPOINT, hf_overrides=json.dumps(change))


def test_numbers_are_read_however_they_are_spelt():
    spelt = {"hidden_size": 64.0, "sliding_window_size": "17", "hybrid_layer_pattern": ["0", "1", 1.0, 0]}
    model = load(MIMO_CHECKPOINT, hf_overrides=json.dumps(spelt | {"layernorm_epsilon": "1e-05"}))
    assert [state.window for state in model.states] == [None, 17, 17, None]
    assert model.norm.eps == 1e-5


@pytest.mark.parametrize("value", ['"N/A"', "NaN", "[1, null]"])
def test_what_should_be_a_number_is_refused_by_its_key(value):
    with pytest.raises(SetupError, match="sets layernorm_epsilon to"):
        load(MIMO_CHECKPOINT, hf_overrides=f'{{"layernorm_epsilon": {value}}}')


def test_a_shared_expert_of_text_01_is_refused_unless_it_is_empty(made):
    assert load(made("text01").folder, hf_overrides='{"shared_intermediate_size": [0]}').blocks
    for change in ({"shared_intermediate_size": 8}, {"shared_intermediate_size": [0, 8]}, {"num_local_experts": [4]}):
        with pytest.raises(SetupError, match=next(iter(change))):
            load(made("text01").folder, hf_overrides=json.dumps(change))


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_load_shows_its_progress(capsys, caplog, monkeypatch, is_terminal):
    caplog.set_level("INFO", "modeling")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(weights, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(weights, "_LOG_SECONDS", 0)
    load(KIMI)
    total = sum(name.startswith("language_model") for name in tensors_of(KIMI))
    bar = capsys.readouterr().err
    shown, other = (bar, caplog.text) if is_terminal else (caplog.text, bar)
    assert f"{total}/{total}" in shown.rpartition("Loading weights")[2]
    assert "Loading weights" not in other


def test_int4_unpacks_as_compressed_tensors_does():
    checkpoint = Checkpoint(ModelOptions(str(KIMI)))
    name = "language_model.model.layers.1.mlp.experts.0.down_proj"
    with open_weights(checkpoint, CPU, torch.float32, owns=name) as opened:
        matrix = Scheme.of(checkpoint.config).read(opened / name, (192, 128), slice(8), slice(32, 96), published=True)
    assert torch.equal(matrix.data, goldens.tensors("kimi")["int4.layer1_expert0_down_proj_rows_0_8"][:, 32:96])
