"""The rotary embedding of a draft model that has a config of its own, as transformers applies it to a Llama."""

import math

import torch
from torch import Tensor

from llm_service.models.decoder import require, rope_settings
from modeling.loading.checkpoint import Config
from modeling.rotary import frequencies, yarn


def read_rotary(config: Config, width: int, device: torch.device, theta: float | None = None) -> tuple[Tensor, float]:
    """The frequencies for heads of `width`, and the factor on attention scores. `theta` replaces the config's."""
    rope = rope_settings(config, "yarn")
    rope["rope_theta"] = theta or rope.get("rope_theta") or 1e4
    if rope["type"] == "default":
        return frequencies(int(width * rope.get("partial_rotary_factor", 1)), rope["rope_theta"], device), 1.0
    require(rope, partial_rotary_factor=1)
    return yarn(width, rope, device), _amplitude(rope) ** 2


def _amplitude(rope: Config) -> float:
    """What YaRN multiplies both queries and keys by."""

    def growth(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(rope["factor"])

    if rope.get("attention_factor"):
        return rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return growth(rope["mscale"]) / growth(rope["mscale_all_dim"])
    return growth(1)
