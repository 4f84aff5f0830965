"""The request bodies and routes that users of vLLM and SGLang bring, judged by the reference folder's checker."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import ROOT


@pytest.mark.parametrize("check", ["requests", "routes"])
def test_every_case_holds(reference, check):
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment = inherited | {"EPD_BIN": str(Path(sys.executable).with_name("epd"))}
    command = [sys.executable, reference / "dropin/check.py", check, reference / "dropin"]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
