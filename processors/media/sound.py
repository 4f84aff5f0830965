"""Sound tracks, planned from their packets. A unit's source is a stretch of packets, which an encoder decodes."""

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass
from itertools import chain
from math import gcd
from operator import itemgetter

import av
import msgspec
import numpy as np
import soxr

from processors.media.audio import (
    NO_SOUND,
    SoundReader,
    Wave,
    check_rate,
    decode_track,
    open_sound,
    to_mono,
)
from processors.media.container import FEW_PACKETS, Player, decoding, make_packet, packet_contents
from processors.media.frames import split_frames
from processors.options import MediaLimits
from protocol.units import MediaError

MARGIN = 0.5  # seconds decoded on each side of a stretch, in which the codec and the resampler settle
IN_STEP = 0.1  # seconds: sound that starts this near the picture starts with it, since codecs add such delays
ROUNDING = 0.0015  # seconds: Matroska rounds two timestamps apart by up to this


class Codec(msgspec.Struct, frozen=True, array_like=True):
    name: str
    extradata: bytes
    rate: int
    layout: str

    def open(self) -> Player:
        decoder = av.CodecContext.create(self.name, "r")
        if not isinstance(decoder, av.AudioCodecContext):
            raise MediaError("The sound is in a codec that cannot be decoded.")
        decoder.options = {"flags2": "+skip_manual"}  # the packets' positions allow for the codec's delay
        decoder.extradata = self.extradata or None
        decoder.sample_rate = self.rate
        decoder.layout = self.layout
        return Player(decoder)


