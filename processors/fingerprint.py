"""Names a model by what it computes, not by where its files are, and without reading its weights."""

import hashlib
import json
from pathlib import Path
from typing import Any

from modeling.checkpoint import Checkpoint
from protocol.units import Fingerprint

RECIPE_VERSION = 1  # raise it when the same recipe comes to mean other pixels or samples


def take_fingerprint(checkpoint: Checkpoint, dtype: str, settings: Any, transcribes: bool) -> Fingerprint:
    """`settings` is whatever the family reads from files other than config.json."""
    model = f"{checkpoint.family.name} config {_digest(checkpoint.config)}"
    folder = checkpoint.file("config.json").parent.resolve()
    if checkpoint.options.load_format == "dummy":
        model += ", dummy weights"
    elif folder.parent.name == "snapshots":  # the hub's cache names this folder after the commit
        model += f", commit {folder.name[:16]}"
    preprocessing = f"version {RECIPE_VERSION}, settings {_digest(settings)}"
    if transcribes:
        speech = checkpoint.options.speech_to_text
        config = Path(speech).expanduser() / "config.json"
        preprocessing += f", speech {_digest(config.read_text()) if config.is_file() else speech}"
    return Fingerprint(model, dtype, preprocessing)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
