import subprocess
import sys

import pytest

from llm_service.parallel.hosts import num_local_ranks
from llm_service.parallel.layout import ParallelLayout
from protocol.errors import SetupError
from tests import servers


def test_a_model_spans_hosts_and_fails_promptly_without_one():
    run = subprocess.run([sys.executable, "-m", "benchmarks.hosts"], cwd=servers.ROOT, capture_output=True, text=True)
    if "namespaces are not permitted" in run.stderr:
        pytest.skip("needs network namespaces")
    assert run.returncode == 0, run.stdout + run.stderr
    assert "goldens are right" in run.stdout and "of the language model has stopped" in run.stdout


def test_the_wrong_number_of_processes_is_refused(monkeypatch):
    for name, value in {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 4, "MASTER_ADDR": "a"}.items():
        monkeypatch.setenv(name, str(value))
    assert num_local_ranks(ParallelLayout(tp=4, pp=2)) == 4
    with pytest.raises(SetupError, match="torchrun started 8 processes, but --tp times --pp is 4"):
        num_local_ranks(ParallelLayout(tp=4))
