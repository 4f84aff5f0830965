"""Decoded sound, as mono floats at a tower's rate, with every sample at the time that its packet states."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, groupby

import av
import numpy as np
import soxr
from av.container import InputContainer
from av.stream import Disposition
from numpy.typing import NDArray

from processors.media.container import (
    CUT_SHORT,
    LONGEST_BROADCAST_GAP,
    Player,
    is_broadcast,
    open_container,
    read_packets,
    surely_longer,
)
from processors.options import MediaLimits
from protocol.units import MediaError

Wave = NDArray[np.float32]
TimedFrame = tuple[float, av.AudioFrame]  # seconds

NO_SOUND = "The recording holds no sound."
MAX_DENSITY = 8 * 48_000  # samples a second over all channels; denser sound has a shorter limit
SHARES = {"FC": 4, "FL": 2, "FR": 2}  # of the mix, against 1 for any other channel: films speak from the centre
OPPOSED = -0.8  # a channel this far against the loudest is wired the wrong way round, and would cancel it
JITTER = 0.06  # seconds by which a timestamp may be late before the delay counts as a pause


class SoundReader:
    """The packets of a file's main sound track, within the limit on its length."""

    def __init__(self, container: InputContainer, data: bytes, limits: MediaLimits) -> None:
        # A phone may record spatial sound, in a codec of its own, beside the stereo track.
        if not (streams := [stream for stream in container.streams.audio if stream.codec_context]):
            raise MediaError("The sound is in a codec that cannot be decoded.")
        self.stream = max(streams, key=lambda stream: bool(stream.disposition & Disposition.default))
        self._container = container
        density = self.stream.codec_context.sample_rate * self.stream.codec_context.channels
        self._longest = limits.max_audio_seconds / max(1, density / MAX_DENSITY)
        if surely_longer(data, self.stream, self._longest + 1, limits.max_image_pixels):
            self.check_length(np.inf)
        self.start = 0.0  # of the first packet, and the end of the last that was read, in seconds
        self.end = 0.0

    def check_length(self, seconds: float) -> None:
        if seconds > self._longest:
            raise MediaError(f"The sound is longer than {self._longest:g} seconds (--max-audio-seconds).")

    def packets(self) -> Iterator[tuple[float, av.Packet]]:
        """Each with its time in seconds. Where the clock starts again, as in joined streams, the times go on."""
        tick = float(self.stream.time_base or 0)
        longest_gap = LONGEST_BROADCAST_GAP if is_broadcast(self.stream) else np.inf
        shift = 0.0
        previous = None
        for packet in read_packets(self._container, self.stream):
            time = self.end if packet.pts is None else packet.pts * tick + shift
            if previous is None:
                self.start = time
            elif time < previous - JITTER or time > self.end + longest_gap:
                shift += self.end - time
                time = self.end
            previous = time
            self.end = time + (packet.duration or 0) * tick
            self.check_length(self.end - self.start - 1)  # packets include the codec's padding
            yield time, packet
        if self._container.format.name == "flac" and self.end < (self.stream.duration or 0) * tick - 0.001:
            raise MediaError(CUT_SHORT)


@contextmanager
def open_sound(data: bytes, limits: MediaLimits) -> Iterator[SoundReader | None]:
    """None for a file with no sound track."""
    with open_container(data, "audio", limits.max_image_pixels) as container:
        yield SoundReader(container, data, limits) if container.streams.audio else None


def decode_recording(data: bytes, rate: int, limits: MediaLimits) -> Wave:
    wave = decode_track(data, rate, limits)
    if not len(wave):
        raise MediaError(NO_SOUND)
    return wave


def decode_track(data: bytes, rate: int, limits: MediaLimits) -> Wave:
    """The file's main sound track in one pass, which is empty if it has none."""
    pieces = [np.empty(0, np.float32)]
    num_samples = 0
    with open_sound(data, limits) as reader:
        if reader is None:
            return pieces[0]
        for piece in to_mono(_decode(reader), rate):
            num_samples += len(piece)
            reader.check_length(num_samples / rate)
            pieces.append(piece)
    wave = np.concatenate(pieces)
    return wave.clip(-1, 1, out=wave)


