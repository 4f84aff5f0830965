"""Writes this folder: one tiny Qwen3.5, packed by each quantiser's own code. README.md lists what must be installed.

python -m tests.data.quantised.write
"""

import copy
import importlib.machinery
import importlib.util
import json
import re
import sys
import tempfile
import types
from functools import cache, partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.llm_service.models.made import Made, prompt_of
from tests.llm_service.models.made_qwen import matrices_of, random_model, rope

HERE = Path(__file__).parent
GROUP = 64
DECODER = r".*\.layers\..*(_proj|in_proj_qkv|in_proj_z)\.weight"
EVERY_LINEAR = r".*(_proj|in_proj_.*|gate|lm_head|qkv|attn\.proj|linear_fc.)\.weight"
TOWER_MATRIX = "model.visual.blocks.0.mlp.linear_fc2.weight"
SIZES = {"hidden_size": 64, "head_dim": 16, "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SIZES |= {"shared_expert_intermediate_size": 128, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
SIZES |= {"linear_num_value_heads": 4} | rope([2, 1, 1], mrope_interleaved=True, partial_rotary_factor=0.5)


def linear_of(matrix):
    layer = torch.nn.Linear(matrix.shape[1], len(matrix), bias=False)
    layer.weight.data = matrix.clone()
    return layer


@cache
def import_alone(module):
    """Without its packages' `__init__`, which need an older transformers."""
    root = Path(importlib.util.find_spec(module.split(".")[0]).submodule_search_locations[0]).parent
    for package in (module.rsplit(".", depth)[0] for depth in range(1, module.count(".") + 1)):
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = [str(root / package.replace(".", "/"))]
        sys.modules[package].__spec__ = importlib.machinery.ModuleSpec(package, None, is_package=True)
    return importlib.import_module(module)


def grid_of(matrix, symmetric):
    """Scales [rows, groups] that float16 holds, zero points, and the matrix rounded to them."""
    groups = matrix.unflatten(1, (-1, GROUP))
    groups = groups if symmetric else groups + groups.std() * (torch.rand(*groups.shape[:2], 1) - 0.5)
    low, high = (-groups.abs().amax(2), groups.abs().amax(2)) if symmetric else groups.aminmax(dim=2)
    scales = ((high - low) / 15).half().float()
    zeros = torch.full_like(scales, 8) if symmetric else (-low / scales).round().clamp(1, 15)
    codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 15)
    return scales, zeros, ((codes - zeros[..., None]) * scales[..., None]).flatten(1)


def awq():
    gemm = import_alone("awq.modules.linear.gemm")

    def pack(matrix):
        scales, zeros, rounded = grid_of(matrix, symmetric=False)
        layer = gemm.WQLinear_GEMM.from_linear(linear_of(rounded), 4, GROUP, False, scales.T, zeros.T)
        return layer.state_dict(), gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, GROUP).T

    return lambda: transformers.AwqConfig(group_size=GROUP).to_dict(), pack


def gptq(symmetric):
    kind = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda_old").QuantLinear

    def pack(matrix):
        scales, zeros, rounded = grid_of(matrix, symmetric)
        layer = kind(4, GROUP, matrix.shape[1], len(matrix), bias=True, weight_dtype=torch.float32)
        layer.pack(linear_of(rounded), scales, zeros, None)
        values = layer(torch.eye(matrix.shape[1])).T
        return layer.half().state_dict(), values

    return lambda: transformers.GPTQConfig(4, group_size=GROUP, sym=symmetric).to_dict(), pack


def nf4(nested):
    import bitsandbytes as bnb

    def pack(matrix):
        layer = bnb.nn.Linear4bit(matrix.shape[1], len(matrix), False, compress_statistics=nested, quant_type="nf4")
        layer.load_state_dict({"weight": matrix})
        layer.to("cpu")
        return layer.state_dict(), bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)

    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": nested}
    return lambda: transformers.BitsAndBytesConfig(**settings).to_dict(), pack


def quark(spec_name, **settings):
    from quark.torch import ModelQuantizer, export_safetensors
    from quark.torch.quantization.config import config as specs

    spec = getattr(specs, spec_name)(is_dynamic=False, **settings).to_quantization_spec()
    saved = {}

    class Holder(transformers.PreTrainedModel):
        config_class = transformers.PreTrainedConfig

    def pack(matrix):
        model = Holder(transformers.PreTrainedConfig())
        model.layer = linear_of(matrix)
        model.norm = torch.nn.LayerNorm(1)  # transformers saves no model that lacks floats
        quantizer = ModelQuantizer(specs.QConfig(global_quant_config=specs.QLayerConfig(weight=spec)))
        model = quantizer.freeze(quantizer.quantize_model(model))
        values = model.layer(torch.eye(matrix.shape[1])).T
        with tempfile.TemporaryDirectory() as folder:
            export_safetensors(model, folder)
            saved.update(json.loads(Path(folder, "config.json").read_text())["quantization_config"])
            tensors = load_file(Path(folder, "model.safetensors"))
        return {
            name.removeprefix("layer."): tensor.clone() for name, tensor in tensors.items() if "layer." in name
        }, values

    return lambda: saved, pack


