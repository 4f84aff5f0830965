"""Tiny checkpoints made by transformers and stored as each publisher does, with that model as their oracle.

The quantised layouts are written here from the publishers' descriptions, and the oracle gets their exact values.
"""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.paths import MIMO_CHECKPOINT

BLOCK, WINDOW, VOCAB = 128, 12, 288
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}}
COMMON = {"vocab_size": VOCAB, "num_attention_heads": 8, "num_key_value_heads": 2, "num_experts_per_tok": 2}
COMMON |= {"max_position_embeddings": 1024, "eos_token_id": None, "bos_token_id": None}


@dataclass(frozen=True)
class Made:
    folder: Path
    oracle: torch.nn.Module

    def logits(self, prompt, answer):
        """Those behind each token of `answer`."""
        return self.forward([*prompt, *answer[:-1]]).logits[0, -len(answer) :]

    @torch.no_grad()
    def forward(self, token_ids, **options):
        """One pass with no cache."""
        token_ids, masks = torch.tensor([token_ids]), None
        if self.oracle.config.model_type == "mimo_v2_flash":  # some releases let the window see one key too many
            ages = torch.arange(token_ids.shape[1])[:, None] - torch.arange(token_ids.shape[1])
            seen = {"full_attention": ages >= 0, "sliding_attention": (ages >= 0) & (ages < WINDOW)}
            masks = {kind: mask.to(self.oracle.dtype).log()[None, None] for kind, mask in seen.items()}
        return self.oracle(input_ids=token_ids, attention_mask=masks, use_cache=False, **options)

    def in_bfloat16(self):
        options = {"attn_implementation": "eager", "dtype": torch.bfloat16}
        return Made(self.folder, type(self.oracle).from_pretrained(self.folder / "oracle", **options))

    def check(self, prompt, answer, logprobs):
        """A greedy answer, without letting a near-tie derail the comparison."""
        expected = self.logits(prompt, answer).log_softmax(-1)
        torch.testing.assert_close(torch.tensor(logprobs), expected[range(len(answer)), answer], atol=1e-3, rtol=0)
        torch.testing.assert_close(torch.tensor(logprobs), expected.amax(-1), atol=2e-3, rtol=0)


