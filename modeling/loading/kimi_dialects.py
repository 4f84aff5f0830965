"""Kimi K2.5 as transformers and NVIDIA store it, translated to the publisher's config keys and tensor names."""

import re
from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

    from modeling.loading.checkpoint import Checkpoint
    from modeling.loading.weights import View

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
    (r"^language_model\.(layers|embed_tokens|norm)\.", r"language_model.model.\1."),  # early NVFP4 revisions
    # `save_pretrained` means to restore the publisher's names, and gets these two wrong.
    (r"^language_model\.model\.blocks\.", "language_model.model.layers."),
    (r"^vision_tower\.encoder\.patch_embed\.", "vision_tower.patch_embed."),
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
    """A config that transformers saved again has both spellings, and only the publisher's holds its own values."""
    vision = config.get("vision_config")
    if "image_token_id" not in config or not isinstance(vision, dict):
        return config
    translated = {new: vision[old] for old, new in _VISION_KEYS.items() if old in vision}
    translated["text_hidden_size"] = config.get("text_config", {}).get("hidden_size")
    translated["projector_ln_eps"] = config.get("projection_layer_norm_eps", 1e-5)
    return {"media_placeholder_token_id": config["image_token_id"]} | config | {"vision_config": translated | vision}


def media_settings(checkpoint: "Checkpoint") -> dict[str, Any]:
    """The publisher's `media_proc_cfg`, or the same from the files of transformers' image and video processors."""
    image = checkpoint.json("preprocessor_config.json", optional=True)
    if "media_proc_cfg" in image:
        return image["media_proc_cfg"]
    both = checkpoint.json("processor_config.json", optional=True)
    image = both.get("image_processor") or checkpoint.json("preprocessor_config.json")
    video = both.get("video_processor") or checkpoint.json("video_preprocessor_config.json", optional=True)
    return {  # a file may leave out what equals transformers' default
        "image_mean": image.get("image_mean", [0.5] * 3),
        "image_std": image.get("image_std", [0.5] * 3),
        "patch_size": image.get("patch_size", 14),
        "merge_kernel_size": image.get("merge_size", 2),
        "patch_limit_on_one_side": image.get("size", {}).get("max_height", 512),
        "in_patch_limit": image.get("max_patches", 16384),
        "in_patch_limit_each_frame": video.get("max_patches", 4096),
        "temporal_merge_kernel_size": video.get("temporal_patch_size", 4),
        "sample_fps": video.get("fps", 2),
    }


def translate_tensors(names: Collection[str], config: dict[str, Any]) -> dict[str, "View"]:
    """Each of the publisher's names, with the stored tensors that it is made from, and how."""
    views: dict[str, View] = {}
    renames = [(re.compile(pattern), to) for pattern, to in _RENAMES]
    for stored in names:
        name = stored
        if not stored.startswith("language_model.model.layers."):  # as 200,000 of the publisher's do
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
