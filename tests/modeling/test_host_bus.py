import ctypes
from unittest.mock import Mock

import pytest
import torch

from modeling.host_bus import HostBus, PageLocks
from protocol.transport import memory


def test_tensors_of_any_layout_reach_shared_memory_and_come_back_equal(device):
    bus = HostBus(device)
    for _ in range(3):  # files are used again, and then page-locked
        rows = torch.randn(64, 128, dtype=torch.bfloat16, device=device)
        tensors = [rows, rows[:, ::2], rows[:0], rows[0]]
        pieces = bus.download(tensors)()
        assert [memory.descriptor_of(piece) is not None for piece in pieces] == [True, True, False, False]
        expected = torch.cat([tensor.flatten() for tensor in tensors])
        assert torch.equal(bus.upload(pieces).view(torch.bfloat16), expected)
        assert torch.equal(
            bus.upload([pieces[0][256:512], memoryview(bytes(pieces[3]))]).view(2, -1), rows[[1, 0]].view(torch.uint8)
        )
        assert device.type == "cpu" or torch.frombuffer(pieces[0], dtype=torch.uint8).is_pinned()


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setattr(memory, "_made", memory._KeptFiles())
    return Mock(cuMemHostRegister_v2=Mock(return_value=0))


def test_a_file_is_locked_at_its_second_use_and_unlocked_after_it_is_forgotten(driver, monkeypatch):
    monkeypatch.setattr(memory, "MAX_KEPT_FILES", 1)
    locks = PageLocks(driver)
    first = memory.allocate(6000)
    locks.lock([first, first[10:], memory.allocate_private(6000)])
    driver.cuMemHostRegister_v2.assert_not_called()
    for _ in range(2):
        locks.lock([first[10:]])
    ((address, size, _),) = [call.args for call in driver.cuMemHostRegister_v2.call_args_list]
    assert (address.value, size.value) == (ctypes.addressof(ctypes.c_char.from_buffer(first)), 8192)
    driver.cuMemHostUnregister.assert_not_called()
    second = memory.allocate(6000)
    for _ in range(2):
        locks.lock([second])
    assert [call.args[0].value for call in driver.cuMemHostUnregister.call_args_list] == [address.value]


def test_a_refusal_is_logged_once(driver, caplog):
    driver.cuMemHostRegister_v2.return_value = 801
    locks = PageLocks(driver)
    pieces = [memory.allocate(6000), memory.allocate(6000)]
    for _ in range(3):
        locks.lock(pieces)
    assert caplog.text.count("CUDA error 801") == 1
