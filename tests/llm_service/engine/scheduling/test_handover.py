"""Prefill in one engine and decode in another, without the network between them."""

import pytest

from llm_service.parallel.layout import ParallelLayout
from protocol.generation import Fill, Filled, Pages
from tests.llm_service import engines, groups

ONE, TWO = ParallelLayout(), ParallelLayout(tp=2)


def export(engine, golden, first=0):
    answers = engines.run(engine, golden.changed(export_from=first), golden.embeddings)
    assert not any(answer.token_ids for answer in answers) and engine.load().num_pages_in_use == 0
    return {submit.request_id: answer.pages for submit, answer in zip(golden.submits, answers, strict=True)}


def fills(reserved, pages):
    """The reserved part of a whole export."""
    for run, data in pages:
        size, wanted = len(data) // run.count, reserved.runs[run.pool]
        for index in range(max(run.first, wanted.first), run.first + run.count):
            page = memoryview(bytearray(data[(index - run.first) * size :][:size]))
            yield Fill(reserved.ticket, Pages(type(run)(run.pool, index, 1), page))


def decode(engine, golden, exports):
    """The tokens, and the most prompt tokens that this engine computed for one request."""
    start, computed = engine.executor.start, dict.fromkeys(exports[golden.name], 0)

    def watch(plan):
        for request, chunk in zip(plan.requests, plan.step.chunks, strict=True):
            computed[request.id] += len(chunk.token_ids) * (chunk.start < request.num_prompt_tokens)
        return start(plan)

    def fill(reserved):
        return [*fills(reserved, exports[golden.name][reserved.request_id]), Filled(reserved.ticket, True)]

    engine.executor.start = watch
    answers = engines.run(engine, golden.changed(min_remote_tokens=0), golden.embeddings, fill)
    assert [answer.token_ids for answer in answers] == golden.expected
    assert engine.load().num_pages_in_use == 0
    return max(computed.values())


@pytest.mark.parametrize(
    ("worker", "decoder", "only"),
    [
        (ONE, TWO, None),
        (TWO, ONE, None),
        (ParallelLayout(pp=2), ParallelLayout(tp=2, dp_attention=True), ("mimo", "kimi", "minimax-text-01-tiny")),
        (ParallelLayout(tp=2, dp_attention=True), ParallelLayout(pp=2), ("mimo", "minimax-text-01-tiny")),
    ],
    ids=["tp1 to tp2", "tp2 to tp1", "pp2 to dp2", "dp2 to pp2"],
)
@pytest.mark.usefixtures("reports_absent_goldens")
def test_every_golden_gives_its_tokens(worker, decoder, only):
    exports = groups.on_every_golden(worker, export, only=only)
    computed = groups.on_every_golden(decoder, decode, exports, only=only)
    assert max(computed.values()) <= groups.SMALL["block_size"]


@pytest.fixture(scope="module")
def mimo():
    golden = next(groups.every_golden())
    longest = max(range(len(golden.submits)), key=lambda index: len(golden.submits[index].token_ids))
    golden.submits, golden.expected = [golden.submits[longest]], [golden.expected[longest]]
    return golden


def start(golden, device, **options):
    return engines.start(golden.folder, device, **groups.SMALL | options)


def test_only_the_last_window_leaves_and_only_what_the_decoder_lacks(mimo, device):
    worker, num_pages = start(mimo, device), (len(mimo.submits[0].token_ids) - 1) // 8
    window = worker.scheduler.caches[0].windows[1]
    for first in (0, num_pages - 1):  # the second time from the worker's prefix cache
        (pages,) = export(worker, mimo, first).values()
        sent = [sum(run.count for run, _ in pages if run.pool == pool) for pool in (0, 1)]
        assert sent == [num_pages - first, min(num_pages - first, -(-(window - 1) // 8))]


def test_fp8_pages_give_the_tokens_of_an_unsplit_engine(mimo, device):
    worker, decoder, whole = (start(mimo, device, kv_cache_dtype="fp8") for _ in range(3))
    unsplit = groups.Golden(
        **vars(mimo) | {"expected": [engines.run(whole, mimo.submits, mimo.embeddings)[0].token_ids]}
    )
    assert decode(decoder, unsplit, {mimo.name: export(worker, mimo)}) <= 8


@pytest.mark.parametrize("ending", ["lost", "preempted", "aborted"])
def test_a_partial_transfer_is_never_used(ending, mimo, device):
    (pages,) = export(start(mimo, device), mimo).values()
    decoder, tickets = start(mimo, device), []

    def fill(reserved):
        tickets.append(reserved.ticket)
        if len(tickets) > 1:  # with the first attempt's late messages
            return [Filled(tickets[0], True), *fills(reserved, pages), Filled(reserved.ticket, True)]
        for message in fills(reserved, [(run, b"\x7f" * len(data)) for run, data in pages[:-1]]):
            decoder.receive(message)
        while (outputs := decoder.step()) is not None:
            assert not outputs
        if ending == "preempted":
            decoder.scheduler.preempt(decoder.scheduler.running[0])
        elif ending == "aborted":
            decoder.scheduler.abort(reserved.request_id)
            decoder.receive(mimo.submits[0])
        return [Filled(reserved.ticket, False)] * (ending == "lost")

    (answer,) = engines.run(decoder, mimo.changed(min_remote_tokens=0), mimo.embeddings, fill)
    assert [answer.token_ids] == mimo.expected and answer.progress.num_cached_tokens == 0
    assert len(tickets) == 1 + (ending == "preempted") and decoder.load().num_pages_in_use == 0


def test_equal_prompts_share_a_transfer_and_a_short_one_has_none(mimo, device):
    (pages,) = export(start(mimo, device), mimo).values()
    decoder, asked, length = start(mimo, device), [], len(mimo.submits[0].token_ids)

    def fill(reserved):
        asked.append(reserved.request_id)
        return [*fills(reserved, pages), Filled(reserved.ticket, True)]

    submits = [mimo.changed(request_id=name, min_remote_tokens=length)[0] for name in "abc"]
    submits += mimo.changed(min_remote_tokens=length + 1, cache_salt="other")
    answers = engines.run(decoder, submits, mimo.embeddings, fill)
    assert [answer.token_ids for answer in answers] == mimo.expected * 4 and asked == ["a"]