class SoundTrack(msgspec.Struct, frozen=True, array_like=True):
    """`num_samples` of mono sound at `rate`, with the packets of all of it, or of a stretch."""

    codec: Codec
    packets: list[tuple[int, memoryview]]  # each with its position, in samples at the codec's rate
    end: int  # in the same samples
    rate: int
    num_samples: int

    @property
    def seconds(self) -> float:
        return self.num_samples / self.rate

    def cut(self, start: int, stop: int) -> bytes:
        """The source from which samples [start, stop) can be read."""
        packets = self._packets_between(*self._span(start, stop))
        return msgspec.msgpack.encode(msgspec.structs.replace(self, packets=packets))

    def read(self, start: int, stop: int) -> Wave:
        """Samples [start, stop). Beyond its ends, the track is reflected."""
        if start >= 0 and stop <= self.num_samples:
            return self._decode(start, stop)
        indices = np.abs(np.arange(start, stop))
        indices = np.minimum(indices, 2 * (self.num_samples - 1) - indices).clip(0)
        first = int(indices.min())
        return self._decode(first, int(indices.max()) + 1)[indices - first]

    def _span(self, start: int, stop: int) -> tuple[int, int]:
        """What to decode, at the codec's rate. It starts where a sample of each rate falls."""
        step = self.codec.rate // gcd(self.codec.rate, self.rate)
        first = int((start / self.rate - MARGIN) * self.codec.rate) // step * step
        last = int((stop / self.rate + MARGIN) * self.codec.rate)
        return max(0, first), min(last, self.end)

    def _packets_between(self, first: int, last: int) -> list[tuple[int, memoryview]]:
        low = bisect_left(self.packets, first, key=itemgetter(0)) - FEW_PACKETS  # a packet may lean on those before
        return self.packets[max(0, low) : bisect_left(self.packets, last, key=itemgetter(0))]

    def _decode(self, start: int, stop: int) -> Wave:
        source_rate = self.codec.rate
        first, last = self._span(start, stop)
        wave = np.zeros(max(0, last - first), np.float32)
        with decoding("audio"):
            packets = (make_packet(data, position) for position, data in self._packets_between(first, last))
            frames = self.codec.open().play(packets)
            if (opening := next(frames, None)) is not None:
                position = opening.pts - first
                timed = (((frame.pts or 0) / source_rate, frame) for frame in chain([opening], frames))
                for piece in to_mono(timed, source_rate):
                    _write(wave, position, piece)
                    position += len(piece)
                    if position > len(wave) + 60 * source_rate:
                        break
        if source_rate != self.rate:
            wave = soxr.resample(wave, source_rate, self.rate)
        samples = np.zeros(stop - start, np.float32)
        _write(samples, first * self.rate // source_rate - start, wave)
        return samples.clip(-1, 1, out=samples)


def load_track(source: bytes) -> SoundTrack:
    with decoding("audio"):
        track = msgspec.msgpack.decode(source, type=SoundTrack)
    check_rate(track.codec.rate)
    check_rate(track.rate)
    return track


def probe_recording(data: bytes, rate: int, limits: MediaLimits) -> SoundTrack:
    track = probe_sound(data, rate, limits)
    if track is None:
        raise MediaError(NO_SOUND)
    return track


def probe_sound(data: bytes, rate: int, limits: MediaLimits, origin: float | None = None) -> SoundTrack | None:
    """The file's main sound track, or None. It starts with its first sample, or at the time `origin` of its picture.

    Only the first and last packets are decoded, to learn what the codec trims there.
    """
    if split_frames(data):
        return None
    with open_sound(data, limits) as reader:
        if reader is None:
            return None
        scan = _scan(reader, data) or _decode_whole(reader, data, rate, limits)
        codec = scan.codec
        delay = 0
        if origin is not None and abs(scan.start - origin) > IN_STEP:
            delay = round((scan.start - origin) * codec.rate)
        end = scan.end + delay
        reader.check_length(end / codec.rate)
    num_samples = int(end * rate / codec.rate + 0.5)
    if num_samples <= 0 or not scan.packets:
        return None
    packets = [(position + delay, contents) for position, contents in scan.packets]
    return SoundTrack(codec, packets, end, rate, num_samples)


@dataclass(frozen=True)
class _Scan:
    codec: Codec
    packets: list[tuple[int, memoryview]]  # the first sample that is heard has position 0
    end: int
    start: float  # the time of that sample in the file, in seconds


def _scan(reader: SoundReader, data: bytes) -> _Scan | None:
    """None if the packets alone do not give the sound: see `_decode_whole`."""
    decoder = reader.stream.codec_context
    player = Player(decoder)
    timed: list[tuple[float, memoryview]] = []
    ending: deque[av.Packet] = deque(maxlen=FEW_PACKETS)
    heard: list[av.AudioFrame] = []
    num_opening = 0  # packets, up to the first that is heard
    for time, packet in reader.packets():
        timed.append((time, packet_contents(packet, data)))
        if heard:
            ending.append(packet)
        else:
            heard = player.decode(packet)
            num_opening += 1
    closing = [player.decode(packet) for packet in ending]
    if len(closing) < FEW_PACKETS or not closing[-1] or closing[-1][0].sample_rate != heard[0].sample_rate:
        return None
    if timed[-1][0] <= timed[-FEW_PACKETS][0]:
        return None
    check_rate(heard[0].sample_rate)
    codec = Codec(decoder.name, decoder.extradata or b"", heard[0].sample_rate, heard[0].layout.name)
    untrimmed = _decode_alone(codec, [contents for _, contents in timed[:num_opening]])
    kept = np.concatenate(list(to_mono([(0.0, frame) for frame in heard], codec.rate)))
    if not untrimmed or not np.array_equal(untrimmed[-1][-len(kept) :], kept):
        return None
    trimmed = sum(map(len, untrimmed)) - len(kept)
    slack = min(ROUNDING, 1.5 * float(reader.stream.time_base or 0)) * codec.rate
    packets = []
    expected = -trimmed
    for time, contents in timed:
        position = round((time - reader.start) * codec.rate) - trimmed
        if abs(position - expected) <= slack:
            position = expected
        packets.append((position, contents))
        expected = position + len(untrimmed[-1])
    end = packets[-1][0] + sum(frame.samples for frame in closing[-1])
    return _Scan(codec, packets, end, start=reader.start + trimmed / codec.rate)


def _decode_alone(codec: Codec, packets: list[memoryview]) -> list[Wave]:
    """Each packet's sound as an encoder would get it, or nothing unless every packet gives some."""
    try:
        player = codec.open()
    except (av.FFmpegError, ValueError):
        return []
    waves = []
    for data in packets:
        if not (frames := player.decode(make_packet(data, 0))):
            return []
        waves.append(np.concatenate(list(to_mono([(0.0, frame) for frame in frames], codec.rate))))
    return waves


def _decode_whole(reader: SoundReader, data: bytes, rate: int, limits: MediaLimits) -> _Scan:
    """For a track that is very short, changes its rate, or has a codec that leans on its container, as ADPCM does."""
    wave = decode_track(data, rate, limits).astype("<f4", copy=False)
    step = rate // 20
    packets = [(start, wave[start : start + step].data.cast("B")) for start in range(0, len(wave), step)]
    return _Scan(Codec("pcm_f32le", b"", rate, "mono"), packets, len(wave), reader.start)


def _write(target: Wave, position: int, values: Wave) -> None:
    """Leaves out what falls beyond either end."""
    first = max(0, position)
    last = min(len(target), position + len(values))
    if first < last:
        target[first:last] = values[first - position : last - position]
