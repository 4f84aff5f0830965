import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from modeling import device
from modeling.cores import num_cores
from protocol.errors import SetupError
from tests.servers import ROOT

MANY_SHAPES = """
import psutil, torch
from encoder_service.towers.dense import dense
from modeling.device import choose_dtype
from modeling.linear import Linear
from modeling.matrix import Matrix

choose_dtype("float32", torch.device("cpu"))
layer = Linear(Matrix("plain", torch.ones(192, 64)))

def resident_after(counts):
    for count in counts:
        dense(torch.ones(count, 64), layer)
    return psutil.Process().memory_info().rss

before = resident_after(range(1063, 863, -1))
print(resident_after(range(863, 63, -1)) - before)
"""


def test_memory_does_not_grow_with_the_batch_sizes_seen():
    environment = {name: text for name, text in os.environ.items() if not name.endswith("_CACHE_CAPACITY")}
    output = subprocess.check_output([sys.executable, "-c", MANY_SHAPES], cwd=ROOT, env=environment)
    assert int(output) < 20e6


@pytest.fixture
def unusable_gpu(tmp_path, monkeypatch):
    """A card's device node, and what a CUDA build of torch does under a driver that is too old."""

    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(device, "_GPU_NODES", f"{tmp_path}/nvidia[0-9]*")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return tmp_path / "nvidia0"


@pytest.mark.parametrize("name", ["auto", "cuda", "cuda:1"])
def test_a_gpu_that_torch_cannot_use_stops_the_start(name, unusable_gpu, monkeypatch):
    with pytest.raises(SetupError, match=r"too old \(found version 12020\).*CUDA 13.0.*--device cpu"):
        device.choose_device(name)
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(SetupError, match="built without CUDA"):
        device.choose_device(name)


def test_the_cpu_is_used_where_it_is_asked_for_or_there_is_no_card(unusable_gpu, monkeypatch):
    assert device.choose_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device.choose_device("auto").type == "cpu"
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    unusable_gpu.unlink()
    assert device.choose_device("auto").type == "cpu"


def test_threads_follow_a_containers_cpu_limit(tmp_path, monkeypatch):
    limit = "/sys/fs/cgroup/cpu.max"
    Path(tmp_path, "cpu.max").write_text("50000 100000\n")  # half a core
    real_open, exists = open, os.path.exists
    monkeypatch.setattr("os.path.exists", lambda path: path == limit or exists(path))
    monkeypatch.setattr(
        "builtins.open", lambda path, *a, **k: real_open(tmp_path / "cpu.max" if path == limit else path, *a, **k)
    )
    counts = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    device.choose_dtype("float32", torch.device("cpu"))
    assert counts == []
    monkeypatch.delenv("OMP_NUM_THREADS")
    device.choose_dtype("float32", torch.device("cpu"))
    assert counts == [num_cores()] == [1]
