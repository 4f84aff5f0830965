"""Every sample file does what the manifest says, in every family."""

import json
from functools import cache

import numpy as np
import pytest
import soxr
from PIL import Image

from processors.media.audio import decode_recording
from processors.media.clip import ClipReader
from processors.media.image import decode_image, probe_image
from processors.media.video import probe_video
from processors.options import MediaLimits
from protocol.units import MediaError
from tests.paths import MEDIA
from tests.processors.media.files import MODELS, decode_plainly, load_all, make_processor, plan, units_of

ENTRIES = json.loads((MEDIA / "manifest.json").read_text())
LIMITS = MediaLimits()
REASONS = {
    "empty": "empty|no sound",
    "wrong_type": "is not|no picture",
    "truncated": "cut short",
    "over_limit": "--max",
}
processor_of = cache(make_processor)


def each(keep):
    return pytest.mark.parametrize("entry", list(filter(keep, ENTRIES)), ids=lambda entry: entry["file"])


def accepted(kind):
    return each(lambda entry: entry["kind"] == kind and entry["expect"] != "reject")


def difference(ours, theirs):
    return np.abs(np.asarray(ours, float) - np.asarray(theirs, float)).mean()


def assert_sounds_alike(ours, theirs, tolerance):
    size = len(ours) + len(theirs)
    lags = np.fft.irfft(np.fft.rfft(ours, size) * np.fft.rfft(theirs, size).conj(), size)
    best = max(lags[:1601].max(), lags[-1600:].max())
    assert best / np.linalg.norm(ours) / np.linalg.norm(theirs) >= tolerance
    assert 0.25 <= ours.std() / theirs.std() <= 2


def tower_inputs(family, kind, file):
    processor = processor_of(family)
    if kind not in processor.markers:
        return [processor.load(*window) for window in processor.plan_speech((MEDIA / file).read_bytes())]
    return load_all(processor, plan(processor, kind, MEDIA / file))


@accepted("image")
def test_images_decode_as_shown(entry):
    data = (MEDIA / entry["file"]).read_bytes()
    image = decode_image(data, "white", LIMITS)
    assert probe_image(data, LIMITS) == image.size == (entry["width"], entry["height"])
    if entry["reference"]:
        assert difference(image, Image.open(MEDIA / entry["reference"]).convert("RGB")) <= entry["tolerance"]


@accepted("video")
def test_videos_decode_as_shown(entry):
    video = probe_video((MEDIA / entry["file"]).read_bytes(), LIMITS)
    assert video.size == (entry["width"], entry["height"])
    assert len(video.frames) / video.rate == pytest.approx(entry["duration_s"], abs=0.15)
    if entry["reference"]:
        reference = decode_plainly((MEDIA / entry["reference"]).read_bytes())
        indices = np.linspace(0, len(video.frames) - 1, 8).astype(int).tolist()
        assert {int(index / video.rate) for index in indices} == {0, 1, 2, 3}
        ((clip, (times,)),) = video.cut([indices])
        for index, image in zip(indices, ClipReader(clip, LIMITS).read(times, "white"), strict=True):
            shown = [pixels for time, pixels in reference if time <= index / video.rate + 1e-6][-1]
            assert difference(image, shown) <= entry["tolerance"]


@accepted("audio")
def test_recordings_have_their_length(entry):
    wave = decode_recording((MEDIA / entry["file"]).read_bytes(), 16_000, LIMITS)
    assert len(wave) / 16_000 == pytest.approx(entry["duration_s"], abs=0.15)


@pytest.mark.parametrize("family", MODELS)
@each(lambda entry: entry["expect"] != "reject")
def test_accepted_files_reach_the_towers(family, entry):
    inputs = tower_inputs(family, entry["kind"], entry["file"])
    assert inputs
    if entry["reference"] and entry["kind"] == "image":
        for ours, theirs in zip(inputs, tower_inputs(family, "image", entry["reference"]), strict=True):
            assert difference(ours.frames, theirs.frames) <= entry["tolerance"]
    if entry["reference"] and entry["kind"] == "video":
        frames = [frame for pixels in inputs if hasattr(pixels, "frames") for frame in pixels.frames]
        theirs = tower_inputs(family, "video", entry["reference"])
        scenes = [frame for pixels in theirs for frame in pixels.frames]
        scenes = scenes[:: len(scenes) // 4]
        seen = [min(range(4), key=lambda scene: difference(frame, scenes[scene])) for frame in frames]
        assert seen == sorted(seen) and set(seen) == {0, 1, 2, 3}
    if entry["reference"] and entry["kind"] == "audio":
        if family == "mimo":  # without the context that neighbouring segments share
            ours = soxr.resample(np.concatenate([samples.values[480:-240] for samples in inputs]), 24_000, 16_000)
        else:
            ours = np.concatenate([samples.values for samples in inputs])
        theirs = np.frombuffer((MEDIA / entry["reference"]).read_bytes().partition(b"data")[2][4:], "<i2") / 32768
        assert_sounds_alike(ours, theirs, entry["tolerance"])


@pytest.mark.parametrize("family", MODELS)
@each(lambda entry: entry["expect"] == "reject")
def test_rejected_files_say_why(family, entry):
    with pytest.raises(MediaError, match=REASONS[entry["reason"]]):
        tower_inputs(family, entry["kind"], entry["file"])


@pytest.mark.parametrize("family", MODELS)
@each(lambda entry: "differs_from" in entry)
def test_twins_share_no_key(family, entry):
    ours, theirs = (plan(processor_of(family), "image", MEDIA / entry[name]) for name in ("file", "differs_from"))
    assert not {unit.key for unit in units_of(ours)} & {unit.key for unit in units_of(theirs)}


@each(lambda entry: entry["expect"] != "reject" and "/" not in entry["file"])
def test_damaged_files_load_or_raise_a_media_error(entry):
    processor, random = processor_of("mimo"), np.random.default_rng(0)
    data = np.frombuffer((MEDIA / entry["file"]).read_bytes(), np.uint8)
    for reach in (200, 2000, len(data)):
        damaged = data[: len(data) * 2 // 3 if reach == 2000 else None].copy()
        damaged[random.integers(0, min(reach, len(damaged)), 4)] = random.integers(0, 256, 4)
        try:
            assert load_all(processor, plan(processor, entry["kind"], damaged.tobytes()))
        except MediaError as error:
            assert "0x" not in str(error) and "Errno" not in str(error)