def compressed_tensors(preset, **changes):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = weights = scheme.weights.model_copy(update=changes)
    saved = {}

    def pack(matrix):
        model = torch.nn.Sequential(layer := linear_of(matrix))
        quantization.apply_quantization_config(model, quantization.QuantizationConfig(config_groups={"all": scheme}))
        rows, groups = layer.weight_scale.shape
        low, high = (
            f(matrix.view(rows, -1, groups, matrix.shape[1] // groups), (1, 3)) for f in (torch.amin, torch.amax)
        )
        overall = None
        if hasattr(layer, "weight_global_scale"):
            overall = layer.weight_global_scale.data = generate_gparam(low.min(), high.max())
        scales, zeros = calculate_qparams(low, high, weights, overall)
        layer.weight_scale.data = scales.float()
        if not weights.symmetric:
            layer.weight_zero_point.data = zeros
        values = quantization.fake_quantize(matrix, scales.float(), zeros, weights, global_scale=overall)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        with tempfile.TemporaryDirectory() as folder:
            compressor.update_config(folder)
            saved.update(json.loads(Path(folder, "config.json").read_text())["quantization_config"])
        return layer.state_dict(), values

    return lambda: saved, pack


def modelopt():
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    def pack(matrix):
        packed, scale, overall = NVFP4QTensor.quantize(matrix, 16)
        values = packed.dequantize(torch.float32, scale=scale, double_scale=overall, block_sizes={-1: 16})
        stored = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": overall}
        return stored | {"input_scale": torch.tensor(0.01)}, values

    described = {"quant_algo": "NVFP4", "group_size": 16, "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    return lambda: convert_hf_quant_config_format({"quantization": described}), pack


FORMATS = {
    "awq": awq,
    "gptq": partial(gptq, symmetric=True),
    "gptq-zero-points": partial(gptq, symmetric=False),
    "nf4": partial(nf4, nested=False),
    "nf4-nested": partial(nf4, nested=True),
    "quark-fp8-tensor": partial(quark, "FP8E4M3PerTensorSpec"),
    "quark-fp8-channel": partial(quark, "FP8E4M3PerChannelSpec", ch_axis=0),
    "quark-mxfp4": partial(quark, "OCP_MXFP4Spec", ch_axis=-1),
    "compressed-int4-zero-points": partial(compressed_tensors, "W4A16_ASYM", group_size=GROUP),
    "compressed-fp8-channel": partial(compressed_tensors, "FP8_DYNAMIC"),
    "compressed-fp8-block": partial(compressed_tensors, "FP8_BLOCK", block_structure=[32, 32]),
    "compressed-nvfp4": partial(compressed_tensors, "NVFP4A16"),
    "compressed-mxfp4": partial(compressed_tensors, "MXFP4A16"),
    "modelopt-nvfp4": modelopt,
}


def write(name, original):
    """Only the packed tensors. bitsandbytes takes every linear layer, as it does when nothing is excluded."""
    model, (describe, pack) = copy.deepcopy(original), FORMATS[name]()
    stored = {}
    for key, matrix in matrices_of(model):
        if re.fullmatch(EVERY_LINEAR if name == "nf4-nested" else DECODER, key):
            parts, values = pack(matrix.clone())
            assert (values - matrix).norm() < 0.5 * matrix.norm(), key
            matrix.copy_(values)
            stored |= {key.removesuffix("weight") + part: tensor.detach() for part, tensor in parts.items()}
    stored["expected.logits"] = Made(HERE, model).logits(prompt_of(24), prompt_of(4, seed=1))
    stored["expected.tower_matrix"] = model.state_dict()[TOWER_MATRIX]
    metadata = {"quantization_config": json.dumps(describe())}
    save_file({k: v.contiguous().clone() for k, v in stored.items()}, HERE / f"{name}.safetensors", metadata)


@torch.no_grad()
def main():
    model = random_model("Qwen3_5Moe", **SIZES).bfloat16()
    model.config.vision_config.update({"out_hidden_size": 64, "num_position_embeddings": 16, "patch_size": 4})
    model.model.visual = type(model.model.visual)(model.config.vision_config).bfloat16()
    model.config.to_json_file(HERE / "config.json", use_diff=False)
    save_file({name: tensor.contiguous().clone() for name, tensor in matrices_of(model)}, HERE / "plain.safetensors")
    exact = type(model)._from_config(model.config, attn_implementation="eager", dtype=torch.float32).eval()
    exact.load_state_dict(model.state_dict())
    for name in sys.argv[1:] or FORMATS:
        write(name, exact)


if __name__ == "__main__":
    main()
