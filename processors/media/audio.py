"""Recordings and sound tracks, as mono floats at a tower's rate."""

from collections.abc import Iterator
from itertools import chain, groupby

import av
import numpy as np
import soxr
from av.container import InputContainer
from av.stream import Disposition
from numpy.typing import NDArray

from processors.media.container import open_container, read_packets, surely_longer
from processors.options import MediaLimits
from protocol.units import MediaError

Wave = NDArray[np.float32]

MAX_DENSITY = 8 * 48_000  # samples a second over all channels; denser sound has a shorter limit
SHARES = {"FC": 4, "FL": 2, "FR": 2}  # of the mix, against 1 for any other channel: films speak from the centre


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
        # A phone may record spatial sound, in a codec of its own, beside the stereo track.
        if not (streams := [stream for stream in container.streams.audio if stream.codec_context]):
            raise MediaError("The sound is in a codec that cannot be decoded.")
        stream = max(streams, key=lambda stream: bool(stream.disposition & Disposition.default))
        density = stream.codec_context.sample_rate * stream.codec_context.channels
        longest = limits.max_audio_seconds / max(1, density / MAX_DENSITY)
        too_long = f"The sound is longer than {longest:g} seconds (--max-audio-seconds)."
        if surely_longer(data, stream, longest + 1, limits.max_image_pixels):
            raise MediaError(too_long)
        index, tick, seconds = stream.index, float(stream.time_base or 0), 0.0
        for packet in read_packets(container, stream):
            seconds += (packet.duration or 0) * tick
            if seconds > longest + 1:  # packets include the codec's padding
                raise MediaError(too_long)
        if container.format.name == "flac" and seconds < (stream.duration or 0) * tick - 0.1:
            raise MediaError("The file is cut short.")

    pieces, num_samples = [np.empty(0, np.float32)], 0
    with open_container(data, "audio", limits.max_image_pixels) as container:
        for piece in _resample(_decode(container, index), rate):
            num_samples += len(piece)
            if num_samples > longest * rate:
                raise MediaError(too_long)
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
        mix = None
        for frame in alike:
            if mix is None:
                mix = np.array([SHARES.get(channel.name, 1) for channel in frame.layout.channels], np.float32)
                mix /= mix.sum()
            for floats in to_float.resample(frame):
                mono: Wave = np.frombuffer(floats.planes[0], np.float32, floats.samples * len(mix))  # type: ignore[call-overload]
                mono = mono.reshape(-1, len(mix)) @ mix
                if not np.isfinite(mono).all():
                    raise MediaError("The sound has samples that are not numbers.")
                yield resampler.resample_chunk(mono) if resampler else mono
        if resampler:
            yield resampler.resample_chunk(np.empty(0, np.float32), last=True)
