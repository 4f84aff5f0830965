"""Builds processors and small media files for the tests."""

import io
from fractions import Fraction

import av
import numpy as np

from modeling.checkpoint import Checkpoint
from modeling.options import ModelOptions
from processors.base import load_processor
from processors.layout import Rows
from processors.options import MediaLimits, MediaOptions
from tests.paths import KIMI, MIMO_CHECKPOINT, SMOLVLM

MODELS = {"smolvlm": SMOLVLM, "mimo": MIMO_CHECKPOINT, "kimi": KIMI}


def make_processor(model, limits=None, dtype="float32", **options):
    checkpoint = Checkpoint(ModelOptions(model=str(MODELS.get(model, model)), **options))
    return load_processor(checkpoint, dtype, limits or MediaLimits())


def units_of(layout, tower=None):
    units = {piece.unit.key: piece.unit for piece in layout.pieces if isinstance(piece, Rows)}
    return [unit for unit in units.values() if tower in (None, unit.tower)]


def load_all(processor, layout, tower=None):
    return [processor.load(unit, layout.sources[unit.source]) for unit in units_of(layout, tower)]


def plan(processor, modality, file, **options):
    return processor.plan(modality, file if isinstance(file, bytes) else file.read_bytes(), MediaOptions(**options))


def save(image, format, **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def make_video(format, codec, options=None, count=60, rate=10, pix_fmt="yuv420p", muxer=None, prepare=None):
    """A moving texture, so that every frame differs from its neighbours."""
    texture = np.random.default_rng(0).integers(0, 255, (12, 16 + count, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=format, options=muxer or {}) as container:
        stream = container.add_stream(codec, rate=Fraction(rate), options=options or {})
        stream.width, stream.height, stream.pix_fmt = 64, 48, pix_fmt
        if prepare:
            prepare(stream)
        for index in range(count):
            frame = av.VideoFrame.from_ndarray(texture[:, 2 * index : 2 * index + 64].copy(), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return buffer.getvalue()


def decode_plainly(data):
    """Every frame with its time, by one pass over the whole file."""
    with av.open(io.BytesIO(data)) as container:
        return [(frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]
