import re
import shutil
from functools import cache

import msgspec
import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from processors.base import Processor
from processors.media.audio import decode_recording, split_at_pauses
from processors.media.frames import join_frames
from processors.memo import Memo
from processors.options import MediaLimits, MediaOptions
from protocol.units import MediaError
from tests.paths import KIMI, MEDIA, SMOLVLM
from tests.processors.media.files import MODELS, load_all, make_processor, make_video, plan, repeat, save, units_of


def test_the_fingerprint_follows_the_model_and_not_its_path(tmp_path):
    resized, tuned = (shutil.copytree(KIMI, tmp_path / name) for name in ("resized", "tuned"))
    assert make_processor(resized).fingerprint == make_processor("kimi").fingerprint
    settings = resized / "preprocessor_config.json"
    settings.write_text(settings.read_text().replace("0.5", "0.4"))
    tensors = load_file(shard := tuned / "model-00006-of-000006.safetensors")
    name = min(tensors)
    save_file(tensors | {name: tensors[name] + 1}, shard)
    changes = [{}, {"dtype": "bfloat16"}, {"load_format": "dummy"}, {"hf_overrides": '{"pad_token_id": 1}'}]
    changes += [{"speech_to_text": name} for name in ("none", "openai/whisper-tiny")]
    processors = [*map(make_processor, (resized, tuned)), *(make_processor("kimi", **kw) for kw in changes)]
    assert len({processor.fingerprint for processor in processors}) == len(processors)
    assert len({units_of(plan(each, "image", MEDIA / "card.png"))[0].key for each in processors}) == len(processors)


def test_a_folder_pairs_with_the_hub_model_that_it_was_copied_from(tmp_path):
    expected = make_processor("smolvlm").fingerprint
    for path in Checkpoint(ModelOptions(model=SMOLVLM)).file("config.json").parent.iterdir():
        (tmp_path / path.name).symlink_to(path)
    assert make_processor(tmp_path).fingerprint == expected


@pytest.mark.parametrize("family", MODELS)
def test_a_48_megapixel_photo_arrives_upright(family):
    processor = make_processor(family)
    whole = load_all(processor, plan(processor, "image", large_photo(), max_pixels=512 * 512))[-1].frames[0]
    assert family == "smolvlm" or whole.shape[0] > whole.shape[1]
    assert whole[2, -3].tolist() == pytest.approx([255, 0, 0], abs=8) and whole[-3, 2].max() < 8


@cache
def large_photo():
    """Stored with red at the top left, and shown a quarter turn clockwise."""
    stored, exif = Image.new("RGB", (8064, 6048)), Image.Exif()
    stored.paste("red", (0, 0, 4032, 3024))
    exif[0x0112] = 6
    return save(stored, "JPEG", exif=exif)


@pytest.mark.parametrize("family", MODELS)
def test_ten_minutes_cost_only_the_frames_sampled(family):
    processor, second = make_processor(family), make_video("mp4", "libx264", count=10, size=(320, 180))
    short, long = (plan(processor, "video", repeat(second, seconds), max_frames=8) for seconds in (60, 600))
    assert all(sum(map(len, layout.sources.values())) < 9 * len(second) for layout in (short, long))
    assert sum(len(pixels.frames) for pixels in load_all(processor, long)) == 8
    labels = " ".join(piece for piece in long.pieces if isinstance(piece, str))
    assert max(re.findall(r"0\d:\d\d", labels.replace("00:0", "0"))) > "05:00"


@pytest.mark.parametrize("family", MODELS)
def test_frame_options_change_the_frames(family):
    processor = make_processor(family)

    def num_frames(**options):
        layout = plan(processor, "video", MEDIA / "clip.mp4", **options)
        return sum(len(pixels.frames) for pixels in load_all(processor, layout))

    assert (num_frames(fps=3), num_frames(fps=3, max_frames=2)) == (12, 2)
    for options in ({"fps": 0}, {"fps": float("nan")}, {"max_frames": 10**6}, {"max_pixels": -1}):
        with pytest.raises(MediaError, match=next(iter(options))):
            num_frames(**options)
    processor = make_processor(family, MediaLimits(max_video_frames=2))
    assert num_frames() == 2


