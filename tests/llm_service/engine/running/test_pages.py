from unittest.mock import Mock

import pytest
import torch

from llm_service.engine.running.pages import PageStore
from llm_service.engine.scheduling.cache import CacheShape
from llm_service.engine.scheduling.handover import Exports
from llm_service.engine.scheduling.plan import Plan
from llm_service.engine.scheduling.step import PageCopy
from llm_service.models.layers.state import PagedState
from llm_service.parallel.ranks import Ranks
from protocol.generation import PageRun
from protocol.transport import memory


def page_store(cache):
    state = PagedState(None, heads=slice(0, 1), num_heads=1, widths=cache.shape[-1:], tensors=(cache,))
    return PageStore([state], CacheShape(4, {None: len(cache)}), Ranks(cache.device))


@pytest.mark.parametrize("width", [1001, 1002, 1004, 1008])
def test_pages_leave_in_shared_pieces_that_name_their_runs(width, device, monkeypatch):
    monkeypatch.setattr("llm_service.engine.running.pages._PIECE_BYTES", 16_000)
    cache = torch.randint(256, (9, 4, 1, width), dtype=torch.uint8, device=device)
    store = page_store(cache)
    places = [8, 1, 2, 7, 0, 5, 3]
    whole, _ = store.read(PageCopy(pool=0, pages=places, lane=0))
    pieces = store.download(whole)()
    assert b"".join(pieces) == cache[places].cpu().numpy().tobytes()
    assert memory.descriptor_of(pieces[0]) is not None
    plan = Plan(exporters=[(Mock(), PageRun(0, first=10, count=7))])
    outputs = Exports([Mock(page_size=4)], max_step_tokens=4).outputs(plan, [pieces])
    assert [output.pages.run for output in outputs] == [PageRun(0, 10, 3), PageRun(0, 13, 3), PageRun(0, 16, 1)]


def test_neighbouring_imports_are_one_upload_and_a_retry_overwrites_its_pages(device):
    cache = torch.zeros(6, 4, 1, 2, dtype=torch.uint8, device=device)
    store = page_store(cache)
    store.bus = Mock(wraps=store.bus)
    arrivals = [([4, 0], 1), ([2], 2), ([4, 5], 3), ([1], 4)]
    store.write(
        [PageCopy(pool=0, pages=pages, lane=0) for pages, _ in arrivals],
        [memoryview(bytearray([value]) * 8 * len(pages)) for pages, value in arrivals],
    )
    assert cache.flatten(1).tolist() == [[value] * 8 for value in (1, 4, 2, 0, 3, 3)]
    assert store.bus.upload.call_count == 2
