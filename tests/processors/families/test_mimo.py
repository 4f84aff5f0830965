import json
from itertools import groupby

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from transformers.audio_utils import mel_filter_bank

from processors.layout import Rows
from processors.options import MediaLimits
from protocol.units import MediaError
from tests.paths import MEDIA, MIMO, MIMO_CHECKPOINT
from tests.processors.media.files import decode_plainly, load_all, make_processor, plan, save, units_of

GOLDEN = json.loads((MIMO / "cases.json").read_text())
EXPECTED = load_file(MIMO / "expected.safetensors")


@pytest.fixture(scope="module")
def processor():
    return make_processor("mimo")


@pytest.mark.parametrize("case", GOLDEN["cases"], ids=lambda case: case["name"])
def test_layouts_give_the_golden_prompt(processor, case):
    tokenizer = Tokenizer.from_file(str(MIMO_CHECKPOINT / "tokenizer.json"))
    pieces, rest = [], case["prompt_text"]
    for path in case["media"]:
        kind = GOLDEN["media"][path]["kind"]
        before, rest = rest.split(processor.markers[kind], 1)
        pieces += [before, *plan(processor, kind, MIMO / path).pieces]
    ids = []
    for piece in [*pieces, rest]:
        if isinstance(piece, str):
            ids += tokenizer.encode(piece).ids
        else:
            ids += [piece.token_id] * piece.count if isinstance(piece, Rows) else [piece]
    assert ids == case["prompt_token_ids"]


@pytest.mark.parametrize("path", [path for path, item in GOLDEN["media"].items() if "grid_thw" in item])
def test_frames_and_grids_match(processor, path):
    item = GOLDEN["media"][path]
    loaded = load_all(processor, plan(processor, item["kind"], MIMO / path), "vision")
    assert [len(loaded), loaded[0].height // 16, loaded[0].width // 16] == item["grid_thw"]
    if item["kind"] == "image":
        expected = [np.asarray(Image.open(MIMO / path))]
    else:
        frames = decode_plainly((MIMO / path).read_bytes())
        expected = [frames[index][1] for index in item["frame_indices"]]
    np.testing.assert_array_equal(np.concatenate([pixels.frames for pixels in loaded]), expected)


@pytest.mark.parametrize("path", [path for path, item in GOLDEN["media"].items() if "mel_frames" in item])
def test_segments_give_the_golden_mel(processor, path):
    item = GOLDEN["media"][path]
    segments = load_all(processor, plan(processor, item["kind"], MIMO / path), "audio")
    filters = mel_filter_bank(481, 128, 0, 12_000, 24_000, mel_scale="htk").T
    stft = {"window": torch.hann_window(960), "center": False, "return_complex": True}
    spectra = [torch.stft(torch.from_numpy(samples.values), 960, 240, **stft).abs().numpy() for samples in segments]
    mel = np.log((filters @ np.concatenate(spectra, axis=1)).clip(1e-7)).T[:, ::5]
    # A segment that no pair of frames uses is left out.
    num_frames = min(item["mel_frames"], 96 * -(-sum(item.get("audio_tokens_per_pair", [item["audio_tokens"]])) // 6))
    expected = EXPECTED[item["tensors"]["mel_sample"]][:num_frames]
    np.testing.assert_allclose(mel, expected, rtol=0, atol=GOLDEN["tolerances"]["mel_sample"])
    endings = [index > 0 and spectrum.shape[1] < 96 for index, spectrum in enumerate(spectra)]
    assert [samples.padded_ending for samples in segments] == endings


def test_a_sound_track_is_dealt_out_in_order(processor):
    layout = plan(processor, "video", MIMO / "inputs/talk.mov")
    runs = groupby(layout.pieces, lambda piece: isinstance(piece, Rows) and piece.modality == "audio")
    runs = [list(run) for audible, run in runs if audible]
    assert [sum(rows.count for rows in run) for run in runs] == [8, 9, 9, 5]
    used = [(rows.unit, rows.offset + row) for run in runs for rows in run for row in range(rows.count)]
    assert used == [(unit, row) for unit in units_of(layout, "audio") for row in range(unit.num_rows)]


@pytest.mark.parametrize(
    ("length", "expected"),
    [
        (0, "00:00 V 8 00:01 V 9 00:02 V 9 00:04 V 5"),
        (2, "00:00 V V 17 00:02 V 9 00:04 V 5"),
        (-1, "00:00 V V V V 31"),
    ],
)
def test_pairs_share_a_label_and_a_run_of_sound_as_the_config_says(length, expected):
    overrides = json.dumps({"processor_config": {"video_audio_interleave_length": length}})
    pieces, words = plan(make_processor("mimo", hf_overrides=overrides), "video", MIMO / "inputs/talk.mov").pieces, []
    for kind, run in groupby(pieces, lambda piece: getattr(piece, "modality", type(piece))):
        run = list(run)
        if kind is not int:
            words.append("V" if kind == "video" else str(sum(r.count for r in run)) if kind == "audio" else run[0])
    assert " ".join(words) == expected


def test_a_sound_track_is_held_to_the_limit():
    with pytest.raises(MediaError, match="--max-audio-seconds"):
        plan(make_processor("mimo", MediaLimits(max_audio_seconds=1)), "video", MEDIA / "phone_rotated.mov")


def test_a_sound_track_can_be_left_out(processor):
    assert not units_of(plan(processor, "video", MIMO / "inputs/talk.mov", use_audio_in_video=False), "audio")


@pytest.mark.parametrize("size", [(30_000, 1), (40, 20_000)])
def test_a_thin_strip_stays_within_the_pixel_limit(processor, size):
    (pixels,) = load_all(processor, plan(processor, "image", save(Image.new("RGB", size), "PNG")))
    assert min(pixels.height, pixels.width) == 32 and pixels.height * pixels.width <= 40_960


def test_pixel_options_are_honoured_or_refused(processor):
    def num_pixels(file, **options):
        return units_of(plan(processor, "image", MEDIA / file, **options))[0].num_rows * 32 * 32

    assert num_pixels("card.png", max_pixels=5000) <= 5000
    assert num_pixels("one_pixel.png") < 20_000 <= num_pixels("one_pixel.png", min_pixels=20_000)
    for options in ({"max_pixels": 100}, {"min_pixels": 100_000}, {"min_pixels": 9000, "max_pixels": 8000}):
        with pytest.raises(MediaError, match="_pixels"):
            num_pixels("card.png", **options)


def test_a_config_without_towers_takes_no_media():
    processor = make_processor("mimo", hf_overrides='{"vision_config": null, "audio_config": null}')
    assert processor.markers == {} and processor.transcribes
    with pytest.raises(MediaError, match="does not take image"):
        plan(processor, "image", MEDIA / "card.png")
