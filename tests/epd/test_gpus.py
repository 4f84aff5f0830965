import pytest

from epd.gpus import spread


@pytest.mark.parametrize(
    ("gpus", "num_ranks", "expected"),
    [("0", 1, "000"), ("0123", 1, "123"), ("4567", 2, "676"), ("01", 2, "101")],
)
def test_encoders_avoid_the_ranks_gpus_and_each_other(gpus, num_ranks, expected):
    assert spread(list(gpus), num_ranks, 3) == list(expected)