@pytest.mark.parametrize("family", MODELS)
def test_a_number_of_frames_can_be_asked_for(family):
    processor = make_processor(family)
    video = make_video("mp4", "mpeg4", count=20)
    for options, expected in (({"num_frames": 6}, 6), ({"do_sample_frames": False}, 20)):
        loaded = load_all(processor, plan(processor, "video", video, **options))
        assert sum(len(pixels.frames) for pixels in loaded) == expected


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize("count", [1, 4, 5])
def test_every_frame_of_a_list_is_shown_at_the_rate_given(family, count):
    processor = make_processor(family)
    levels = [40 * index for index in range(count)]
    data = join_frames([save(Image.new("L", (64, 64), level), "PNG") for level in levels])
    layout = plan(processor, "video", data, fps=0.1)
    shown = [int(frame[0, 0, 0]) for pixels in load_all(processor, layout) for frame in pixels.frames]
    assert list(dict.fromkeys(shown)) == levels
    assert count < 5 or "00:40" in "".join(piece for piece in layout.pieces if isinstance(piece, str))


@pytest.mark.parametrize(("modality", "file"), [("image", "card.png"), ("video", "clip.mp4"), ("audio", "speech.wav")])
@pytest.mark.parametrize("family", MODELS)
def test_no_unit_is_shared_between_salts(family, modality, file):
    processor = make_processor(family)
    data = (MEDIA / file).read_bytes()

    def keys(salt):
        if modality not in processor.markers:
            return {unit.key for unit, _ in processor.plan_speech(data, salt)}
        return {unit.key for unit in units_of(processor.plan(modality, data, MediaOptions(), salt))}

    assert keys("a") == keys("a") and len(keys("a") | keys("b") | keys(None)) == 3 * len(keys(None))


def test_a_recent_plan_is_reused_only_for_the_same_options():
    processor = make_processor("kimi")
    first = plan(processor, "image", MEDIA / "alpha.png")
    assert plan(processor, "image", MEDIA / "alpha.png") is first
    assert units_of(plan(processor, "image", MEDIA / "alpha.png", alpha="discard"))[0].key != units_of(first)[0].key


@pytest.mark.parametrize("change", [{"num_rows": 1}, {"tower": "audio"}, {"key": bytes(32)}, {"recipe": b"\x01"}])
def test_a_unit_that_was_not_planned_so_is_refused(change):
    processor, data = make_processor("mimo"), (MEDIA / "card.png").read_bytes()
    (unit,) = units_of(plan(processor, "image", data))
    with pytest.raises(MediaError, match="recipe"):
        processor.load(msgspec.structs.replace(unit, **change), data)


def test_loading_applies_its_own_limits():
    layout = plan(make_processor("mimo"), "image", MEDIA / "card.png")
    with pytest.raises(MediaError, match="--max-image-pixels"):
        load_all(make_processor("mimo", MediaLimits(max_image_pixels=50_000)), layout)


def test_a_text_model_gets_all_of_a_long_recording_as_speech():
    processor = Processor(Checkpoint(ModelOptions(model=str(KIMI))), "float32", MediaLimits())
    data = (MEDIA / "answer_after_30s.ogg").read_bytes()
    windows = [processor.load(*window).values for window in processor.plan_speech(data)]
    assert len(windows) == 2 and max(map(len, windows)) <= 30 * 16_000
    np.testing.assert_array_equal(np.concatenate(windows), decode_recording(data, 16_000, MediaLimits()))
    with pytest.raises(MediaError, match="--speech-to-text"):
        make_processor("kimi", speech_to_text="none").plan_speech(data)


def test_speech_is_cut_in_a_pause():
    wave = np.ones(40_000, np.float32)
    wave[27_000:27_200] = 0
    assert 27_000 < len(next(split_at_pauses(wave, 1000, 30))) < 27_200


def test_a_memo_drops_what_was_used_longest_ago():
    memo, computed = Memo(max_items=3, max_bytes=4, weigh=len), []
    for key in ("aa", "b", "aa", "cc", "aa", "b", "large", "large", "aa"):
        assert memo.get(key, lambda key=key: computed.append(key) or key) == key
        assert memo.num_bytes <= 4
    assert computed == ["aa", "b", "cc", "b", "large", "large"]
