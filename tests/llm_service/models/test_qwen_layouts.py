"""Each Qwen architecture in each layout of its files, against transformers. Needs no reference folder."""

import copy
import json
import re

import pytest
import torch
import transformers
from PIL import Image
from transformers import Qwen2VLImageProcessorPil

from encoder_service.towers.base import load_towers
from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from processors.base import load_processor
from processors.inputs import Pixels
from processors.options import MediaLimits
from protocol.errors import SetupError
from protocol.generation import Sampling, Span, Submit
from tests.llm_service import engines
from tests.llm_service.models.made import FP8, Made, _quantise, prompt_of
from tests.llm_service.models.made_qwen import ARCHITECTURES, TOKENS, matrices_of, random_model, rope, save, stacked

SETTINGS = {"image_mean": [0.4] * 3, "image_std": [0.3] * 3, "min_pixels": 64, "max_pixels": 1 << 16}


def check(made, device):
    engine, prompt = engines.start(made.folder, device, max_num_batched_tokens=29), prompt_of(70)
    answer, logits = engines.last_logits(engine, Submit("a", prompt, [], Sampling(6)))
    torch.testing.assert_close(logits, made.logits(prompt, answer.token_ids), atol=1e-3, rtol=0)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_as_transformers_saves_it(architecture, tmp_path, device):
    model = random_model(architecture)
    model.save_pretrained(tmp_path, save_original_format=architecture != "Qwen2_5_VL")
    check(Made(tmp_path, model), device)


@pytest.mark.parametrize("architecture", ["Qwen3_5", "Qwen3_5Moe"])
def test_a_text_only_model(architecture, tmp_path, device):
    whole = random_model(architecture)
    model = getattr(transformers, f"{architecture}ForCausalLM")(whole.config.text_config).eval()
    model.model = whole.model.language_model
    model.lm_head = whole.lm_head
    model.save_pretrained(tmp_path)
    check(Made(tmp_path, model), device)
    assert not load_processor(Checkpoint(ModelOptions(str(tmp_path))), "float32", MediaLimits()).markers


def test_experts_numbered_as_modelopt_does(tmp_path, device):
    model = random_model("Qwen3VLMoe")
    tensors = {re.sub(r"experts\.(\d)\.(\w+)", r"experts.\2.\1", name): x for name, x in matrices_of(model)}
    check(save(model, tmp_path, tensors), device)


def test_the_prefixes_that_some_releases_of_transformers_repeat(tmp_path, device):
    model = random_model("Qwen3_5Moe")
    tensors = {}
    for name, tensor in stacked(dict(matrices_of(model)), transposed=False).items():
        name = name.replace("language_model.", 3 * "language_model.")
        tensors[name.replace("model.visual.", "model.language_model.visual.")] = tensor
    check(save(model, tmp_path, tensors), device)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(SETTINGS))
    checkpoint = Checkpoint(ModelOptions(str(tmp_path)))
    assert load_towers(checkpoint, device, torch.float32)

    before = load_processor(checkpoint, "float32", MediaLimits()).fingerprint
    tensors["model.language_model.visual.merger.norm.bias"].add_(1)
    save(model, tmp_path, tensors)
    assert load_processor(checkpoint, "float32", MediaLimits()).fingerprint != before


def test_a_tower_whose_config_leaves_out_the_defaults(tmp_path):
    """transformers 4.49 saved Qwen2.5-VL so."""
    config = {"architectures": ["Qwen2_5_VLForConditionalGeneration"], "vision_config": {"hidden_size": 1280}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(SETTINGS))
    checkpoint = Checkpoint(ModelOptions(str(tmp_path)))
    assert load_towers(checkpoint, torch.device("meta"), torch.float32)
    expected = json.loads(transformers.Qwen2_5_VLConfig(**config).to_json_string(use_diff=False))["vision_config"]
    assert checkpoint.config["vision_config"].items() <= expected.items()
    with_null = Checkpoint(ModelOptions(str(tmp_path), hf_overrides='{"vision_config": {"depth": null}}'))
    assert with_null.config == checkpoint.config


