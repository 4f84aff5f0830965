from dataclasses import replace

import pytest

from epd import preflight
from epd.cli import main
from epd.commands import COMMANDS
from epd.gpus import spread


@pytest.mark.parametrize(
    ("gpus", "num_ranks", "expected"),
    [("0", 1, "000"), ("0123", 1, "123"), ("4567", 2, "676"), ("01", 2, "101")],
)
def test_encoders_avoid_the_ranks_gpus_and_each_other(gpus, num_ranks, expected):
    assert spread(list(gpus), num_ranks, 3) == list(expected)


@pytest.mark.parametrize(
    ("flags", "is_refused"),
    [
        ("serve --tp 8", True),
        ("llm --tp 4 --pp 2", True),
        ("prefill --tp 4 --device cuda:1", True),
        ("serve --tp 16 --nnodes 2", True),
        ("serve --tp 4", False),
        ("serve --tp 8 --nnodes 2", False),
        ("serve --tp 8 --share-gpus", False),
        ("serve --tp 8 --device cpu", False),
    ],
)
def test_ranks_share_gpus_only_when_asked_to(flags, is_refused, monkeypatch, capsys):
    command, *rest = flags.split()
    monkeypatch.setattr(preflight, "visible_gpus", lambda: list("0123"))
    monkeypatch.setattr(preflight, "check_links", lambda settings: None)
    monkeypatch.setitem(COMMANDS, command, replace(COMMANDS[command], run=lambda settings: 0))
    assert main([command, *rest]) == is_refused
    assert ("or give --share-gpus" in capsys.readouterr().err) == is_refused
