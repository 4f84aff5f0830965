"""Recordings and sound tracks, as mono floats at a tower's rate."""

from collections.abc import Iterator
from itertools import chain, groupby

import av
import numpy as np
import soxr
from av.container import InputContainer
from numpy.typing import NDArray

from processors.container import open_container, read_packets
from processors.options import MediaLimits
from protocol.units import MediaError

Wave = NDArray[np.float32]


def decode_recording(data: bytes, rate: int, limits: MediaLimits) -> Wave:
    wave = decode_track(data, rate, limits)
    if not len(wave):
        raise MediaError("The recording holds no sound.")
    return wave


def decode_track(data: bytes, rate: int, limits: MediaLimits) -> Wave:
    """The file's main sound track, which is empty if it has none. Only decoding gives the true length."""
    # Adding up packets refuses a long file before any of it is decoded, and does not rely on the header.
    with open_container(data, "audio", limits.max_image_pixels) as container:
        if not container.streams.audio:
            return np.empty(0, np.float32)
        stream = container.streams.best("audio") or container.streams.audio[0]
        if stream.codec_context is None or stream.time_base is None:
            raise MediaError("The sound is in a codec that cannot be decoded.")
        index, tick, seconds = stream.index, float(stream.time_base), 0.0
        for packet in read_packets(container, stream):
            seconds += (packet.duration or 0) * tick
            _check_length(seconds - 1, limits)  # packets include the codec's padding

    pieces, num_samples = [np.empty(0, np.float32)], 0
    with open_container(data, "audio", limits.max_image_pixels) as container:
        for piece in _resample(_decode(container, index), rate):
            num_samples += len(piece)
            _check_length(num_samples / rate, limits)
            pieces.append(piece)
    wave = np.concatenate(pieces)
    return wave.clip(-1, 1, out=wave)


def split_at_pauses(wave: Wave, rate: int, max_seconds: int) -> Iterator[Wave]:
    """Windows that end at the quietest tenth of a second in their last sixth, so that words stay whole."""
    longest, step = max_seconds * rate, rate // 10
    searched = longest // 6 // step * step
    while len(wave) > longest:
        energy = np.square(wave[longest - searched : longest]).reshape(-1, step).sum(axis=1)
        end = longest - int(energy[::-1].argmin()) * step - step // 2
        yield wave[:end]
        wave = wave[end:]
    yield wave


def _check_length(seconds: float, limits: MediaLimits) -> None:
    if seconds > limits.max_audio_seconds:
        raise MediaError(f"The sound is longer than {limits.max_audio_seconds:g} seconds (--max-audio-seconds).")


def _decode(container: InputContainer, index: int) -> Iterator[av.AudioFrame]:
    stream = next(stream for stream in container.streams.audio if stream.index == index)
    for packet in chain(read_packets(container, stream), [None]):
        try:
            yield from stream.codec_context.decode(packet)
        except av.InvalidDataError:
            if container.format.name != "mp3":  # these often have tags between or after their frames
                raise


def _resample(frames: Iterator[av.AudioFrame], rate: int) -> Iterator[Wave]:
    # Files that were joined can change format midway.
    for (source_rate, _, _), alike in groupby(frames, lambda f: (f.sample_rate, f.format.name, f.layout.name)):
        if not 1000 <= source_rate <= 768_000:
            raise MediaError(f"The sound has a sample rate of {source_rate} Hz, outside 1 to 768 kHz.")
        to_float = av.AudioResampler(format="flt")
        resampler = soxr.ResampleStream(source_rate, rate, 1) if source_rate != rate else None
        for frame in alike:
            for floats in to_float.resample(frame):
                channels = floats.to_ndarray().reshape(floats.samples, -1)
                mono: Wave = np.asarray(channels, np.float32) @ np.full(
                    channels.shape[1], 1 / channels.shape[1], np.float32
                )
                if not np.isfinite(mono).all():
                    raise MediaError("The sound has samples that are not numbers.")
                yield resampler.resample_chunk(mono) if resampler else mono
        if resampler:
            yield resampler.resample_chunk(np.empty(0, np.float32), last=True)
