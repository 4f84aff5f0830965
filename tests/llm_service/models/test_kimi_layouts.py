"""The Kimi golden's weights as transformers saves them, and as NVIDIA's NVFP4 conversion stores them."""

import json
import re
import shutil
import statistics

import pytest
import torch
from transformers import Kimi_K25ForConditionalGeneration

from encoder_service.towers.moonvit import MoonVit
from modeling.loading.checkpoint import Checkpoint
from modeling.loading.quantised import Scheme
from modeling.loading.weights import open_weights
from modeling.options import ModelOptions
from protocol.generation import Sampling, Submit
from tests import goldens
from tests.encoder_service.towers.loading import assert_within, load_media
from tests.llm_service import engines
from tests.llm_service.models.made import Made, prompt_of, tensors_of, write
from tests.paths import KIMI
from tests.processors.media.files import make_processor

CONFIG = json.loads((KIMI / "config.json").read_text())
PLAIN_TEXT = {key: value for key, value in CONFIG["text_config"].items() if key != "quantization_config"}
VISION = CONFIG["vision_config"]
NATIVE = {
    "architectures": ["Kimi_K25ForConditionalGeneration"],
    "model_type": "kimi_k25",
    "image_token_id": CONFIG["media_placeholder_token_id"],
    "projection_hidden_size": VISION["vt_hidden_size"],
    "tie_word_embeddings": False,
    "text_config": PLAIN_TEXT,
    "vision_config": {re.sub("^(vt|init)_", "", key): VISION[key] for key in VISION if re.match("vt_|init_", key)},
}
IMAGES = {"size": {"max_height": 32, "max_width": 32}, "max_patches": 256, "patch_size": 14, "merge_size": 2}
VIDEOS = IMAGES | {"max_patches": 48, "temporal_patch_size": 4, "fps": 2}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "config_groups": {"0": {"weights": {"group_size": 16}}}}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def unpacked():
    tensors = tensors_of(KIMI)
    for name in [name.removesuffix("_packed") for name in tensors if name.endswith("_packed")]:
        packed, scale, _ = (tensors.pop(f"{name}_{part}") for part in ("packed", "scale", "shape"))
        codes = (packed[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1) - 8
        tensors[name] = codes * scale.float().repeat_interleave(32, 1)
    return {name: tensor.float() for name, tensor in tensors.items()}


def in_transformers(folder, tensors):
    model, report = Kimi_K25ForConditionalGeneration.from_pretrained(
        write(folder, NATIVE, tensors), dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    return model


@pytest.fixture(scope="module", params=["its own names", "the publisher's names"])
def saved(request, tmp_path_factory):
    """Transformers can save either way, and has kept its processors' settings in two files and then in one."""
    folder, own_names = tmp_path_factory.mktemp("native"), request.param == "its own names"
    model = in_transformers(folder / "source", unpacked())
    model.save_pretrained(folder, save_original_format=not own_names, max_shard_size="5MB")
    assert ("model.language_model.layers.1.mlp.experts.gate_up_proj" in tensors_of(folder)) == own_names
    files = {"processor": {"image_processor": IMAGES, "video_processor": VIDEOS}}
    for name, settings in (files if own_names else {"preprocessor": IMAGES, "video_preprocessor": VIDEOS}).items():
        (folder / f"{name}_config.json").write_text(json.dumps(settings))
    return folder


def test_the_decoder_as_transformers_saves_it(saved, device):
    engine, embeddings = engines.start(saved, device), {}
    for case in goldens.cases("kimi")[::3]:
        _, logits = engines.last_logits(
            engine, engines.golden_submit("kimi", case, Sampling(8), embeddings), embeddings
        )
        assert_within(logits, goldens.tensors("kimi")[f"{case.name}.step_logits"], 1e-3)


def test_the_tower_and_media_settings_as_transformers_saves_them(saved, device):
    checkpoint = Checkpoint(ModelOptions(str(saved)))
    tower = MoonVit(checkpoint, device, torch.float32)
    for case in goldens.cases("kimi"):
        if case.name in ("two_images", "image_extreme_sizes", "video"):
            files = [KIMI / part["url"] for part in case.media]
            units = [u for f in files for u in load_media(checkpoint, "video" if f.suffix == ".mp4" else "image", f)]
            assert_within(tower(units), goldens.tensors("kimi")[f"{case.name}.embeddings"], 1e-4)


def test_the_fingerprint_sees_the_saved_tower(saved, tmp_path):
    tensors = {name: tensor + ("vision_tower" in name) for name, tensor in tensors_of(saved).items()}
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model*"))
    write(tmp_path, config := json.loads((saved / "config.json").read_text()), tensors_of(saved))
    assert make_processor(tmp_path).fingerprint == make_processor(saved).fingerprint
    assert make_processor(write(tmp_path, config, tensors)).fingerprint != make_processor(saved).fingerprint


def test_int4_with_an_fp8_cache(tmp_path, device):
    """The golden states no bound for this. As in the others, it is twice the error of the oracle rounded alike."""
    model, prompt, answer = Made(KIMI, in_transformers(tmp_path, unpacked())), prompt_of(40), prompt_of(32, seed=1)
    exact = model.logits(prompt, answer)
    for layer in model.oracle.model.language_model.layers:
        layer.self_attn.kv_a_layernorm.register_forward_hook(lambda _, __, x: x.to(torch.float8_e4m3fn).float())
    engine = engines.start(KIMI, device, "bfloat16", kv_cache_dtype="fp8")
    ours = engines.forced_logits(engine, Submit("a", prompt, [], Sampling(len(answer))), answer)
    error, noise = (float((x - exact).abs().amax(1).median()) for x in (ours, model.logits(prompt, answer)))
    print(f"median {error:.3f}, bound {2 * noise:.3f}")
    assert error < 2 * noise


def to_nvfp4(matrix):
    """ModelOpt's tensors for one matrix, and their exact value."""
    groups, overall = matrix.unflatten(1, (-1, 16)), matrix.abs().max() / (6 * 448)
    scales = (groups.abs().amax(2) / 6 / overall).to(torch.float8_e4m3fn)
    steps = scales.float()[..., None] * overall
    sizes = ((groups / steps).abs()[..., None] - E2M1).abs().argmin(-1)
    codes = (sizes + 8 * (groups < 0)).flatten(1).to(torch.uint8)
    stored = {"weight": codes[:, ::2] | codes[:, 1::2] << 4, "weight_scale": scales, "weight_scale_2": overall}
    return stored | {"input_scale": torch.tensor(0.01)}, (E2M1[sizes] * groups.sign() * steps).flatten(1)


@pytest.fixture(scope="module")
def nvfp4(tmp_path_factory):
    """Every MLP is packed, the dense and shared ones too."""
    folder, exact = tmp_path_factory.mktemp("nvfp4"), unpacked()
    stored = dict(exact)
    for name in filter(re.compile(r"language_model.*\.mlp\..*_proj\.weight").match, exact):
        parts, exact[name] = to_nvfp4(exact[name])
        stored |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    config = CONFIG | {"quantization_config": NVFP4, "text_config": PLAIN_TEXT | {"model_type": "deepseek_v3"}}
    write(folder / "early", config, {name.replace(".model.layers.", ".layers."): stored[name] for name in stored})
    return Made(write(folder, config, stored), in_transformers(folder / "oracle", exact))


@pytest.mark.parametrize("revision", ["", "early"])
def test_nvfp4_in_float32(nvfp4, revision, device):
    engine, prompt = engines.start(nvfp4.folder / revision, device), prompt_of(40)
    answer, logits = engines.last_logits(engine, Submit("a", prompt, [], Sampling(8)))
    assert_within(logits, nvfp4.logits(prompt, answer.token_ids), 1e-3)


def test_nvfp4_in_bfloat16(nvfp4, device):
    """On a GPU the weights stay packed. The bound is the golden's."""
    engine, prompt, answer = engines.start(nvfp4.folder, device, "bfloat16"), prompt_of(40), prompt_of(24, seed=1)
    logits = engines.forced_logits(engine, Submit("a", prompt, [], Sampling(len(answer))), answer)
    assert statistics.median((logits - nvfp4.logits(prompt, answer)).abs().amax(1).tolist()) < 0.25


def test_a_ranks_slice_of_nvfp4_unpacks_as_in_vllm(tmp_path):
    tensors = {name: tensor for name, tensor in goldens.tensors("kimi").items() if name.startswith("nvfp4.")}
    expected = tensors.pop("nvfp4.dequantized")
    checkpoint = Checkpoint(ModelOptions(str(write(tmp_path, {"quantization_config": NVFP4}, tensors))))
    rows, columns = slice(1, 3), slice(16, 32)
    with open_weights(checkpoint, torch.device("cpu"), torch.float32) as weights:
        matrix = Scheme.of(checkpoint.config).read(weights / "nvfp4", expected.shape, rows, columns, published=True)
    torch.testing.assert_close(matrix.data, expected[rows, columns], atol=0, rtol=1e-6)
