import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import psutil
import pytest

from encoder_service.sound_decoders import SoundDecoders
from processors.options import MediaLimits
from protocol.errors import Unavailable
from protocol.units import MediaError
from tests.paths import MEDIA
from tests.processors.media.files import make_processor, plan, units_of

PROCESSOR = make_processor("mimo")


def work_of(file):
    layout = plan(PROCESSOR, "audio", MEDIA / file)
    return [(unit, layout.sources[unit.source]) for unit in units_of(layout)]


def load(decoders, unit, source):
    return decoders.load(PROCESSOR.read_recipe(unit), source)


def processes():
    alive = (child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE)
    return [child for child in alive if SoundDecoders.__module__ in child.cmdline()]


def test_threads_get_the_samples_that_they_would_decode_themselves():
    work = [each for file in ("cover_art.mp3", "voice_memo.m4a", "stereo_44k.wav") for each in work_of(file)]
    with closing(SoundDecoders(2, MediaLimits())) as decoders, ThreadPoolExecutor(4) as threads:
        with pytest.raises(MediaError, match="damaged"):
            load(decoders, work[0][0], b"not a track")
        loaded = list(threads.map(lambda each: load(decoders, *each), work))
    assert not processes()
    for each, samples in zip(work, loaded, strict=True):
        expected = PROCESSOR.load(*each)
        assert np.array_equal(samples.values, expected.values) and samples.padded_ending == expected.padded_ending


def test_a_process_that_dies_costs_only_its_own_unit():
    work = work_of("speech.wav")[0]
    with closing(SoundDecoders(1, MediaLimits())) as decoders:
        expected = load(decoders, *work).values
        [process] = processes()
        process.suspend()
        threading.Timer(1, os.kill, (process.pid, signal.SIGKILL)).start()
        with pytest.raises(Unavailable, match="has ended"):
            load(decoders, *work)
        assert np.array_equal(load(decoders, *work).values, expected)
