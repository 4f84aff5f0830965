import ctypes
from unittest.mock import Mock

import pytest
import torch

from llm_service.engine.running import page_bus
from llm_service.engine.running.page_bus import PageBus, PageLocks
from llm_service.engine.running.pages import PageStore
from llm_service.engine.scheduling.cache import CacheShape
from llm_service.engine.scheduling.handover import Exports
from llm_service.engine.scheduling.plan import Plan
from llm_service.engine.scheduling.step import PageCopy
from llm_service.models.layers.state import PagedState
from llm_service.parallel.ranks import Ranks
from protocol.generation import PageRun
from protocol.transport import memory


def test_pages_leave_in_shared_pieces_that_name_their_runs_and_come_back_equal(device, monkeypatch):
    monkeypatch.setattr(page_bus, "PIECE_BYTES", 16_000)
    bus = PageBus(device)
    for _ in range(3):  # files are used again
        pages = torch.randint(256, (7, 5000), dtype=torch.uint8, device=device)
        pieces = bus.download(pages)()
        assert all(memory.descriptor_of(piece) is not None for piece in pieces)
        assert torch.equal(bus.upload(pieces), pages.flatten())
    plan = Plan(exporters=[(Mock(), PageRun(0, first=10, count=7))])
    outputs = Exports([Mock(page_size=4)], max_step_tokens=4).outputs(plan, [pieces])
    assert [output.pages.run for output in outputs] == [PageRun(0, 10, 3), PageRun(0, 13, 3), PageRun(0, 16, 1)]


def test_neighbouring_imports_are_one_upload_and_a_retry_overwrites_its_pages(device):
    cache = torch.zeros(6, 4, 1, 2, dtype=torch.uint8, device=device)
    state = PagedState(None, heads=slice(0, 1), num_heads=1, widths=(2,), tensors=(cache,))
    store = PageStore([state], CacheShape(4, {None: 6}), Ranks(device))
    store.bus = Mock(wraps=store.bus)
    arrivals = [([4, 0], 1), ([2], 2), ([4, 5], 3), ([1], 4)]
    store.write(
        [PageCopy(pool=0, pages=pages, lane=0) for pages, _ in arrivals],
        [memoryview(bytearray([value]) * 8 * len(pages)) for pages, value in arrivals],
    )
    assert cache.flatten(1).tolist() == [[value] * 8 for value in (1, 4, 2, 0, 3, 3)]
    assert store.bus.upload.call_count == 2


@pytest.fixture
def driver(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", Mock())
    monkeypatch.setattr(memory, "_made", memory._KeptFiles())
    return Mock(cuMemHostRegister_v2=Mock(return_value=0))


def test_a_file_is_locked_once_and_unlocked_after_it_is_forgotten(driver, monkeypatch):
    monkeypatch.setattr(memory, "MAX_KEPT_FILES", 1)
    locks = PageLocks(driver)
    first = memory.allocate(6000)
    for piece in (first, first[10:], memory.allocate_private(6000)):
        locks.lock(piece)
    ((address, size, _),) = [call.args for call in driver.cuMemHostRegister_v2.call_args_list]
    assert (address.value, size.value) == (ctypes.addressof(ctypes.c_char.from_buffer(first)), 8192)
    driver.cuMemHostUnregister.assert_not_called()
    locks.lock(memory.allocate(6000))
    assert [call.args[0].value for call in driver.cuMemHostUnregister.call_args_list] == [address.value]


def test_a_refusal_is_logged_once(driver, caplog):
    driver.cuMemHostRegister_v2.return_value = 801
    locks = PageLocks(driver)
    for piece in [memory.allocate(6000), memory.allocate(6000)]:
        locks.lock(piece)
    assert caplog.text.count("CUDA error 801") == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="It needs a GPU.")
def test_the_real_driver_locks_shared_memory():
    bus = PageBus(torch.device("cuda:0"))
    (piece,) = bus.download(torch.ones(4, 5000, dtype=torch.uint8, device="cuda:0"))()
    assert torch.frombuffer(piece, dtype=torch.uint8).is_pinned()
