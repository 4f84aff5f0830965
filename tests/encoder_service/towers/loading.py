"""Checkpoints and media, brought to a tower by the real processors."""

import torch

from modeling.device import choose_dtype
from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from processors.base import load_processor
from processors.layout import Rows
from processors.options import MediaLimits, MediaOptions


def open_checkpoint(model, **options):
    return Checkpoint(ModelOptions(str(model), **options))


def load_tower(tower_class, checkpoint, device, dtype="float32"):
    return tower_class(checkpoint, device, choose_dtype(dtype, device))


def units_of(layout, tower="vision"):
    """Each unit once, in prompt order, with its source."""
    units = dict.fromkeys(piece.unit for piece in layout.pieces if isinstance(piece, Rows))
    return [(unit, layout.sources[unit.source]) for unit in units if unit.tower == tower]


def load_media(checkpoint, modality, path, tower="vision", **options):
    processor = load_processor(checkpoint, "float32", MediaLimits())
    layout = processor.plan(modality, path.read_bytes(), MediaOptions(**options))
    return [processor.load(unit, source) for unit, source in units_of(layout, tower)]


def assert_within(found, expected, tolerance):
    found = found if isinstance(found, torch.Tensor) else torch.cat(list(found))
    torch.testing.assert_close(found.cpu().to(expected.dtype), expected, atol=tolerance, rtol=0)