def to_mono(frames: Iterable[TimedFrame], rate: int) -> Iterator[Wave]:
    """The sound from the first frame on, in pieces of about a second."""
    first_rate = None
    # Files that were joined can change format midway.
    for (source_rate, _, _), alike in groupby(frames, lambda timed: _format_of(timed[1])):
        check_rate(source_rate)
        first_rate = first_rate or source_rate
        first = next(alike)
        shares = np.array([SHARES.get(channel.name, 1) for channel in first[1].layout.channels], np.float32)
        # A stream without timestamps is given some at its first rate, which are wrong for any other.
        blocks = _fill_pauses(chain([first], alike), source_rate, len(shares), keep_time=source_rate == first_rate)  # noqa: B031
        pieces = (_mix(block, shares / shares.sum()) for block in blocks)
        if source_rate == rate:
            yield from pieces
            continue
        resampler = soxr.ResampleStream(source_rate, rate, 1)
        yield from map(resampler.resample_chunk, pieces)
        yield resampler.resample_chunk(np.empty(0, np.float32), last=True)


def check_rate(rate: int) -> None:
    if not 1000 <= rate <= 768_000:
        raise MediaError(f"The sound has a sample rate of {rate} Hz, outside 1 to 768 kHz.")


def find_pause(wave: Wave, rate: int) -> int:
    """The middle of the quietest tenth of a second: the last, among equals."""
    step = rate // 10
    energy = np.square(wave[len(wave) % step :]).reshape(-1, step).sum(axis=1)
    return len(wave) - int(energy[::-1].argmin()) * step - step // 2


def split_at_pauses(wave: Wave, rate: int, max_seconds: int) -> Iterator[Wave]:
    """Windows that end at a pause in their last sixth, so that words stay whole."""
    longest = max_seconds * rate
    shortest = longest - longest // 6
    while len(wave) > longest:
        end = shortest + find_pause(wave[shortest:longest], rate)
        yield wave[:end]
        wave = wave[end:]
    yield wave


def _decode(reader: SoundReader) -> Iterator[TimedFrame]:
    player = Player(reader.stream.codec_context)
    last = None
    frames = []
    for time, packet in reader.packets():
        for frame in (frames := player.decode(packet)):
            last = frame
            yield time, frame
    if last is not None and not frames:  # it ends in a pause, which a frame of one sample closes
        closing = av.AudioFrame(last.format.name, last.layout.name, 1)
        closing.sample_rate = last.sample_rate
        for plane in closing.planes:
            plane.update(bytes(plane.buffer_size))
        yield reader.end, closing
    for frame in player.decode(None):
        yield reader.start, frame


def _format_of(frame: av.AudioFrame) -> tuple[int, str, str]:
    return frame.sample_rate, frame.format.name, frame.layout.name


def _fill_pauses(frames: Iterator[TimedFrame], rate: int, num_channels: int, *, keep_time: bool) -> Iterator[Wave]:
    """Blocks of [samples, channels], with silence where the timestamps leave a gap."""
    to_float = av.AudioResampler(format="flt", threads=1)  # or it starts a pool, which lasts until garbage is collected
    block = av.AudioFifo()  # converting each small frame would cost more than decoding it

    def take_block() -> Iterator[Wave]:
        if (whole := block.read()) is not None:
            whole.pts = None
            for floats in to_float.resample(whole):
                values = np.frombuffer(floats.planes[0], np.float32, floats.samples * num_channels)  # type: ignore[call-overload]
                yield values.reshape(-1, num_channels)

    position = None  # in samples
    for time, frame in frames:
        if position is None:
            position = round(time * rate)
        gap = round(time * rate) - position
        is_late = keep_time and gap > JITTER * rate
        if is_late or block.samples >= rate:
            yield from take_block()
        if is_late:
            for done in range(0, gap, rate):
                yield np.zeros((min(rate, gap - done), num_channels), np.float32)
            position += gap
        frame.pts = None
        block.write(frame)
        position += frame.samples
    yield from take_block()


def _mix(block: Wave, shares: Wave) -> Wave:
    if not np.isfinite(block).all():
        raise MediaError("The sound has samples that are not numbers.")
    if len(shares) == 1:
        return block[:, 0]
    products = (block.T @ block).astype(float)
    energies = products.diagonal()
    loudest = energies.argmax()
    is_opposed = products[loudest] < OPPOSED * np.sqrt(energies * energies[loudest])
    return block @ np.where(is_opposed, -shares, shares)
