"""Checkpoints that each quantiser's own library wrote: see tests/data/quantised/README.md."""

import json
from functools import cache

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from encoder_service.towers.base import load_towers
from epd.inspection import inspect
from llm_service.parallel.layout import ParallelLayout
from modeling.loading.checkpoint import Checkpoint
from modeling.loading.quantised import Scheme
from modeling.loading.weights import open_weights
from modeling.options import ModelOptions
from protocol.errors import SetupError
from protocol.generation import Sampling, Submit
from tests.llm_service import engines, groups
from tests.llm_service.models.made import prompt_of, write
from tests.paths import DATA

FOLDER = DATA / "quantised"
FORMATS = sorted(file.stem for file in FOLDER.glob("*.safetensors") if file.stem != "plain")
CONFIG = json.loads((FOLDER / "config.json").read_text())
PREPROCESSOR = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "min_pixels": 64, "max_pixels": 4096}
MLP = "model.language_model.layers.0.mlp"
CPU = torch.device("cpu")
each_format = pytest.mark.parametrize("name", FORMATS)


def described(name):
    with safe_open(FOLDER / f"{name}.safetensors", "pt") as file:
        return json.loads(file.metadata()["quantization_config"])


def expected(name, what):
    return load_file(FOLDER / f"{name}.safetensors")[f"expected.{what}"]


def assemble(name, folder, left_plain="nothing"):
    packed = load_file(FOLDER / f"{name}.safetensors")
    packed = {key: tensor for key, tensor in packed.items() if not key.startswith(("expected.", left_plain))}
    plain = load_file(FOLDER / "plain.safetensors")
    replaced = {f"{key.rpartition('.')[0]}.weight" for key in packed}
    tensors = {key: tensor for key, tensor in plain.items() if key not in replaced} | packed
    write(folder, CONFIG | {"quantization_config": described(name)}, tensors)
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
    return folder


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return cache(lambda name: assemble(name, tmp_path_factory.mktemp(name)))


def logits_of(folder, device, dtype):
    engine = engines.start(folder, device, dtype, enforce_eager=True)
    return engines.forced_logits(engine, Submit("a", prompt_of(24), [], Sampling(4)), prompt_of(4, seed=1))


@each_format
def test_float32(stored, name, device):
    torch.testing.assert_close(logits_of(stored(name), device, "float32"), expected(name, "logits"), atol=1e-3, rtol=0)


@each_format
def test_bfloat16(stored, name, device):
    """On a GPU the weights stay packed. The bound is that of Kimi's golden."""
    errors = (logits_of(stored(name), device, "bfloat16") - expected(name, "logits")).abs().amax(1)
    assert errors.median() < 0.25


@each_format
def test_a_slice_that_cuts_groups_and_words_is_exact(stored, name):
    checkpoint = Checkpoint(ModelOptions(str(stored(name))))
    scheme = Scheme.of(checkpoint.config)
    with open_weights(checkpoint, CPU, torch.float32, owns="$^") as weights:
        matrix = weights / MLP / "shared_expert.down_proj"
        whole = scheme.read(matrix, (64, 128), published=True).data
        for rows, columns in [(slice(3, 22), slice(32, 64)), (slice(8, 64), slice(32, 96)), (slice(1), slice(96))]:
            assert torch.equal(scheme.read(matrix, (64, 128), rows, columns, published=True).data, whole[rows, columns])


def logits_on_ranks(ranks, folders):
    found = []
    for folder in folders:
        engine = engines.start(folder, ranks, enforce_eager=True)
        if ranks.control.rank:
            engine.executor.follow()
        else:
            found.append(engines.last_logits(engine, Submit("a", prompt_of(24), [], Sampling(1)))[1].tolist())
            engine.executor.announce("stop")
    return found


def test_two_ranks(stored):
    """Their slices cut groups of inputs."""
    layout = ParallelLayout(tp=2, disable_custom_all_reduce=True)
    found, _ = groups.on_ranks(layout, logits_on_ranks, [stored(name) for name in FORMATS])
    for name, logits in zip(FORMATS, found, strict=True):
        torch.testing.assert_close(torch.tensor(logits), expected(name, "logits")[:1], atol=1e-3, rtol=0)


def test_modelopt_may_describe_itself_in_a_file_of_its_own(tmp_path, device):
    folder = assemble("modelopt-nvfp4", tmp_path)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    quantization = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16, "exclude_modules": ["a"]}
    (folder / "hf_quant_config.json").write_text(json.dumps({"producer": {}, "quantization": quantization}))
    wanted = expected("modelopt-nvfp4", "logits")
    torch.testing.assert_close(logits_of(folder, device, "float32"), wanted, atol=1e-3, rtol=0)


