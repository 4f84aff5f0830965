"""Kimi K2.5 as transformers and NVIDIA store it, translated to the publisher's config keys and tensor names."""

import re
from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from modeling.weights import View

_VISION_KEYS = {
    "hidden_size": "vt_hidden_size",
    "intermediate_size": "vt_intermediate_size",
    "num_attention_heads": "vt_num_attention_heads",
    "num_hidden_layers": "vt_num_hidden_layers",
    "pos_emb_height": "init_pos_emb_height",
    "pos_emb_width": "init_pos_emb_width",
}
_BLOCK = r"^model\.vision_tower\.layers\.(\d+)\."
_RENAMES = [  # the first that matches
    (r"^model\.language_model\.", "language_model.model."),
    (r"^language_model\.layers\.", "language_model.model.layers."),  # early NVFP4 revisions
    (r"^lm_head\.", "language_model.lm_head."),
    (_BLOCK + r"norm1\.", r"vision_tower.encoder.blocks.\1.norm0."),
    (_BLOCK + r"norm2\.", r"vision_tower.encoder.blocks.\1.norm1."),
    (_BLOCK + r"mlp\.fc1\.", r"vision_tower.encoder.blocks.\1.mlp.fc0."),
    (_BLOCK + r"mlp\.fc2\.", r"vision_tower.encoder.blocks.\1.mlp.fc1."),
    (_BLOCK + r"attn\.proj\.", r"vision_tower.encoder.blocks.\1.wo."),
    (_BLOCK + r"attn\.[qkv]_proj\.", r"vision_tower.encoder.blocks.\1.wqkv."),
    (r"^model\.vision_tower\.final_layernorm\.", "vision_tower.encoder.final_layernorm."),
    (r"^model\.(vision_tower\.patch_embed\.pos_emb)\.position_embeddings", r"\1.weight"),
    (r"^model\.mm_projector\.in_proj\.", "mm_projector.proj.0."),
    (r"^model\.mm_projector\.out_proj\.", "mm_projector.proj.2."),
    (r"^model\.(vision_tower|mm_projector)\.", r"\1."),
]


def translate_config(config: dict[str, Any]) -> dict[str, Any]:
    vision = config["vision_config"]
    if "image_token_id" not in config or "vt_hidden_size" in vision:
        return config
    vision = vision | {new: vision[old] for old, new in _VISION_KEYS.items()}
    vision["text_hidden_size"] = config["text_config"]["hidden_size"]
    vision["projector_ln_eps"] = config.get("projection_layer_norm_eps", 1e-5)
    return config | {"vision_config": vision, "media_placeholder_token_id": config["image_token_id"]}


def translate_tensors(names: Collection[str], config: dict[str, Any]) -> dict[str, "View"]:
    """Each of the publisher's names, with the stored tensors that it is made from, and how."""
    views: dict[str, View] = {}
    renames = [(re.compile(pattern), to) for pattern, to in _RENAMES]
    for stored in names:
        name = next((pattern.sub(to, stored) for pattern, to in renames if pattern.match(stored)), stored)
        experts, _, stack = name.rpartition(".")
        if name != stored and ".wqkv." in name:
            parts = tuple(re.sub(r"[qkv]_proj", f"{part}_proj", stored) for part in "qkv")
            views[name] = parts, partial(_fuse_qkv, config["vision_config"]["vt_num_attention_heads"])
        elif experts.endswith(".experts"):
            pieces = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
            for expert in range(config["text_config"]["n_routed_experts"]):
                for index, piece in enumerate(pieces):
                    views[f"{experts}.{expert}.{piece}.weight"] = (stored,), partial(_cut, expert, index, len(pieces))
        else:
            views[name] = (stored,), None
    return views


def _fuse_qkv(num_heads: int, q: "Tensor", k: "Tensor", v: "Tensor") -> "Tensor":
    """transformers lists each head's even query and key channels before its odd ones."""
    import torch

    return torch.cat([*(x.unflatten(0, (num_heads, 2, -1)).transpose(1, 2).flatten(0, 2) for x in (q, k)), v])


def _cut(expert: int, index: int, count: int, stack: "Tensor") -> "Tensor":
    return stack[expert : expert + 1].flatten(0, 1).tensor_split(count)[index]
