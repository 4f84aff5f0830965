"""Conversations with media, planned and encoded in the test's own process, as requests for an engine."""

from dataclasses import dataclass
from functools import cache

import torch

from encoder_service.towers.base import load_towers
from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from processors.base import load_processor
from processors.options import MediaLimits, MediaOptions
from processors.text.prompt import PromptBuilder, media_parts
from protocol.generation import Submit
from tests import goldens


@dataclass(frozen=True)
class Encoded:
    case: goldens.Case
    prompt: object
    pixels: list  # of each span
    rows: dict  # by unit key

    def submit(self, sampling, salt=""):
        prompt = self.prompt
        positions = prompt.rotary_positions
        return Submit(self.case.name, prompt.token_ids, prompt.spans, sampling, salt, rotary_positions=positions)


@cache
@torch.inference_mode()
def encode_cases(folder, device, dtype="float32", model=None):
    """The golden in `folder`, through the processor and tower of `model` or else its own. Each case is one batch."""
    checkpoint = Checkpoint(ModelOptions(str(model or folder)))
    processor = load_processor(checkpoint, dtype, MediaLimits())
    builder = PromptBuilder(checkpoint, processor)
    tower = load_towers(checkpoint, device, getattr(torch, dtype))["vision"]
    found = []
    for case in goldens.media_cases(folder):
        layouts = [
            processor.plan(modality, (folder / part[part["type"]]["url"]).read_bytes(), MediaOptions())
            for _, modality, part in media_parts(case.messages)
        ]
        prompt = builder.build(case.messages, layouts)
        keys = [span.key for span in prompt.spans]
        pixels = [processor.load(prompt.work[key].unit, prompt.work[key].source) for key in keys]
        rows = [unit.cpu() for unit in tower(pixels)] if pixels else []
        found.append(Encoded(case, prompt, pixels, dict(zip(keys, rows, strict=True))))
    return found


def embeddings_of(cases):
    rows = {key: unit for case in cases for key, unit in case.rows.items()}
    return {key: memoryview(unit.contiguous().view(torch.uint8).flatten().numpy()) for key, unit in rows.items()}
