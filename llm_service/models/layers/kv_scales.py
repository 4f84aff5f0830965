"""Calibrated scales for an FP8 KV cache, from a checkpoint or from a file. Without either they are 1."""

import json
import math
from pathlib import Path

from modeling.loading.weights import Weights
from protocol.errors import SetupError

_OWNERS = ("attn.", "qkv_proj.", "kv_b_proj.")  # other modules that exporters hang the scales on


def read_kv_scales(weights: Weights) -> tuple[float, float]:
    """K's and V's, under any of their spellings."""

    def read(part: str) -> float:
        names = [*(f"{owner}{part}_scale" for owner in ("", f"{part}_proj.", *_OWNERS)), "kv_scale"]
        names.append(f"{part}_proj.output_scale")  # Quark's
        found = [weights.number(name) for name in names if weights.has(name, published=False)]
        return found[0] if found and found[0] > 0 else 1.0  # exporters write -1 for "not calibrated"

    return read("k"), read("v")


def read_scales_file(path: str, num_layers: int) -> list[float]:
    """One scale a layer, from SGLang's format. Its ranks' largest is taken, which suits any number of ranks."""
    try:
        ranks = json.loads(Path(path).read_bytes())["kv_cache"]["scaling_factor"].values()
        scales = [max(float(rank[str(layer)]) for rank in ranks) for layer in range(num_layers)]
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        scales = []
    if not scales or not all(0 < scale < math.inf for scale in scales):
        raise SetupError(
            f"{path} must give a positive scale for each of {num_layers} layers, "
            'as {"kv_cache": {"scaling_factor": {"<rank>": {"<layer>": 0.02}}}}.'
        )
    return scales
