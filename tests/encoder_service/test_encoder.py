"""From a file's bytes to the bytes that the language service gets."""

from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file

from benchmarks import sizes
from benchmarks.encoder import jpegs
from encoder_service.encoder import Encoder
from encoder_service.options import EncoderOptions
from processors.options import MediaLimits, MediaOptions
from protocol.errors import SetupError, Unavailable
from protocol.units import MediaError
from tests.encoder_service.test_batcher import wait_until
from tests.encoder_service.towers.loading import assert_within, open_checkpoint, units_of
from tests.paths import KIMI, MEDIA, MIMO, MIMO_CHECKPOINT

TENSORS = load_file(MIMO / "expected.safetensors")
WAIT = 120


def start(model, fallback=False, dtype="float32", batch_cost=None, **options):
    checkpoint = open_checkpoint(model, dtype=dtype, **options)
    return closing(Encoder(checkpoint, MediaLimits(), EncoderOptions(encoder_batch_cost=batch_cost), fallback=fallback))


def plan(encoder, modality, path, tower="vision"):
    return units_of(encoder.processor.plan(modality, path.read_bytes(), MediaOptions()), tower)


def rows(future, dtype=torch.float32):
    return torch.frombuffer(future.result(WAIT).data, dtype=dtype).view(-1, 64)


@pytest.mark.parametrize("fallback", [False, True])
def test_a_video_with_sound_matches_golden_and_is_cached(fallback):
    with start(MIMO_CHECKPOINT, fallback) as encoder:
        work = {tower: plan(encoder, "video", MIMO / "inputs/talk.mov", tower) for tower in ("vision", "audio")}
        futures = {tower: [encoder.submit(*one, "request") for one in work[tower]] for tower in work}
        assert_within(map(rows, futures["vision"]), TENSORS["media.talk.visual_embeds"], 1e-3)
        assert_within(map(rows, futures["audio"]), TENSORS["media.talk.audio_embeds"], 1e-4)
        hit = encoder.lookup(work["vision"][0][0].key)
        assert hit.cached and hit.data == futures["vision"][0].result().data
        assert encoder.lookup(bytes(32)) is None
        assert encoder.queued_cost == encoder.decoded_bytes == 0


def test_bfloat16_rows_are_sent_as_bfloat16():
    with start(MIMO_CHECKPOINT, dtype="bfloat16") as encoder:
        [work] = plan(encoder, "image", MIMO / "inputs/photo.png")
        assert_within(rows(encoder.submit(*work, "a"), torch.bfloat16), TENSORS["media.photo.visual_embeds"], 0.08)


def test_broken_media_and_wrong_row_counts_fail_alone():
    with start(MIMO_CHECKPOINT) as encoder:
        [(unit, source)], [good] = (plan(encoder, "image", MIMO / "inputs" / name) for name in ("tall.png", "tiny.png"))
        tower = encoder.towers["vision"]
        encoder.towers["vision"] = lambda batch: [x[1:] if len(x) == unit.num_rows else x for x in tower(batch)]
        with pytest.raises(MediaError):
            encoder.submit(unit, source[: len(source) // 2], "a").result(WAIT)
        short, fine = encoder.submit(unit, source, "a"), encoder.submit(*good, "b")
        with pytest.raises(MediaError, match="7 embedding rows"):
            short.result(WAIT)
        assert_within(rows(fine), TENSORS["media.tiny.visual_embeds"], 1e-3)
        assert encoder.lookup(unit.key) is None


def test_whisper_is_loaded_on_first_use():
    with start(KIMI, dtype="auto") as encoder:
        [work] = encoder.processor.plan_speech((MEDIA / "speech.wav").read_bytes())
        assert "yellow" in bytes(encoder.submit(*work, "a").result(WAIT).data).decode().lower()


def test_an_unusable_whisper_costs_only_speech(tmp_path):
    with start(KIMI, speech_to_text=str(tmp_path)) as encoder:
        [work] = encoder.processor.plan_speech((MEDIA / "speech.wav").read_bytes())
        with pytest.raises(Unavailable, match="speech-to-text"):
            encoder.submit(*work, "a").result(WAIT)
        [work] = plan(encoder, "image", KIMI / "speck_9x5.png")
        assert encoder.submit(*work, "a").result(WAIT).data.nbytes == 192 * 4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_fallback_holds_its_peak_memory_from_the_start():
    with start(KIMI, fallback=True) as encoder:
        held = torch.cuda.memory_reserved()
        assert held - torch.cuda.memory_allocated() >= 1 << 30
        [work] = plan(encoder, "image", KIMI / "large_333x251.png")
        encoder.submit(*work, "a").result(WAIT)
        assert torch.cuda.memory_reserved() - held < 16 << 20  # the allocator keeps its smallest tensors apart


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_batch_that_runs_out_of_gpu_memory_is_split(tmp_path, caplog):
    with start(sizes.kimi(tmp_path, 1), dtype="bfloat16", batch_cost=65536, load_format="dummy") as encoder:
        layouts = [encoder.processor.plan("image", data, MediaOptions()) for data in jpegs(560, 560, 40)]
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved() + (600 << 20)
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
        try:
            with encoder._launch_lock:  # so that a full batch gathers
                futures = [encoder.submit(*units_of(layout)[0], "a") for layout in layouts]
                wait_until(lambda: encoder.decoded_bytes >= 40 * 560 * 560 * 3)
            assert [future.result(WAIT).data.nbytes for future in futures] == [400 * 7168 * 2] * 40
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
    assert "after OutOfMemoryError" in caplog.text


def test_options_that_would_stall_are_refused():
    with pytest.raises(SetupError, match="--decoded-media-mb must be at least 1"):
        EncoderOptions(decoded_media_mb=0)
