"""Names a model by what it computes, not by where its files are, and from a small part of its weights."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from modeling.loading.checkpoint import Checkpoint
from protocol.errors import SetupError
from protocol.units import Fingerprint

RECIPE_VERSION = 2  # raise it when the same recipe comes to mean other pixels or samples
SAMPLE_BYTES = 1024  # of each tensor: training changes all of it


def take_fingerprint(
    checkpoint: Checkpoint, dtype: str, settings: Any, tensors: dict[str, str], transcribes: bool
) -> Fingerprint:
    """`settings` is whatever the family reads from files other than config.json.

    `tensors` gives, for each folder of weights, a pattern for the names of those that belong to a tower.
    """
    model = f"{checkpoint.family.name} config {_digest(checkpoint.config)}"
    if checkpoint.options.load_format == "dummy":
        model += ", dummy weights"
    else:
        model += f", towers {_digest([_sample(checkpoint, *where) for where in tensors.items()])}"
    if checkpoint.options.vision_fp8:
        model += ", --vision-fp8"
    preprocessing = f"version {RECIPE_VERSION}, settings {_digest(settings)}"
    if transcribes:
        speech = checkpoint.options.speech_to_text
        config = Path(speech).expanduser() / "config.json"
        if config.is_file():
            speech = _digest(config.read_text())
        preprocessing += f", speech {speech}"
    return Fingerprint(model, dtype, preprocessing)


def _sample(checkpoint: Checkpoint, folder: str, pattern: str) -> dict[str, str]:
    """A hash from the middle of each tensor that matches. It opens only the shards that an encoder needs anyway."""
    files = checkpoint.json(f"{folder}model.safetensors.index.json", optional=True).get("weight_map")
    shards = {file for name, file in (files or {}).items() if re.match(pattern, name)}
    if not files and checkpoint.find(f"{folder}model.safetensors"):
        shards = {"model.safetensors"}
    checkpoint.download({folder + shard for shard in shards})
    samples = {}
    for shard in shards:
        try:
            with checkpoint.file(folder + shard).open("rb") as file:
                header = file.read(min(int.from_bytes(file.read(8), "little"), 100 << 20))
                for name, tensor in json.loads(header).items():
                    if re.match(pattern, name):
                        start, end = tensor["data_offsets"]
                        middle = (start + end) // 2
                        file.seek(8 + len(header) + middle)
                        samples[name] = hashlib.sha256(file.read(min(SAMPLE_BYTES, end - middle))).hexdigest()
        except ValueError:
            raise SetupError(f"{shard} of {checkpoint.name} is damaged or cut short. Download it again.") from None
    return samples


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
