"""What each side of a hand-over refuses."""

import asyncio
import shutil
from unittest.mock import Mock

import msgspec
import pytest
from safetensors.torch import load_file, save_file

from llm_service.engine.build import build_engine
from llm_service.engine.options import EngineOptions
from llm_service.front.prefill.remote import RemotePrefiller
from llm_service.parallel.ranks import Ranks
from llm_service.prefill.session import Session
from modeling.loading.checkpoint import Checkpoint
from modeling.options import ModelOptions
from processors.layout import Prompt
from protocol.framing import ProtocolError
from protocol.generation import PageRun, Span
from protocol.messages import Piece, Prefill, Prefilled, PrefillOrder
from protocol.units import Unit
from tests.paths import MIMO_CHECKPOINT
from tests.stand_ins import in_loop

UNIT = Unit(b"k" * 32, b"s" * 32, "vision", b"", 4, 16)


@pytest.mark.parametrize(
    ("message", "num_bytes"),
    [
        (Prefilled(0, [], 0.0), 0),
        (Piece(0, PageRun(0, 2, 1)), 10),  # again
        (Piece(0, PageRun(0, 4, 1)), 10),  # after a gap
        (Piece(0, PageRun(0, 3, 3)), 30),
        (Piece(0, PageRun(0, 3, 1)), 9),
        (Piece(0, PageRun(2, 0, 1)), 10),
        (Piece(0, PageRun(-1, 4, 1)), 6),
    ],
)
@in_loop
async def test_only_the_next_wanted_pages_reach_the_engine(message, num_bytes):
    worker, delivered = RemotePrefiller(Mock(), (10, 6)), []
    runs = [PageRun(0, 2, 3), PageRun(1, 4, 1)]
    job = asyncio.create_task(worker.prefill("a", Prompt([1] * 21), "", runs, delivered.append))
    await asyncio.sleep(0)
    worker.handle(Piece(0, PageRun(0, 2, 1)), memoryview(bytes(10)))
    with pytest.raises(ProtocolError):
        worker.handle(message, memoryview(bytes(num_bytes)))
    assert len(delivered) == 1 and not job.done()


@pytest.mark.parametrize(
    ("token_ids", "spans"),
    [
        ([], []),
        ([1, 100], []),
        ([1, -1], []),
        ([1] * 8, [Span(UNIT.key, 6, 0, 4, 4)]),
        ([1] * 8, [Span(UNIT.key, 0, 2, 4, 4)]),
        ([1] * 8, [Span(b"other", 0, 0, 4, 4)]),
        ([1] * 8, [Span(UNIT.key, 0, 0, 4, 4), Span(UNIT.key, 3, 0, 4, 4)]),
    ],
)
def test_a_worker_refuses_a_prompt_that_is_out_of_range(token_ids, spans):
    session = Session(Mock(numbers=iter([0]), service=Mock(vocab_size=100)), Mock())
    order = msgspec.msgpack.encode(PrefillOrder(token_ids, spans, [(UNIT, "part")], "", 0))
    with pytest.raises(ProtocolError, match="a prompt"):
        session.handle(Prefill(0, "a"), memoryview(order))


@in_loop
async def test_priority_and_rotary_positions_pass_through_a_worker():
    link, service = Mock(), Mock(vocab_size=100)
    caller, session = RemotePrefiller(link, (10,)), Session(Mock(numbers=iter([0, 1]), service=service), Mock())

    async def relay(prompt):
        job = asyncio.create_task(caller.prefill("a", prompt, "", [PageRun(0, 0, 1)], Mock(), priority=7))
        await asyncio.sleep(0)
        message, order = link.send.call_args.args
        job.cancel()
        session.handle(message, memoryview(order))
        await asyncio.sleep(0)

    await relay(Prompt([1] * 5, rotary_positions=bytes(range(60))))
    assert service.generate.call_args.args[1].rotary_positions == bytes(range(60))
    assert service.generate.call_args.kwargs["priority"] == 7
    with pytest.raises(ProtocolError, match="rotary positions"):
        await relay(Prompt([1] * 5, rotary_positions=bytes(40)))


def test_engines_whose_pages_differ_do_not_pair(tmp_path, device):
    def cache_format(model=MIMO_CHECKPOINT, **options):
        small = {"kv_cache_memory_bytes": 1 << 20, "max_num_batched_tokens": 8, "enforce_eager": True}
        checkpoint = Checkpoint(ModelOptions(str(model), dtype="float32"))
        return build_engine(checkpoint, EngineOptions(**small | options), Ranks(device)).ready.cache_format

    tuned = shutil.copytree(MIMO_CHECKPOINT, tmp_path / "tuned") / "model_pp0_ep0_shard1.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(tuned).items()}
    tensors["model.layers.2.self_attn.q_proj.weight"] *= 1.02
    save_file(tensors, tuned)
    others = [cache_format(tuned.parent), cache_format(block_size=8), cache_format(kv_cache_dtype="fp8")]
    assert cache_format() == cache_format(max_num_seqs=3) and len({cache_format(), *others}) == 4
