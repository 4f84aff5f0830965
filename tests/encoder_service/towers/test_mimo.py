import json

import pytest
import torch
from safetensors.torch import load_file

from encoder_service.towers.base import warm_up
from encoder_service.towers.mimo_audio import MimoAudio
from encoder_service.towers.mimo_vit import MimoVit
from protocol.errors import SetupError
from tests.encoder_service.towers.loading import assert_within, load_media, load_tower, open_checkpoint
from tests.paths import MIMO, MIMO_CHECKPOINT

GOLDEN = json.loads((MIMO / "cases.json").read_text())
TENSORS = load_file(MIMO / "expected.safetensors")
CHECKPOINT = open_checkpoint(MIMO_CHECKPOINT)


def having(tensor):
    return [name for name, entry in GOLDEN["media"].items() if tensor in entry["tensors"]]


def media(name, tower):
    # A track is planned as a recording, because a video leaves out the segments that no frame pair uses.
    return load_media(CHECKPOINT, "audio" if tower == "audio" else GOLDEN["media"][name]["kind"], MIMO / name, tower)


def expected(name, tensor):
    return TENSORS[GOLDEN["media"][name]["tensors"][tensor]]


def check(found, name, tensor):
    assert_within(found, expected(name, tensor), GOLDEN["tolerances"][tensor])


@pytest.fixture(scope="module")
def vit(device):
    return load_tower(MimoVit, CHECKPOINT, device)


@pytest.fixture(scope="module")
def audio(device):
    return load_tower(MimoAudio, CHECKPOINT, device)


@pytest.mark.parametrize("name", having("visual_embeds"))
def test_each_pair_alone_matches_golden(vit, name):
    pairs = media(name, "vision")
    patches = vit.patcher(pairs).unflatten(1, (2, 3, -1)).transpose(1, 2).flatten(1)  # the golden is channel-major
    check(patches[:, ::37], name, "patch_sample")
    check([vit([pair])[0] for pair in pairs], name, "visual_embeds")


@pytest.mark.parametrize("name", having("audio_embeds"))
def test_each_segment_alone_matches_golden(audio, name):
    segments = media(name, "audio")
    mels = [audio.log_mel(segment) for segment in segments]
    check(torch.cat(mels)[:, ::5], name, "mel_sample")
    features = torch.cat(audio.tokenizer.features(mels, [segment.padded_ending for segment in segments]))
    check(features, name, "features")
    check(audio.tokenizer.quantise(features), name, "codes")
    check([audio([segment])[0] for segment in segments], name, "audio_embeds")


@pytest.mark.parametrize(("tower", "tensor"), [("vision", "visual_embeds"), ("audio", "audio_embeds")])
def test_everything_in_one_batch_matches_golden(vit, audio, tower, tensor):
    units = {name: media(name, tower) for name in having(tensor)}
    results = iter((vit if tower == "vision" else audio)([unit for group in units.values() for unit in group]))
    for name, group in units.items():
        check([next(results) for _ in group], name, tensor)


def test_merger_norm_is_switchable(device):
    def with_norm(kind):
        overrides = json.dumps({"vision_config": {"merger_norm": kind}})
        return load_tower(MimoVit, open_checkpoint(MIMO_CHECKPOINT, hf_overrides=overrides), device)

    tower = with_norm("rms_norm")
    for name in having("visual_embeds_rms_merger"):
        assert_within(tower(media(name, "vision")), expected(name, "visual_embeds_rms_merger"), 1e-3)
    with pytest.raises(SetupError, match="layer_norm or rms_norm"):
        with_norm("batch_norm")


def relative_error(found, reference):
    return float((torch.cat(list(found)).float().cpu() - reference).norm() / reference.norm())


def test_bfloat16_stays_near_golden(device):
    """The reference's own bfloat16 run moved by 1% in norm. Codes flip, so the two audio stages are checked apart."""
    vit, audio = (load_tower(tower, CHECKPOINT, device, "bfloat16") for tower in (MimoVit, MimoAudio))
    for name in having("visual_embeds"):
        rows = vit(media(name, "vision"))
        assert_within(rows, expected(name, "visual_embeds"), 0.08)
        assert relative_error(rows, expected(name, "visual_embeds")) < 0.02
    for name in having("audio_embeds"):
        segments = media(name, "audio")
        features = audio.tokenizer.features([audio.log_mel(s) for s in segments], [s.padded_ending for s in segments])
        assert relative_error(features, expected(name, "features")) < 0.02
        assert (
            relative_error(audio.encoder([expected(name, "codes").to(device)]), expected(name, "audio_embeds")) < 0.02
        )
        assert all(rows.dtype == torch.bfloat16 for rows in audio(segments))


def test_fp8_stays_near_golden(device):
    """e4m3 keeps four bits fewer than bfloat16, so it may move 16 times as far as the reference's bfloat16 did."""
    vit = load_tower(MimoVit, open_checkpoint(MIMO_CHECKPOINT, vision_fp8=True), device, "bfloat16")
    for name in having("visual_embeds"):
        assert 0.02 < relative_error(vit(media(name, "vision")), expected(name, "visual_embeds")) < 0.16


def test_warm_up_reaches_a_single_row(vit, audio):
    """A recording can end in a unit of one token, whose products have kernels of their own."""

    class Watched:
        def __init__(self, tower):
            self.tower, self.max_cost, self.blank, self.num_rows = tower, tower.max_cost, tower.blank, []

        def __call__(self, batch):
            self.num_rows.append(sum(map(len, self.tower(batch))))

    for watched in map(Watched, (vit, audio)):
        warm_up(watched, batch_cost=100)
        assert min(watched.num_rows) == 1