@pytest.mark.parametrize(("key", "value"), [("do_resize", False), ("resample", 2), ("rescale_factor", 1)])
def test_other_preprocessing_is_refused_by_its_key(key, value, tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["Qwen2_5_VLForConditionalGeneration"]}')
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(SETTINGS | {key: value}))
    with pytest.raises(SetupError, match=f"sets {key} to"):
        load_processor(Checkpoint(ModelOptions(str(tmp_path))), "float32", MediaLimits())


def test_overrides_under_text_config_reach_a_flat_config(tmp_path):
    config = {"architectures": ["Qwen2_5_VLForConditionalGeneration"], "hidden_size": 64, "rope_theta": 10}
    (tmp_path / "config.json").write_text(json.dumps(config))
    text = Checkpoint(ModelOptions(str(tmp_path), hf_overrides='{"text_config": {"rope_theta": 20}}')).config
    assert text["text_config"].items() >= {"hidden_size": 64, "rope_theta": 20}.items()


@pytest.mark.parametrize("width", [64, 96, 128], ids=["square gate_up", "oblong", "square down"])
@pytest.mark.parametrize(("architecture", "transposed"), [("Qwen3VLMoe", True), ("Qwen3_5Moe", False)])
def test_experts_stacked_as_published(architecture, transposed, width, tmp_path, device):
    model = random_model(architecture, moe_intermediate_size=width)
    check(save(model, tmp_path, stacked(dict(matrices_of(model)), transposed=transposed)), device)


@pytest.mark.parametrize("architecture", ["Qwen3VLMoe", "Qwen3_5Moe"])
def test_block_fp8_as_published(architecture, tmp_path, device):
    """Qwen3-VL's experts stay stacked, with their scales transposed too. Qwen3.5's are stored apart."""
    model = random_model(architecture, moe_intermediate_size=256)
    exact = dict(matrices_of(model))
    stored = _quantise(exact, r"layers.*(_proj|in_proj_qkv|in_proj_z)\.weight")
    for name, matrix in matrices_of(model):
        matrix.copy_(exact[name])
    check(save(model, tmp_path, stacked(stored, transposed=True) if "VL" in architecture else stored, **FP8), device)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@torch.inference_mode()
def test_an_image(architecture, tmp_path, device):
    """From pixels to logits. transformers gives the rotary positions: the goldens check ours."""
    model = random_model(architecture)
    save(model, tmp_path, stacked(dict(matrices_of(model)), transposed="VL" in architecture))
    patch = model.config.vision_config.patch_size
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(SETTINGS))
    picture = torch.randint(256, (6 * patch, 10 * patch, 3), dtype=torch.uint8)
    patches = Qwen2VLImageProcessorPil(**SETTINGS, patch_size=patch)(
        Image.fromarray(picture.numpy()), return_tensors="pt"
    )
    image = [TOKENS["vision_start_token_id"], *[TOKENS["image_token_id"]] * 15, TOKENS["vision_end_token_id"]]
    token_ids = torch.tensor([prompt_of(20) + image + prompt_of(5)])
    kinds = (token_ids == TOKENS["image_token_id"]).int()
    expected = model(token_ids, mm_token_type_ids=kinds, **patches).logits[:, -1]
    positions, _ = model.model.get_rope_index(token_ids, kinds, patches.image_grid_thw)

    tower = load_towers(Checkpoint(ModelOptions(str(tmp_path))), device, torch.float32)["vision"]
    (rows,) = tower([Pixels(picture[None].numpy(), *picture.shape[:2])])
    submit = Submit("a", token_ids[0].tolist(), [Span(b"image", 21, 0, 15, 15)], Sampling(1))
    submit.rotary_positions = positions[:, 0].T.int().numpy().tobytes()
    engine = engines.start(tmp_path, device, max_num_batched_tokens=29)
    _, logits = engines.last_logits(engine, submit, {b"image": memoryview(rows.cpu().numpy().tobytes())})
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("architecture", ["Qwen2_5_VL", "Qwen3VL", "Qwen3_5"])
def test_a_tied_head(architecture, tmp_path, device):
    model = random_model(architecture)
    model.lm_head.weight = model.get_input_embeddings().weight
    tensors = {name: tensor for name, tensor in matrices_of(model) if name != "lm_head.weight"}
    check(save(model, tmp_path, tensors, tie_word_embeddings=True), device)
    if architecture == "Qwen2_5_VL":  # transformers 4 says so only for the language model
        model.config.text_config.tie_word_embeddings = True
        check(save(model, tmp_path, tensors, tie_word_embeddings=False), device)


