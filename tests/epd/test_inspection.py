import json
import re
import shutil

import pytest
import torch
from huggingface_hub import constants

from epd.cli import main
from epd.inspection import Target, inspect
from llm_service.models.load import load_decoder
from llm_service.parallel.group import Group
from llm_service.parallel.layout import ParallelLayout
from llm_service.parallel.ranks import Ranks
from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from protocol.errors import SetupError
from tests.llm_service.models.made import tensors_of, write
from tests.paths import KIMI, MIMO_CHECKPOINT, SMOLVLM

EXPERT = "language_model.model.layers.2.mlp.experts.11.up_proj.weight_scale"


def rows(report):
    """Each line's cells, by its first."""
    lines = [re.split(r"  +", line) for line in report.splitlines()]
    return {cells[0]: cells[1:] for cells in reversed(lines)}


def test_the_command_says_what_each_service_loads(capsys):
    assert main(["inspect", str(KIMI)]) == 0
    found = rows(capsys.readouterr().out)
    names = json.loads((KIMI / "model.safetensors.index.json").read_text())["weight_map"]
    num_language = sum(name.startswith("language_model") for name in names)
    assert found["Family"] == ["kimi (KimiK25ForConditionalGeneration)"]
    assert found["Inputs"] == ["text, images, video, speech (as a transcript)"]
    assert found["llm"][1] == str(num_language) and found["llm"][3].startswith("4 shards")
    assert found["encoder"][1] == str(len(names) - num_language) and found["encoder"][3].startswith("2 shards")
    assert [size for size in found if size.isdigit()] == ["4", "2", "1"]
    assert found["4"][1:3] == [f"{3 * (64 + 16) * width} B" for width in (2, 1)]  # layers x (latent + rotary key)


@pytest.mark.parametrize("tp", [1, 4])
@pytest.mark.parametrize("model", [KIMI, MIMO_CHECKPOINT], ids=["kimi", "mimo"])
def test_memory_is_what_a_real_load_keeps(model, tp):
    options = ModelOptions(str(model), dtype="bfloat16", device="cpu")

    def load(device):
        return load_decoder(Checkpoint(options), Ranks(torch.device(device), tp=Group(0, tp)), torch.bfloat16)

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        kept = load("cpu")
    allocated = sum(event.self_cpu_memory_usage for event in profile.key_averages())
    assert kept.blocks and Target.of(options).held_bytes(load("meta")) == pytest.approx(allocated, rel=0.01)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(EXPERT), f"{EXPERT} is missing"),
        (lambda tensors: tensors.update({EXPERT: tensors[EXPERT][1:]}), f"{EXPERT} has shape"),
        (lambda tensors: tensors.update({EXPERT.replace("11", "12"): tensors[EXPERT]}), "explain: .*experts.12"),
    ],
)
def test_a_wrong_tensor_of_any_expert_is_found(tmp_path, change, message):
    change(tensors := tensors_of(KIMI))
    with pytest.raises(SetupError, match=message):
        inspect(ModelOptions(str(write(tmp_path, json.loads((KIMI / "config.json").read_text()), tensors))))


def test_a_download_that_is_not_finished_is_found(tmp_path):
    shutil.copytree(KIMI, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model-00003*"))
    with pytest.raises(SetupError, match="has no model-00003-of-000006"):
        inspect(ModelOptions(str(tmp_path)))


def test_mtp_layers_are_found_where_the_index_leaves_them_out(reference, tmp_path):
    golden = reference / "golden/mimo-v2-flash-tiny"
    for file in (*golden.glob("model_*"), golden / "config.json"):
        (tmp_path / file.name).symlink_to(file)
    files = json.loads((golden / "model.safetensors.index.json").read_text())["weight_map"]
    listed = {name: file for name, file in files.items() if ".mtp." not in name}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": listed}))
    assert re.search(rf"3 MTP layers.* {len(files) - len(listed)} .* 1 shard", inspect(ModelOptions(str(tmp_path))))
    assert "MTP" not in inspect(ModelOptions(str(MIMO_CHECKPOINT))).partition("Service")[2]


def test_a_hub_model_is_not_downloaded(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    assert rows(inspect(ModelOptions(SMOLVLM)))["Headers"][0].startswith("Every tensor is in its shard")
    assert list(tmp_path.rglob("config.json")) and not list(tmp_path.rglob("snapshots/*/*.safetensors"))


def test_a_config_alone_gives_the_size_of_the_published_files(reference):
    """The listing of MiniMax-M1's files has 912,210,767,872 bytes."""
    config = (reference / "models/published/minimax-text-01/sibling_m1_config.json").read_text()
    found = rows(
        inspect(ModelOptions(str(reference / "golden/minimax-text-01-tiny"), load_format="dummy", hf_overrides=config))
    )
    assert found["1"] == [f"{912_210_767_872 / 2**30:.1f} GiB", "40,960 B", "20,480 B", "280.0 MiB"]
    assert found["Headers"][0].startswith("No weight files were read")


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("qwen2.5-vl-3b", "3,754,622,976"),
        ("qwen2.5-vl-7b", "8,292,166,656"),
        ("qwen3-vl-4b", "4,437,815,808"),
        ("qwen3-vl-8b", "8,767,123,696"),
        ("qwen3-vl-30b-a3b", "31,070,754,032"),
        ("qwen3.5-9b", "9,653,104,368"),
        ("qwen3.5-27b", "27,781,427,952"),
        ("qwen3.5-35b-a3b", "35,951,822,704"),
        ("minimax-m2", "stored as 228,703,644,928 elements with their scales"),
    ],
)
def test_a_published_config_gives_the_published_parameters(reference, name, count):
    report = inspect(ModelOptions(str(reference / "models/published" / name)), ParallelLayout(pp=2))
    assert rows(report)["Parameters"][0].endswith(count)


def test_a_layout_is_listed_by_stage(capsys):
    assert main(["inspect", str(KIMI), "--tp=2", "--pp=2", "--dp-attention"]) == 0
    found = rows(capsys.readouterr().out)
    assert [found[stage][1] for stage in "01"] == [f"{num_layers * (64 + 16) * 2} B" for num_layers in (1, 2)]