def test_a_packed_tower_is_unpacked(stored):
    """Its rows are 40 wide, so NF4's blocks of 64 run on from one into the next."""
    tower = load_towers(Checkpoint(ModelOptions(str(stored("nf4-nested")))), CPU, torch.float32)["vision"]
    matrix = tower.stacks[0].blocks[0].mlp.down.matrix.data
    torch.testing.assert_close(matrix[:, :40], expected("nf4-nested", "tower_matrix"), atol=1e-6, rtol=0)


@each_format
def test_inspection_counts_the_parameters_and_keeps_them_packed(stored, name):
    report = inspect(ModelOptions(str(stored(name))))
    count = sum(tensor.numel() for tensor in load_file(FOLDER / "plain.safetensors").values())
    count += sum(len(x) for key, x in load_file(FOLDER / f"{name}.safetensors").items() if key.endswith(".bias"))
    assert f"Parameters   {count:,}, stored as" in report and "kept packed" in report


@pytest.mark.parametrize("name", ["awq", "gptq", "nf4", "quark-mxfp4", "quark-fp8-tensor", "compressed-nvfp4"])
def test_random_weights_have_a_usable_size(stored, name):
    checkpoint = Checkpoint(ModelOptions(str(stored(name)), load_format="dummy"))
    with open_weights(checkpoint, CPU, torch.float32) as weights:
        assert 1e-3 < weights.scheme.read(weights / "up_proj", (64, 128), published=True).data.std() < 0.1


def test_a_plain_matrix_may_stand_beside_a_packed_one_but_not_among_experts(tmp_path):
    assert "AWQ" in inspect(ModelOptions(str(assemble("awq", tmp_path / "a", f"{MLP}.shared_expert.up_proj"))))
    with pytest.raises(SetupError, match=r"experts\.1\.down_proj"):
        inspect(ModelOptions(str(assemble("awq", tmp_path / "b", f"{MLP}.experts.1.down_proj"))))


def test_mimo_v2_6_is_reported_as_it_is_stored(made):
    assert "MXFP4 experts and block FP8, kept packed" in inspect(ModelOptions(str(made("mimo-fused-fp8-mxfp4").folder)))


def changed(config, path, value):
    key, _, rest = path.partition(".")
    return config | {key: changed(config[key], rest, value) if rest else value}


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        *((name, "hadamard_size", 32) for name in FORMATS),
        ("awq", "version", "gemv"),
        ("awq", "group_size", "large"),
        ("gptq", "bits", 8),
        ("gptq", "desc_act", True),
        ("gptq", "checkpoint_format", "marlin"),
        ("gptq", "dynamic", {"+:.*attn.*": {"bits": 8}}),
        ("gptq", "quant_method", "exl3"),
        ("nf4", "bnb_4bit_quant_type", "fp4"),
        ("nf4", "load_in_8bit", True),
        ("modelopt-nvfp4", "quant_algo", "NVFP4_AWQ"),
        ("quark-mxfp4", "global_quant_config.weight.dtype", "fp6_e3m2"),
        ("quark-mxfp4", "global_quant_config.weight.swizzled", True),
        ("quark-mxfp4", "export.weight_format", "fake_quantized"),
        ("quark-mxfp4", "algo_config", [{"name": "rotation"}]),
        ("compressed-int4-zero-points", "config_groups.group_0.weights.actorder", "group"),
        ("compressed-int4-zero-points", "config_groups.group_0.weights.num_bits", 8),
        ("compressed-nvfp4", "transform_config", {"config_groups": {"u": {"type": "hadamard"}}}),
    ],
)
def test_what_is_not_understood_is_refused_by_its_key(name, path, value):
    with pytest.raises(SetupError, match=f"not supported: quantization_config.{path}"):
        Scheme.of({"quantization_config": changed(described(name), path, value)})


@pytest.mark.parametrize(("key", "value"), [("store_dtype", "mxfp6"), ("fmt", "e5m2"), ("mxfp4_block_size", 16)])
def test_an_unknown_kind_of_fp8_is_refused_by_its_key(key, value):
    with pytest.raises(SetupError, match=f"quantization_config.{key} is"):
        Scheme.of({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128], key: value}})


def test_modelslim_is_refused_by_name(tmp_path, device):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "quant_model_description.json").write_text('{"model_quant_type": "W8A8"}')
    for attempt in (lambda: engines.start(tmp_path, device), lambda: inspect(ModelOptions(str(tmp_path)))):
        with pytest.raises(SetupError, match="ModelSlim"):
            attempt()
