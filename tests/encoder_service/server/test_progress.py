import pytest

from encoder_service.server.progress import Progress
from protocol.units import Unit

TILE = Unit(b"", b"", "vision", b"", 64, 1024)
SPEECH = Unit(b"", b"", "speech", b"", 0, 1500)


def seconds_until_stalled(progress, waiting, cpu_share):
    for beat in range(1, 2000):
        progress.beat(0.5, 0.5 * cpu_share, waiting)
        if progress.stalled:
            return beat / 2
    return float("inf")


@pytest.mark.parametrize("cpu_share", [0.0, 1.0])
def test_a_fast_tower_that_blocks_or_spins_stalls_within_ten_seconds(cpu_share):
    progress = Progress()
    progress.finished(TILE, 0.01)
    assert seconds_until_stalled(progress, [TILE] * 200, cpu_share) < 10
    progress.finished(TILE, 10.0)
    assert not progress.stalled


def test_a_slow_tower_with_a_long_queue_never_stalls():
    progress = Progress()
    for left in range(200, 0, -1):
        for _ in range(30):
            progress.beat(0.5, 0.4, [TILE] * left)
        assert not progress.stalled
        progress.finished(TILE, 15.0)
    assert progress.pace() == {"vision": pytest.approx(15 / 1024)}


def test_whisper_may_download_but_not_for_ever():
    assert 120 < seconds_until_stalled(Progress(), [SPEECH], cpu_share=0.0) < 600


def test_an_idle_encoder_does_not_stall_and_withdraws_its_pace():
    progress = Progress()
    progress.finished(TILE, 20.0)
    progress.finished(TILE, 20.0)
    assert progress.advertised_pace()
    assert seconds_until_stalled(progress, [], cpu_share=0.0) == float("inf")
    assert not progress.advertised_pace()
    progress.finished(TILE, 0.5)
    assert progress.advertised_pace() == {"vision": 0.5 / 1024}


def test_a_cold_start_does_not_count_against_an_encoder():
    progress = Progress()
    for seconds in (9.0, 0.0, 0.0):  # one batch
        progress.finished(TILE, seconds)
    assert not progress.advertised_pace()
    progress.finished(TILE, 0.01)
    assert progress.advertised_pace() == {"vision": 0.01 / 1024}
