"""SigLIP and Whisper against transformers."""

import numpy as np
import pytest
import torch
import transformers

from encoder_service.towers.siglip import Siglip
from encoder_service.towers.whisper import Whisper
from modeling.options import ModelOptions
from processors.base import load_processor
from processors.inputs import Samples
from processors.media.audio import decode_recording
from processors.options import MediaLimits
from protocol.errors import SetupError
from protocol.units import MediaError
from tests.encoder_service.towers.loading import assert_within, load_media, load_tower, open_checkpoint
from tests.paths import KIMI, MEDIA, SMOLVLM

WHISPER = ModelOptions().speech_to_text


@torch.inference_mode()
def test_siglip_matches_transformers(device):
    checkpoint = open_checkpoint(SMOLVLM)
    [tile] = load_media(checkpoint, "image", MEDIA / "photos/cat.jpg", detail="low")
    model = transformers.SmolVLMForConditionalGeneration.from_pretrained(SMOLVLM, dtype=torch.float32).model
    pixels = torch.from_numpy(tile.frames).permute(0, 3, 1, 2) / 127.5 - 1
    expected = model.connector(model.vision_model(pixels).last_hidden_state)[0]
    tower = load_tower(Siglip, checkpoint, device)
    assert_within(tower([tower.blank(0), tile])[1], expected, 1e-4 * float(expected.abs().max()))


@pytest.fixture(scope="module")
def whisper(device):
    return load_tower(Whisper, open_checkpoint(WHISPER), device)


@torch.inference_mode()
def test_whisper_matches_transformers(whisper):
    processor = load_processor(open_checkpoint(KIMI), "float32", MediaLimits())
    [samples] = [processor.load(*work) for work in processor.plan_speech((MEDIA / "speech.wav").read_bytes())]
    oracle = transformers.WhisperProcessor.from_pretrained(WHISPER)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER, dtype=torch.float32)
    encoded = model.model.encoder(oracle(samples.values, sampling_rate=16000, return_tensors="pt").input_features)
    expected = oracle.decode(model.generate(encoder_outputs=encoded, task="transcribe")[0], skip_special_tokens=True)
    sound = whisper.listen(samples)
    assert_within(sound, encoded.last_hidden_state[0], 1e-2)
    assert whisper.tokenizer.decode(whisper.generate(sound)).strip() == expected.strip()
    assert "yellow" in expected.lower()


def test_silence_has_no_transcript(whisper):
    hiss = np.random.default_rng(0).normal(0, 0.003, 80_000).astype(np.float32)
    assert whisper([Samples(np.zeros(80_000, np.float32)), Samples(hiss)]) == ["", ""]


def test_clicks_have_no_transcript(whisper):
    times = np.arange(80_000) / 16_000
    clicks = np.random.default_rng(0).normal(0, 1, 80_000) * np.where(times % 0.7 < 0.02, 0.2, 0.002)
    assert whisper([Samples(clicks.astype(np.float32))]) == [""]


@torch.inference_mode()
def test_a_named_language_is_used_or_refused(whisper):
    wave = decode_recording((MEDIA / "speech.wav").read_bytes(), 16_000, MediaLimits())
    sound = whisper.listen(Samples(wave))
    assert whisper.generate(sound) == whisper.generate(sound, "en") != whisper.generate(sound, "ru", seconds=1)
    with pytest.raises(MediaError, match="language 'xx'"):
        whisper.check_language("xx")


def test_other_models_cannot_transcribe(device):
    with pytest.raises(SetupError, match="needs a Whisper model"):
        load_tower(Whisper, open_checkpoint(KIMI), device)
