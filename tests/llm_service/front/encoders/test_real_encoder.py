import asyncio
from contextlib import closing
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from prometheus_client import CollectorRegistry

from benchmarks import sizes
from encoder_service.encoder import Encoder
from encoder_service.options import EncoderOptions
from llm_service.front.encoders.spread import SpreadEncoder
from llm_service.front.encoders.trial import DecodeTrial
from llm_service.parallel.ranks import rank_devices
from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from processors.layout import Rows, Work
from processors.options import MediaLimits, MediaOptions
from protocol.errors import SetupError, Unavailable
from protocol.units import MediaError
from tests import servers
from tests.paths import MEDIA, MIMO, MIMO_CHECKPOINT
from tests.stand_ins import in_loop, open_pool

MODEL = ModelOptions(str(MIMO_CHECKPOINT), dtype="float32", device="cpu")
KEY = "k" * 32


@pytest.fixture(scope="module")
def local():
    encoder = Encoder(Checkpoint(MODEL), MediaLimits(), EncoderOptions(), fallback=True)
    yield encoder
    encoder.close()


def plan(encoder, modality, path):
    layout = encoder.processor.plan(modality, path.read_bytes(), MediaOptions())
    units = dict.fromkeys(piece.unit for piece in layout.pieces if isinstance(piece, Rows))
    return [Work(unit, layout.sources[unit.source], path.name) for unit in units]


@in_loop
async def test_the_encoder_command_returns_the_local_rows_over_an_encrypted_link(local):
    files = {"image": "photo.png", "video": "clip.mp4", "audio": "short.wav"}
    works = [work for modality, name in files.items() for work in plan(local, modality, MIMO / "inputs" / name)]
    with servers.encoder(MIMO_CHECKPOINT, "--dtype=float32", "--device=cpu", f"--shared-key={KEY}", "--encrypt") as one:
        options = {"fingerprint": local.fingerprint, "hidden_size": None, "shared_key": KEY, "encrypt": True}
        async with open_pool(one.url, **options) as pool:
            for work in works:
                data, where = await pool.encode(work, "request")
                expected = await asyncio.wrap_future(local.submit(work.unit, work.source, "request"))
                assert where == "remote"
                assert data.cast("f").tolist() == pytest.approx(expected.data.cast("f").tolist(), abs=1e-5)
            with pytest.raises(MediaError):
                await pool.encode(plan(local, "image", MEDIA / "truncated.jpg")[0], "request")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="the towers replay graphs only on a GPU")
def test_the_towers_of_two_ranks_work_at_once(local):
    """On two GPUs where there are two, and otherwise on one."""
    files = [("image", "photo.png"), ("image", "tall.png"), ("audio", "short.wav")]
    works = [work for modality, name in files for work in plan(local, modality, MIMO / "inputs" / name)]
    expected = [local.submit(work.unit, work.source, "request").result().data for work in works]
    settings = rank_devices("cuda", 2), MediaLimits(), EncoderOptions(embedding_cache_mb=0), CollectorRegistry()
    with closing(SpreadEncoder(Checkpoint(MODEL), *settings)) as spread:
        for work, rows in list(zip(works, expected, strict=True)) * 100:
            for future in [spread.submit(work.unit, work.source, owner) for owner in "ab"]:
                found = np.frombuffer(future.result(timeout=10).data, np.float32)
                np.testing.assert_allclose(found, np.frombuffer(rows, np.float32), atol=1e-3, rtol=0)


@pytest.mark.parametrize("is_sticky", [False, True])
def test_only_an_error_that_outlasts_its_batch_is_a_fault(local, monkeypatch, is_sticky):
    monkeypatch.setattr(local, "fault", None)
    monkeypatch.setattr(local, "device", torch.device("cuda:0"))
    monkeypatch.setattr(local, "_encode", Mock(side_effect=RuntimeError))
    monkeypatch.setattr(torch.cuda, "synchronize", Mock(side_effect=RuntimeError if is_sticky else None))
    (work,) = plan(local, "image", MEDIA / "twin_red.png")
    with pytest.raises(Unavailable):
        local.submit(work.unit, work.source, "request").result()
    assert bool(local.fault) == is_sticky


@in_loop
async def test_the_trial_runs_the_real_decoder_and_passes_files_that_do_not_crash_it(
    local, caplog, tmp_path, monkeypatch
):
    (tmp_path / "modeling.py").write_text("raise SystemExit('A file in the working directory was run.')")
    monkeypatch.chdir(tmp_path)
    trial = DecodeTrial.for_model(MODEL, "float32", MediaLimits())
    await trial.start()
    try:
        for work in plan(local, "video", MIMO / "inputs/clip.mp4") + plan(local, "image", MEDIA / "truncated.jpg"):
            await trial.decode(work, "request")
    finally:
        await trial.close()
    assert "untested" not in caplog.text


@in_loop
async def test_a_trial_process_that_has_held_a_clip_is_replaced(local, caplog, monkeypatch):
    monkeypatch.setattr("llm_service.front.encoders.trial.IDLE_SECONDS", 0.01)
    work = plan(local, "video", MIMO / "inputs/clip.mp4")[0]
    trial = DecodeTrial.for_model(MODEL, "float32", MediaLimits())
    await trial.start()
    try:
        for _ in range(2):
            process = trial._process
            await trial.decode(work, "request")
            assert trial._last_source == work.unit.source
            await asyncio.wait_for(process.wait(), 10)
            async with trial._lock:
                assert trial._process.returncode is None and trial._last_source == b""
    finally:
        await trial.close()
    assert "untested" not in caplog.text


@pytest.mark.skipif(not torch.cuda.is_available(), reason="memory is reserved only on a GPU")
def test_every_rank_keeps_the_memory_that_it_reserved(tmp_path):
    model = ModelOptions(str(sizes.mimo(tmp_path, 1)), load_format="dummy")
    devices, picture = rank_devices("cuda", 2), tmp_path / "large.jpg"
    Image.new("RGB", (2048, 2048)).save(picture)
    settings = MediaLimits(), EncoderOptions(embedding_cache_mb=0), CollectorRegistry()
    with closing(SpreadEncoder(Checkpoint(model), devices, *settings)) as spread:
        (work,), held = plan(spread._encoders[0], "image", picture), sum(map(torch.cuda.memory_reserved, set(devices)))
        for _ in devices:
            spread.submit(work.unit, work.source, "request").result()
        assert sum(map(torch.cuda.memory_reserved, set(devices))) - held < 16 << 20


def test_no_room_to_reserve_is_a_setup_error(local, monkeypatch):
    monkeypatch.setattr(torch, "empty", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(SetupError, match="--no-local-encode"):
        local.reserve()
