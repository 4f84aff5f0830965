"""Tiny Qwen checkpoints made by transformers and stored as the publisher does, with that model as their oracle."""

import json
import re

import torch
import transformers

from tests.llm_service.models.made import VOCAB, Made, write

TEXT = {"vocab_size": VOCAB, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 32}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024, "rms_norm_eps": 1e-6}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_conv_kernel_dim": 4}
DELTA |= {"linear_key_head_dim": 32, "linear_value_head_dim": 64, "layer_types": ["linear_attention", "full_attention"]}
VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "out_hidden_size": 128}
TOKENS = {"image_token_id": 280, "video_token_id": 281, "vision_start_token_id": 282, "vision_end_token_id": 283}


def rope(sections, **others):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, **others}}


QWEN3 = TEXT | rope([6, 5, 5], mrope_interleaved=True)
QWEN3_5 = TEXT | DELTA | rope([2, 1, 1], mrope_interleaved=True, partial_rotary_factor=0.25)
ARCHITECTURES = {
    "Qwen2_5_VL": (TEXT | rope([4, 6, 6]), {"fullatt_block_indexes": [1]}),
    "Qwen3VL": (QWEN3, {"deepstack_visual_indexes": [0]}),
    "Qwen3VLMoe": (QWEN3 | MOE, {"deepstack_visual_indexes": [0]}),
    "Qwen3_5": (QWEN3_5, {}),
    "Qwen3_5Moe": (QWEN3_5 | MOE | {"shared_expert_intermediate_size": 256}, {}),
}


def random_model(architecture, **text_changes):
    text, vision = ARCHITECTURES[architecture]
    kind = getattr(transformers, f"{architecture}ForConditionalGeneration")
    config = kind.config_class(text_config=text | text_changes, vision_config=VISION | vision, **TOKENS)
    config.architectures = [kind.__name__]
    torch.manual_seed(0)
    model = kind._from_config(config, attn_implementation="eager").eval()
    for key, value in model.named_parameters():
        if value.dim() > 1:
            value.data.normal_(0, 1 if "embed_tokens" in key else 1.2 * value.shape[-1] ** -0.5)
        else:
            adds_one = "3_5" in architecture and "linear_attn" not in key
            value.data.normal_("norm" in key and not adds_one, 0.2)
    return model


def matrices_of(model):
    """Each tensor under the name that it has where experts are stored apart. They are views of the model's own."""
    for name, tensor in model.state_dict().items():
        if stack := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name):
            pieces = stack[2].split("_")
            for expert, matrix in enumerate(tensor):
                for piece, part in zip(pieces, matrix.chunk(len(pieces)), strict=True):
                    yield f"{stack[1]}.{expert}.{piece}_proj.weight", part
        else:
            yield name, tensor


def stacked(tensors, *, transposed):
    """Separate experts, and their block scales, back in stacks."""
    stored = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for first in filter(None, (re.fullmatch(r"(.*\.experts)\.0\.down_proj\.weight(.*)", name) for name in tensors)):
        for kind in ("gate_up", "down"):
            names = [[f"{first[1]}.{e}.{p}_proj.weight{first[2]}" for p in kind.split("_")] for e in range(4)]
            stack = torch.stack([torch.cat([tensors[name] for name in pieces]) for pieces in names])
            stored[f"{first[1]}.{kind}_proj{first[2]}"] = stack.mT if transposed else stack
    return stored


def save(model, folder, tensors, **config):
    write(folder, json.loads(model.config.to_json_string(use_diff=False)) | config, tensors)
    return Made(folder, model)
