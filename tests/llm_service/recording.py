"""Graphs without a GPU. As with CUDA, a replay repeats the captured operations on the same memory, and no Python."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from llm_service.engine.engine import Engine
from llm_service.engine.running import graphs
from llm_service.parallel import group
from llm_service.parallel.ranks import Ranks
from modeling.kernels.dispatch import kernel

COLLECTIVES = ((dist, "all_reduce"), (dist, "all_gather"), (group, "_all_gather"), (group, "_reduce_scatter"))


class Recorder(TorchDispatchMode):
    capturing = None
    replaying = False
    num_replays = 0

    @staticmethod
    def is_eager():
        return not (Recorder.capturing or Recorder.replaying)

    def session(self):
        return nullcontext()

    def begin(self):
        Recorder.capturing, self.calls, self.in_kernel = self, [], False
        self.__enter__()

    def end(self):
        self.__exit__(None, None, None)
        Recorder.capturing, calls = None, self.calls
        return lambda: replay(calls)

    def borrow(self, x):
        return x

    def record(self, function, args, kwargs):
        result = function(*args, **kwargs)
        self.calls.append((function, args, kwargs, tree_leaves(result)))
        return result

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if self.in_kernel:
            return function(*args, **kwargs or {})
        assert function not in (torch.ops.aten.item.default, torch.ops.aten.is_nonzero.default), "a graph cannot wait"
        return self.record(function, args, kwargs or {})


def replay(calls):
    Recorder.num_replays += 1
    Recorder.replaying = True
    for function, args, kwargs, captured in calls:
        for held, new in zip(captured, tree_leaves(function(*args, **kwargs)), strict=True):
            if isinstance(held, torch.Tensor) and held.data_ptr() != new.data_ptr():
                held.copy_(new)
    Recorder.replaying = False


def as_one_launch(function):
    """A twin may read its inputs on the host, where its kernel would read them on the device."""

    def launch(*args, **kwargs):
        recorder = Recorder.capturing
        if recorder is None or recorder.in_kernel:
            return function(*args, **kwargs)
        recorder.in_kernel = True
        result = recorder.record(function, args, kwargs)
        recorder.in_kernel = False
        return result

    return launch


def completed(collective):
    """A replay has no Python that could wait for it later."""

    def run(*args, **kwargs):
        return collective(*args, **kwargs if Recorder.is_eager() else kwargs | {"async_op": False})

    return run


def install(monkeypatch):
    start = Engine.__init__
    monkeypatch.setattr(graphs, "Recorder", Recorder)
    monkeypatch.setattr(kernel, "__call__", as_one_launch(kernel.__call__))
    monkeypatch.setattr(Ranks, "can_capture", True)
    monkeypatch.setattr(Engine, "__init__", lambda *args, **kwargs: start(*args, **kwargs | {"plan_ahead": True}))
    for module, name in COLLECTIVES:
        monkeypatch.setattr(module, name, as_one_launch(completed(getattr(module, name))))


@pytest.fixture
def graphs_on_cpu(monkeypatch, device):
    """Engines in this process capture graphs and plan ahead, as they do by themselves on a GPU."""
    if device.type == "cpu":
        install(monkeypatch)
