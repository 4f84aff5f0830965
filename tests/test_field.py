"""Files and chats that were built after public bug reports, judged by the checker that comes with them."""

import json
import subprocess
import sys

import pytest

from tests.servers import ROOT


@pytest.mark.timeout(900)
def test_every_case_from_the_field_is_right(reference, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # its servers take the path that users get
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    folder = reference / "field"
    num_cases = len(json.loads((folder / "cases.json").read_text()))
    checked = subprocess.run([sys.executable, folder / "check.py", folder], cwd=ROOT, capture_output=True, text=True)
    assert checked.stdout.splitlines() == [f"{num_cases} of {num_cases} right"], checked.stderr
