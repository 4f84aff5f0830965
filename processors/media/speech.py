"""Whisper's windows. They are planned to overlap, and whoever decodes one divides each overlap at a pause."""

from collections.abc import Iterator

from processors.media.audio import Wave, find_pause
from processors.media.sound import SoundTrack

SPEECH_RATE = 16_000
WINDOW = 30 * SPEECH_RATE
OVERLAP = 3 * SPEECH_RATE


def plan_windows(track: SoundTrack) -> Iterator[tuple[int, int, bytes]]:
    """Each window's first sample, its end and its source."""
    for start in range(0, max(1, track.num_samples - OVERLAP), WINDOW - OVERLAP):
        stop = min(start + WINDOW, track.num_samples)
        yield start, stop, track.cut(_origin(start), stop)


def read_window(track: SoundTrack, start: int, stop: int) -> Wave:
    """An overlap is decoded on its own, so that both of its windows get the same samples, and find the same pause."""
    first = start
    last = stop
    if start > 0:
        first += find_pause(track.read(start, start + OVERLAP), SPEECH_RATE)
    if stop < track.num_samples:
        last += find_pause(track.read(stop - OVERLAP, stop), SPEECH_RATE) - OVERLAP
    origin = _origin(start)
    return track.read(origin, stop)[first - origin : last - origin]


def _origin(start: int) -> int:
    """The second window is decoded from the start too, so that a voice message gets exactly the samples of one pass."""
    return 0 if start < WINDOW else start
