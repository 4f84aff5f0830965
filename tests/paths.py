"""Where the test data and models are."""

import os
from pathlib import Path

DATA = Path(__file__).parent / "data"
MEDIA = DATA / "media"
MIMO = DATA / "mimo-v2.5-tiny"
KIMI = DATA / "kimi-k2.5-tiny"
MIMO_CHECKPOINT = MIMO / "checkpoint"
SMOLVLM = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"

# Optional: a folder with more tiny checkpoints (`golden/`) and the publishers' configs (`models/published/`).
REFERENCE = Path(os.environ["EPD_TEST_REFERENCE"]) if os.environ.get("EPD_TEST_REFERENCE") else None