def prompt_of(length, seed=0):
    return torch.randint(256, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def tensors_of(folder):
    return {
        name: tensor.clone() for file in folder.glob("model*.safetensors") for name, tensor in load_file(file).items()
    }


def write(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return folder


def make(name, folder):
    """`name` is a family, then the layout of its files."""
    family, _, layout = name.partition("-")
    native, config, store = {"mimo": _mimo, "m2": _m2, "text01": _text01}[family](layout)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(native)
    for key, value in [*model.named_parameters(), *((k, v) for k, v in model.named_buffers() if "bias" in k)]:
        if value.dim() > 1:
            value.data.normal_(0, 1 if "embed" in key else 1.5 * value.shape[-1] ** -0.5)
        else:
            value.data.normal_("norm" in key, 1 if "sinks" in key else 0.2)
    model.save_pretrained(folder / "oracle")
    exact = tensors_of(folder / "oracle")
    write(folder, config, store(exact))
    save_file({key: value.contiguous().clone() for key, value in exact.items()}, folder / "oracle/model.safetensors")
    for file in MIMO_CHECKPOINT.glob("tokenizer*"):
        shutil.copyfile(file, folder / file.name)
    return Made(folder, type(model).from_pretrained(folder / "oracle", attn_implementation="eager").eval())


def _block_fp8(matrix):
    """The codes, their scales and their exact values. Scales differ widely, so that taking a neighbour's shows."""
    rows, columns = matrix.shape
    scales = 2 ** (3 * torch.rand(-(-rows // BLOCK), -(-columns // BLOCK))) * matrix.abs().max() / 448
    spread = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:rows, :columns]
    codes = (matrix / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


def _mxfp4(matrix):
    """As `_block_fp8`: two e2m1 codes to a byte, the first one low, and a biased exponent for each 32 inputs."""
    sizes, groups = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), matrix.unflatten(1, (-1, 32))
    exponents = (groups.abs().amax(2, keepdim=True) / 6).log2().ceil()
    nearest = ((groups.abs() / 2**exponents)[..., None] - sizes).abs().argmin(-1)
    codes = (nearest + 8 * (groups < 0)).flatten(1).to(torch.uint8)
    values = (sizes[nearest] * groups.sign() * 2**exponents).flatten(1)
    return codes[:, ::2] | codes[:, 1::2] << 4, (exponents[..., 0] + 127).to(torch.uint8), values


def _quantise(exact, pattern):
    """What is stored. `exact` takes the values that it stands for."""
    stored = dict(exact)
    for name in filter(re.compile(pattern).search, exact):
        stored[name], stored[f"{name}_scale_inv"], exact[name] = _block_fp8(exact[name])
    return stored


def _mimo(layout):
    """V2.5's proportions: a sliding layer has two KV heads in each chunk, and a full layer's chunk ends mid-block."""
    shared = COMMON | {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128}
    shared |= {"num_hidden_layers": 3, "head_dim": 192, "v_head_dim": 128, "n_routed_experts": 4}
    shared |= {"sliding_window": WINDOW, "attention_value_scale": 0.6, "norm_topk_prob": True}
    thetas = {"full_attention": 1e5, "sliding_attention": 100.0}
    native = transformers.MiMoV2FlashConfig(
        **shared,
        layer_types=["full_attention", "sliding_attention", "sliding_attention"],
        rope_parameters={
            kind: {"rope_type": "default", "rope_theta": theta, "partial_rotary_factor": 0.334}
            for kind, theta in thetas.items()
        },
    )
    config = shared | {"hybrid_layer_pattern": [0, 1, 1], "moe_layer_freq": [0, 1, 1], "layernorm_epsilon": 1e-5}
    config |= {"rope_theta": 1e5, "swa_rope_theta": 100.0, "partial_rotary_factor": 0.334}
    config |= {"swa_num_key_value_heads": 4, "add_swa_attention_sink_bias": True}
    config |= {"architectures": ["MiMoV2ForCausalLM" if "fused" in layout else "MiMoV2FlashForCausalLM"]}

    def store(exact):
        if layout == "requantised":
            return _quantise(exact, r"(gate|up|down|[qkv])_proj")
        stored = _quantise(exact, r"(gate|up|down)_proj") if "fp8" in layout else dict(exact)
        for layer in range(3):
            _chunk_qkv(exact, stored, f"model.layers.{layer}.self_attn.", layout)
        for name in filter(re.compile(r"experts\.\d").search, exact) if "mxfp4" in layout else ():
            del stored[f"{name}_scale_inv"]
            stored[name], stored[f"{name}_scale"], exact[name] = _mxfp4(exact[name])
        return stored

    if "mxfp4" in layout:  # V2.6
        described = FP8["quantization_config"] | {"store_dtype": "mxfp4", "mxfp4_block_size": 32}
        return native, config | {"quantization_config": described}, store
    return native, config | (FP8 if layout != "fused" else {}), store


def _chunk_qkv(exact, stored, prefix, layout):
    """Two training ranks each held [their queries | keys | values], and quantised that alone."""
    names = [f"{prefix}{part}_proj.weight" for part in "qkv"]
    rows = [len(exact[name]) // 2 for name in names]
    codes, scales = torch.cat([exact[name].unflatten(0, (2, -1)) for name in names], 1), None
    if "fp8" in layout:
        codes, scales, values = map(torch.stack, zip(*map(_block_fp8, codes), strict=True))
        exact.update(zip(names, (part.flatten(0, 1) for part in values.split(rows, 1)), strict=True))
    if "fused" in layout:
        for name in names:
            del stored[name]
        stored[f"{prefix}qkv_proj.weight"] = codes.flatten(0, 1)
        stored.update({} if scales is None else {f"{prefix}qkv_proj.weight_scale_inv": scales.flatten(0, 1)})
        return
    for name, part, scale in zip(
        names, codes.split(rows, 1), scales.split([-(-n // BLOCK) for n in rows], 1), strict=True
    ):
        stored[name], stored[f"{name}_scale_inv"] = part.flatten(0, 1), scale.flatten(0, 1)


def _m2(layout):
    """At TP 4 the KV heads are copied, and an expert's slice is three quarters of a block."""
    shared = COMMON | {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "head_dim": 64}
    shared |= {"num_local_experts": 4, "rms_norm_eps": 1e-6}
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    config = shared | FP8 | {"architectures": ["MiniMaxM2ForCausalLM"], "rope_theta": 1e4, "rotary_dim": 32}
    native = transformers.MiniMaxM2Config(**shared, rope_parameters=rope)
    return native, config, lambda exact: _quantise(exact, r"[qkvo]_proj|\.w[123]\.")


def _text01(layout):
    """transformers ignores `rotary_dim`, so it is right only for a model that rotates whole heads."""
    shared = COMMON | {"hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 4, "head_dim": 16}
    shared |= {"num_local_experts": 4, "rms_norm_eps": 1e-5, "rope_theta": 1e4, "rotary_dim": 16}
    kinds, factors = [0, 0, 1, 0], {"linear_attn": (2.0, 0.8), "full_attn": (1.7, 1.2), "mlp": (2.3, 0.9)}
    numbers = [
        (part, x, value) for part, two in factors.items() for x, value in zip(("alpha", "beta"), two, strict=True)
    ]
    hf = {f"{part}_{x}_factor": value for part, x, value in numbers}
    hf["layer_types"] = ["full_attention" if kind else "linear_attention" for kind in kinds]
    original = {f"layernorm_{part.replace('attn', 'attention')}_{x}": value for part, x, value in numbers}
    original |= {"attn_type_list": kinds, "postnorm": True, "architectures": ["MiniMaxText01ForCausalLM"]}
    config = shared | (hf | {"architectures": ["MiniMaxForCausalLM"]} if layout == "hf" else original)
    return transformers.MiniMaxConfig(**shared, **hf), config, dict
