"""`epd doctor` on this machine, and on machines with one fault each. Cards are stand-ins."""

import re
import shutil
from types import SimpleNamespace

import pytest
import torch

from epd import preflight
from epd.cli import main
from epd.doctor import machine, model, trial
from protocol.errors import SetupError
from tests import hubs
from tests.paths import KIMI


@pytest.fixture
def doctor(capsys, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)

    def run(*arguments):
        """Each check's verdict and text."""
        status = main(["doctor", *map(str, arguments)])
        rows = re.findall(r"^(ok|warn|FAIL) +(.{18})(.*(?:\n .*)*)", capsys.readouterr().out, re.MULTILINE)
        found = {name.strip(): f"{verdict} {text}" for verdict, name, text in rows}
        assert status == any(verdict == "FAIL" for verdict, _, _ in rows)
        return found

    return run


@pytest.fixture
def cards(monkeypatch):
    """Two of one kind. No rank is started on them."""
    card = SimpleNamespace(name="Card", major=9, minor=0, total_memory=80 << 30)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (card.total_memory, card.total_memory))
    monkeypatch.setattr(preflight, "visible_gpus", lambda: ["0", "1"])
    monkeypatch.setenv("CC", "no-such-compiler")
    return card


def failures(found):
    return [name for name, text in found.items() if text.startswith("FAIL")]


def test_a_healthy_machine_passes_and_runs_the_layout_against_one_rank(doctor):
    wide = ["--dp-attention", "--all2all-backend=all_to_all", "--enable-eplb", "--enable-dbo"]
    found = doctor(KIMI, "--tp=2", "--ep=2", "--share-gpus", *wide)
    assert failures(found) == []
    assert "Over 2 ranks" in found["Collectives"]
    assert found["Layout"].startswith("ok At TP 2, PP 1, EP 2, DP attention, all-to-all, expert balancing, two-batch")


@pytest.mark.parametrize("wrong", [-1.5, float("nan"), None])
def test_a_layout_that_changes_an_answer_fails(wrong, doctor, monkeypatch):
    def complete(options, engine, **fields):
        last = wrong if engine.tp > 1 else -1.0
        return [{"token_ids": [1, 2], "logprobs": {"token_logprobs": [-2.0, last]}}] * len(fields["prompt"])

    monkeypatch.setattr(trial, "_complete", complete)
    monkeypatch.setattr(trial, "check_collectives", lambda settings: machine.check_software())
    found = doctor(KIMI, "--tp=2", "--device=cpu")
    assert failures(found) == ["Layout"]
    assert "Do not serve in this layout" in found["Layout"]


def test_the_trial_kernel_runs_and_a_failure_shows_its_cause(device):
    pytest.importorskip("triton")
    machine.try_kernel(device)  # through the interpreter, where there is no GPU
    with pytest.raises(SetupError, match=r"(?s)did not run:.*Error.*TRITON_CACHE_DIR"):
        machine.try_kernel(torch.device("cuda:99"))


def test_collectives_that_hang_fail(doctor, monkeypatch):
    monkeypatch.setattr(trial, "_COLLECTIVE_SECONDS", 0)
    found = doctor(KIMI, "--tp=2", "--device=cpu")
    assert failures(found) == ["Collectives"]
    assert "NCCL_DEBUG" in found["Collectives"]


def test_a_hub_model_is_judged_without_its_weights(doctor, tmp_path, monkeypatch):
    with hubs.serve(tmp_path, monkeypatch) as hub:
        hub.publish(KIMI)
        assert failures(doctor("owner/model", "--device=cpu")) == []
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
        assert re.match(r"FAIL .* MiB of weights .* set HF_HOME", doctor("owner/model", "--device=cpu")["Disk"])
        assert hub.shards_sent() == []
        hub.stop()
        assert f"FAIL The hub at {hub.url} cannot be reached" in doctor("owner/other", "--device=cpu")["Model"]


def test_a_model_that_does_not_fit_or_divide_fails(doctor, monkeypatch):
    monkeypatch.setattr(trial, "_COLLECTIVE_SECONDS", 0)
    assert re.match("FAIL .*--tp", doctor(KIMI, "--device=cpu", "--tp=3")["Model"])
    monkeypatch.setattr(model, "host_memory", lambda: 1 << 20)
    assert doctor(KIMI, "--device=cpu")["Memory"].startswith("FAIL The model does not fit")


def test_faults_of_a_machine_with_cards_say_what_to_do(doctor, cards, monkeypatch):
    found = doctor(KIMI)
    assert failures(found) == ["Compiler"]
    assert "Install gcc" in found["Compiler"]
    assert re.match("FAIL .* 4 ranks .* can use 2", doctor(KIMI, "--tp=4")["GPUs"])

    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=64 << 20))
    assert re.match("FAIL .*--shm-size", doctor(KIMI, "--tp=2")["Shared memory"])

    cards.total_memory = 1 << 20
    assert re.match("FAIL .* Use more GPUs", doctor(KIMI)["Memory"])
    cards.major = 10
    assert re.match("(?s)warn .* never run on sm100", doctor(KIMI)["GPUs"])
    cards.major = 7
    assert re.match("(?s)FAIL .* need sm80", doctor(KIMI)["GPUs"])
