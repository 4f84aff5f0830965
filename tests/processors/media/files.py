"""Builds processors and small media files for the tests."""

import io
from fractions import Fraction

import av
import numpy as np

from modeling.loading.checkpoint import Checkpoint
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


def make_video(
    format, codec, options=None, count=60, rate=10, pix_fmt="yuv420p", muxer=None, prepare=None, size=(64, 48)
):
    """A moving texture, so that every frame differs from its neighbours."""
    width, height = size
    texture = np.random.default_rng(0).integers(0, 255, (height // 4 + 1, width // 4 + count, 3), np.uint8)
    texture = texture.repeat(4, 0).repeat(4, 1)[:height]
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=format, options=muxer or {}) as container:
        stream = container.add_stream(codec, rate=Fraction(rate), options=options or {})
        stream.width, stream.height, stream.pix_fmt = width, height, pix_fmt
        if prepare:
            prepare(stream)
        for index in range(count):
            frame = av.VideoFrame.from_ndarray(texture[:, 2 * index : 2 * index + width].copy(), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return buffer.getvalue()


def make_sound(format, codec, channels, layout="mono", rate=48_000, muxer=None):
    """`channels` is [channels, samples], in -1 to 1."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=format, options=muxer or {}) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.asarray(channels, np.float32).T.reshape(1, -1).copy(), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return buffer.getvalue()


def repeat(data, times, format="mp4", muxer=None):
    """A long file at no cost in encoding: the first stream's packets, again and again."""
    buffer = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(buffer, "w", format=format, options=muxer) as container:
        stream = container.add_stream_from_template(source.streams[0])
        packets = [packet for packet in source.demux(source.streams[0]) if packet.size]
        length = sum(packet.duration for packet in packets)
        for shift in range(0, times * length, length):
            for packet in packets:
                copy = av.Packet(packet)
                copy.pts, copy.dts, copy.duration = packet.pts + shift, packet.dts + shift, packet.duration
                copy.stream, copy.time_base, copy.is_keyframe = stream, packet.time_base, packet.is_keyframe
                container.mux(copy)
    return buffer.getvalue()


def decode_plainly(data):
    """Every frame with its time, by one pass over the whole file."""
    with av.open(io.BytesIO(data)) as container:
        return [(frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]
