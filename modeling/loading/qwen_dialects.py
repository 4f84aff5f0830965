"""Qwen's models as their publisher, transformers and quantisers store them, translated to one set of keys and names.

Stacked experts are shown as separate matrices, which is how the quantised releases store them.
"""

import re
from collections.abc import Collection
from functools import partial
from typing import Any

from modeling.loading.checkpoint import Checkpoint, Config

_STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(_scale_inv)?")
_PIECES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_BODY = r"^model\.(language_model\.)*"  # text-only models have none of these, and some releases of transformers three
_EXPERT_LAST = re.compile(r"\.experts\.(\w+_proj)\.(\d+)\.")  # ModelOpt numbers each projection's experts
# transformers 4.49 saves only the values that differ from these. Fine-tunes and AWQ releases date from it.
_QWEN2_5_VISION = {
    "depth": 32,
    "hidden_size": 3584,
    "intermediate_size": 3420,
    "out_hidden_size": 3584,
    "num_heads": 16,
    "patch_size": 14,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "tokens_per_second": 4,
    "window_size": 112,
    "fullatt_block_indexes": [7, 15, 23, 31],
}


def translate_config(config: Config) -> Config:
    """Always with a `text_config`, which the publisher's Qwen2.5-VL and text-only models lack."""
    config = _without_nulls(config)
    text = config.get("text_config", {})
    if "hidden_size" not in text:  # it is absent, or holds only --hf-overrides
        text = {key: value for key, value in config.items() if key not in ("text_config", "vision_config")} | text
    if "num_local_experts" in text:  # transformers 5's name
        text = {"num_experts": text["num_local_experts"]} | text
    tied = config.get("tie_word_embeddings", text.get("tie_word_embeddings", False))
    if _is_qwen2_5(config):
        text = {key: value for key, value in text.items() if key != "attention_bias"}  # MiMo-VL's; it always has one
        tied = tied or text.get("tie_word_embeddings", False)  # as transformers reads it
        config = config | {"vision_config": _QWEN2_5_VISION | config.get("vision_config", {})}
    return config | {"text_config": text, "tie_word_embeddings": tied}


def read_media_settings(checkpoint: Checkpoint) -> tuple[Config, Config]:
    """The image processor's, and the video processor's if there is one. transformers 5 saves both in one file."""
    both = checkpoint.json("processor_config.json", optional=True)
    image = both.get("image_processor") or checkpoint.json("preprocessor_config.json")
    video = both.get("video_processor") or checkpoint.json("video_preprocessor_config.json", optional=True)
    return _with_areas(image), _with_areas(video)


def translate_tensors(names: Collection[str], config: Config) -> dict[str, Any]:
    """Each name that the models ask for, with the stored tensors that it is made from, and how."""
    views: dict[str, Any] = {}
    text = config["text_config"]
    body, tower = ("model.", "visual.") if _is_qwen2_5(config) else ("model.language_model.", "model.visual.")
    for stored in names:
        name = re.sub(_BODY, body, stored).replace(f"{body}visual.", tower)
        name = _EXPERT_LAST.sub(r".experts.\2.\1.", name)
        if stack := _STACK.fullmatch(name):
            experts, kind, scale = stack.groups("")
            owner = stored.rpartition(".")[0]
            sources = stored, f"{owner}.gate_up_proj", f"{owner}.down_proj"
            for expert in range(text.get("num_experts", 0)):
                for index, piece in enumerate(_PIECES[kind]):
                    cut = partial(_cut, text["hidden_size"], expert, index, len(_PIECES[kind]))
                    views[f"{experts}.{expert}.{piece}.weight{scale}"] = sources, cut
        else:
            views[name] = (stored,), None
    return views


def _is_qwen2_5(config: Config) -> bool:
    return config["architectures"][0].startswith("Qwen2_5")


def _without_nulls(config: Config) -> Config:
    """At any depth."""
    kept = {key: value for key, value in config.items() if value is not None}
    return kept | {key: _without_nulls(value) for key, value in kept.items() if isinstance(value, dict)}


def _with_areas(settings: Config) -> Config:
    """`size` holds areas, despite its keys' names, and the older keys win over it."""
    size = settings.get("size") or {}
    areas = {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")}
    return {key: value for part in (areas, size, settings) for key, value in part.items() if value is not None}


def _cut(hidden: int, expert: int, index: int, count: int, stack: Any, gate_up: Any, down: Any) -> Any:
    """Qwen3-VL stores [experts, in, out], and Qwen3.5 [experts, out, in]. One stack may be square, but not both."""
    is_transposed = gate_up.shape[1] == hidden == down.shape[2]
    matrix = stack[expert : expert + 1].flatten(0, 1)
    return (matrix.T if is_transposed else matrix).tensor_split(count)[index]
