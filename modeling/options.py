"""Which model to load, and how. Each field of an options class is a flag and an `EPD_` environment variable."""

from dataclasses import dataclass
from typing import Annotated, Literal

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"


@dataclass(frozen=True)
class ModelOptions:
    model: Annotated[str, "A hub name or a folder."] = DEFAULT_MODEL
    revision: Annotated[str | None, "The hub branch, tag or commit."] = None
    dtype: Annotated[
        Literal["auto", "bfloat16", "float32"], "float32 is exact; auto is bfloat16 where the hardware computes in it."
    ] = "auto"
    device: Annotated[str, "auto, cpu, cuda or cuda:N."] = "auto"
    load_format: Annotated[Literal["auto", "dummy"], "dummy makes random weights from the configs alone."] = "auto"
    hf_overrides: Annotated[str | None, "A JSON object merged into config.json."] = None
    speech_to_text: Annotated[
        str, "The Whisper model that transcribes for a model with no audio tower; none refuses audio."
    ] = "openai/whisper-base"
    vision_fp8: Annotated[bool, "Run MiMo's vision tower in FP8: faster, and slightly different embeddings."] = False
    share_gpus: Annotated[bool, "Let ranks share a GPU where there are too few. Slow: for trying a layout."] = False