@torch.inference_mode()
def test_the_mtp_layer_of_a_moe(tmp_path, device):
    """Its experts are stored apart, though the main ones are stacked. transformers runs it as a model of one layer."""
    model = random_model("Qwen3_5Moe")
    body = model.model.language_model
    draft = random_model("Qwen3_5Moe", num_hidden_layers=1, layer_types=["full_attention"]).model.language_model
    join = torch.randn(128, 256) / 16
    norms = [copy.deepcopy(layer.input_layernorm) for layer in body.layers]
    tensors = stacked(dict(matrices_of(model)), transposed=False)
    tensors |= {f"mtp.{name}": tensor for name, tensor in matrices_of(draft) if "embed_tokens" not in name}
    tensors |= {"mtp.fc.weight": join, "mtp.pre_fc_norm_embedding.weight": norms[0].weight}
    save(model, tmp_path, tensors | {"mtp.pre_fc_norm_hidden.weight": norms[1].weight})

    engine, prompt = engines.start(tmp_path, device, speculative="mtp", enforce_eager=True), prompt_of(30)
    answer, logits = engines.last_logits(engine, Submit("a", prompt, [], Sampling(1)))
    states = body(torch.tensor([prompt]), use_cache=False).last_hidden_state
    later = body.embed_tokens(torch.tensor([prompt[1:] + answer.token_ids]))
    joined = torch.cat((norms[0](later), norms[1](states)), -1) @ join.T
    expected = model.lm_head(draft(inputs_embeds=joined, use_cache=False).last_hidden_state[0, -1])
    torch.testing.assert_close(logits[1], expected, atol=1e-3, rtol=0)


def test_dense_layers_among_sparse_ones(tmp_path, device):
    model = random_model("Qwen3VLMoe", num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[3])
    check(save(model, tmp_path, dict(matrices_of(model))), device)


@pytest.mark.parametrize(("architecture", "share"), [("Qwen2_5_VL", 1.0), ("Qwen3VL", 1.0), ("Qwen3_5", 0.25)])
def test_yarn(architecture, share, tmp_path, device):
    """The publisher's recipe for a longer context."""
    sections = ARCHITECTURES[architecture][0]["rope_parameters"]["mrope_section"]
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    model = random_model(architecture, **rope(sections, partial_rotary_factor=share, **yarn))
    check(save(model, tmp_path, dict(matrices_of(model))), device)


@pytest.mark.parametrize(
    ("architecture", "key", "value"),
    [
        ("Qwen2_5_VL", "use_sliding_window", True),
        ("Qwen3VL", "attention_bias", True),
        ("Qwen3VLMoe", "norm_topk_prob", False),
        ("Qwen3_5", "attn_output_gate", False),
        ("Qwen3_5", "output_gate_type", "sigmoid"),
        ("Qwen3_5", "layer_types", ["sliding_attention", "full_attention"]),
    ],
)
def test_a_variant_is_refused_by_its_key(architecture, key, value, tmp_path, device):
    model = random_model(architecture)
    save(model, tmp_path, dict(matrices_of(model)))
    with pytest.raises(SetupError, match=key):
        engines.start(tmp_path, device, overrides={"text_config": {key: value}})
