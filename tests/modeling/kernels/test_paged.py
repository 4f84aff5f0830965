from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from modeling.kernels.paged import (
    Extent,
    PaddedSequences,
    Sequences,
    expanded_attention,
    find_slots,
    latent_attention,
    padded_window_attention,
    paged_attention,
    rotate_and_store,
    rotate_and_store_latent,
)
from modeling.kernels.triton import paged_attention as launches
from tests.modeling.kernels.twins import DTYPES, assert_rows_close, needs_gpu, on_gpu, strided

FP8 = torch.float8_e4m3fn
# (new tokens, length) of each sequence, around the edges of pages, tiles and windows. Length 0 is padding.
SHORT = [(1, 1), (1, 8), (1, 9), (1, 0), (1, 16), (1, 17), (1, 50), (2, 2), (9, 9), (19, 41)]
LONG = [(1, 127), (1, 128), (1, 129), (1, 0), (1, 5000), (3, 700), (300, 300), (200, 1100)]
fp8_or_not = pytest.mark.parametrize("fp8", [False, True], ids=["same", "fp8"])


def lay_out(step, page, device, window=None):
    """Shuffled pages. Entries that must not be read lead to page 0, which `make_cache` fills with NaN."""
    width = max(length for _, length in step) // page + 2
    table = torch.randperm(len(step) * width).view(-1, width).int() + 1
    for row, (new, length) in zip(table, step, strict=True):
        row[-(-length // page) :] = 0
        row[: max(0, length - new - window + 1) // page if window else 0] = 0
    news, lengths = zip(*step, strict=True)
    starts, lengths = (torch.tensor(v, dtype=torch.int32, device=device) for v in ([0, *accumulate(news)], lengths))
    return table.to(device), Sequences(starts, lengths, news.count(1), max(news)), sum(news)


def make_cache(table, *shape, dtype):
    cache = torch.randn(table.numel() + 1, *shape, device=table.device)
    cache[0] = torch.nan
    return cache.to(dtype)


def attention_case(step, heads, kv_heads, k_width, v_width, page, window, sinks, dtype, fp8, device):
    table, sequences, num_tokens = lay_out(step, page, device, window)
    q = strided(num_tokens, heads, k_width, dtype=dtype, device=device)
    caches = [make_cache(table, page, kv_heads, width, dtype=FP8 if fp8 else dtype) for width in (k_width, v_width)]
    sinks = torch.randn(heads, device=device) + 2 if sinks else None
    return q, *caches, table, sequences, k_width**-0.5, window, sinks, 0.7


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("step", "heads", "kv_heads", "k_width", "v_width", "page", "window", "sinks", "fp8"),
    [
        (SHORT, 4, 2, 24, 16, 4, 8, True, False),
        (SHORT, 3, 1, 64, 64, 16, None, False, False),
        (SHORT, 2, 1, 24, 16, 8, 40, True, True),
        ([(1, 150)], 2, 1, 8, 12, 32, None, True, False),
        ([(1, 300), (1, 3), (1, 0), (1, 64), (1, 65)], 2, 1, 8, 8, 16, None, True, False),
        ([(5, 330), (18, 100)], 2, 1, 8, 8, 16, None, True, False),
        ([(1, 200), (20, 150)], 1, 1, 8, 8, 16, 100, False, False),
        on_gpu([(1, 32768), *[(1, 1024)] * 31], 8, 1, 192, 128, 16, None, False, False),
        on_gpu([(40, 20000), (2, 1025)], 8, 1, 192, 128, 16, None, False, False),
        on_gpu([(1, 900), (1500, 1500), (65, 70)], 8, 1, 192, 128, 16, None, False, False),
        on_gpu(LONG, 28, 4, 128, 128, 16, None, False, False),
        on_gpu(LONG, 16, 4, 256, 256, 16, None, False, False),
        on_gpu(LONG, 64, 8, 192, 128, 16, 128, True, False),
        on_gpu(LONG, 64, 4, 192, 128, 16, None, False, False),
        on_gpu(LONG, 64, 4, 192, 128, 16, None, False, True),
        on_gpu(LONG, 48, 8, 128, 128, 16, None, False, False),
        on_gpu([(1, 70 + n) for n in range(140)], 64, 4, 192, 128, 16, None, False, False),
    ],
)
def test_attention(device, dtype, step, heads, kv_heads, k_width, v_width, page, window, sinks, fp8):
    args = attention_case(step, heads, kv_heads, k_width, v_width, page, window, sinks, dtype, fp8, device)
    assert_rows_close(paged_attention.triton(*args), paged_attention.twin(*args))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("step", "heads", "kv_heads", "k_width", "v_width", "window", "fp8"),
    [
        ([*SHORT, (5, 0), (0, 0), (0, 0)], 4, 2, 24, 16, 8, False),
        ([(16, 16), (1, 3), (17, 60), (0, 0)], 3, 1, 8, 8, 40, True),
        on_gpu([*LONG, (77, 0), *[(0, 0)] * 300], 8, 1, 192, 128, 128, False),
        on_gpu([*LONG, (0, 0)], 64, 8, 192, 128, 128, True),
    ],
)
def test_a_padded_step_in_one_launch(device, dtype, step, heads, kv_heads, k_width, v_width, window, fp8):
    args = attention_case(step, heads, kv_heads, k_width, v_width, 16, window, True, dtype, fp8, device)
    q, k, v, table, sequences, *rest = args
    order = torch.randperm(len(table), device=device)
    padded = PaddedSequences(sequences.starts, sequences.lengths, table_rows=order.argsort().int())
    expected = paged_attention.twin(*args)
    for attend in (padded_window_attention.triton, padded_window_attention.twin):
        assert_rows_close(attend(q, k, v, table[order], padded, *rest), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("lengths", "size", "heads", "kv_heads", "width", "window"),
    [
        ([6, 97], 6, 4, 1, 8, None),
        ([6, 97], 6, 4, 1, 8, 40),
        on_gpu([16, 1030, 5000], 16, 64, 8, 128, None),
        on_gpu([8, 1030, 5000], 8, 16, 1, 128, 1024),
    ],
)
def test_attention_within_a_block(device, dtype, lengths, size, heads, kv_heads, width, window):
    step = [(size, length) for length in lengths]
    args = list(attention_case(step, heads, kv_heads, width, width, 16, window, True, dtype, False, device))
    args[4] = replace(args[4], num_single=len(step), max_short=size, is_causal=False)
    assert_rows_close(paged_attention.triton(*args), paged_attention.twin(*args))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("step", "heads", "width", "rotary", "fp8"),
    [
        (SHORT[3:], 2, 64, 16, False),
        ([(1, 20), (3, 5)], 20, 24, 8, True),
        on_gpu(LONG, 64, 512, 64, False),
        on_gpu(LONG, 64, 512, 64, True),
        on_gpu(LONG[:5], 8, 512, 64, False),
    ],
)
def test_latent_attention(device, dtype, step, heads, width, rotary, fp8):
    table, sequences, num_tokens = lay_out(step, 16, device)
    q_latent = strided(heads, num_tokens, width, dtype=dtype, device=device).transpose(0, 1)
    q_rotary = strided(num_tokens, heads, rotary, dtype=dtype, device=device)
    cache = make_cache(table, 16, 1, width + rotary, dtype=FP8 if fp8 else dtype)
    args = q_latent, q_rotary, cache, table, sequences, width**-0.5, 0.7
    assert_rows_close(latent_attention.triton(*args), latent_attention.twin(*args))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [None, 8])
def test_draft_tokens_are_verified_in_one_pass(device, dtype, window):
    step = [(4, 4), (1, 70), (3, 17), (4, 290), (1, 0)]
    q, k, v, table, sequences, *rest = attention_case(step, 4, 2, 24, 16, 16, window, True, dtype, False, device)
    padded = torch.cat((q, q[:7]))  # rows of no sequence, as in a replayed step
    args = padded, k, v, table, Sequences(sequences.starts, sequences.lengths, len(step), 4, max_short=4), *rest
    assert_rows_close(paged_attention.triton(*args), paged_attention.twin(*args))
    room = padded.new_zeros(len(padded), 4, 16)
    assert paged_attention.triton(*args, room) is room
    assert_rows_close(room, paged_attention.twin(*args))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("step", "heads", "plain", "rotary"),
    [
        ([(2, 2), (17, 33), (3, 200)], 2, 16, 8),
        on_gpu([(300, 300), (256, 5000)], 8, 128, 64),
        on_gpu([(2047, 2047)], 8, 128, 64),
    ],
)
def test_expanded_attention(device, dtype, step, heads, plain, rotary):
    _, sequences, num_tokens = lay_out(step, 16, device)
    positions = len(step), max(length for _, length in step)
    q = strided(num_tokens, heads, plain + rotary, dtype=dtype, device=device)
    keys, values = strided(*positions, heads, 2 * plain, dtype=dtype, device=device).chunk(2, -1)
    args = q, keys, strided(*positions, 1, rotary, dtype=dtype, device=device), values, sequences, plain**-0.5, 0.7
    assert_rows_close(expanded_attention.triton(*args), expanded_attention.twin(*args))


@fp8_or_not
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("step", "heads", "k_width", "v_width"),
    [([(1, 9), (3, 20), (2, 2), (12, 47), (10, 10), (4, 33)], 2, 24, 16), on_gpu([(8192, 9000), (9, 50)], 8, 192, 128)],
)
def test_long_prefills_are_gathered(device, monkeypatch, dtype, fp8, step, heads, k_width, v_width):
    monkeypatch.setattr(launches, "LEAST_GATHERED", 10)
    q, k, v, table, sequences, *rest = attention_case(
        step, heads, 1, k_width, v_width, 16, None, True, dtype, fp8, device
    )
    extents = [Extent(first, *one) for first, one in zip(sequences.starts.tolist(), step, strict=False)]
    args = q, k, v, table, replace(sequences, extents=tuple(extents[sequences.num_single :])), *rest
    assert_rows_close(paged_attention.triton(*args), paged_attention.twin(*args))


@needs_gpu
def test_a_graph_follows_new_lengths(device):
    args = attention_case([(1, 900)] * 3, 64, 4, 192, 128, 16, None, False, torch.bfloat16, False, device)
    paged_attention.triton(*args)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = paged_attention.triton(*args)
    args[4].lengths.copy_(torch.tensor([65, 899, 0]))
    graph.replay()
    assert_rows_close(out, paged_attention.twin(*args))


def turns_and_slots(rotary, device):
    angles = torch.rand(5, rotary // 2, device=device) * 6
    return torch.cat((angles.cos(), angles.sin()), -1), torch.randperm(12, device=device)[:5].int()


def assert_stored_alike(got, expected):
    if got.dtype == FP8:  # rounding in another order may land on the next value
        torch.testing.assert_close(got.float(), expected.float(), rtol=1 / 8, atol=2**-9)
    else:
        assert_rows_close(got, expected)


@fp8_or_not
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "k_width", "v_width", "rotary"),
    [(3, 1, 24, 16, 8), (2, 2, 12, 12, 12), (20, 4, 192, 128, 64)],
)
def test_rotate_and_store(device, dtype, fp8, heads, kv_heads, k_width, v_width, rotary):
    widths = [heads * k_width, kv_heads * k_width, kv_heads * v_width]
    projection = torch.randn(5, sum(widths), dtype=dtype, device=device)
    projection[0, -1] = 1000  # beyond FP8's range
    turns, slots = turns_and_slots(rotary, device)
    results = []
    for run in (rotate_and_store.triton, rotate_and_store.twin):
        q, k, v = projection.clone().split(widths, -1)
        q, k, v = q.view(5, heads, -1), k.view(5, kv_heads, -1), v.view(5, kv_heads, -1)
        caches = [torch.ones(3, 4, kv_heads, w, device=device).to(FP8 if fp8 else dtype) for w in (k_width, v_width)]
        run(q, k, v, turns, *caches, slots, 0.5, 0.707)
        results.append((q, *caches))
    for got, expected in zip(*results, strict=True):
        assert_stored_alike(got, expected)


@fp8_or_not
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "width", "rotary"), [(3, 48, 12), (64, 512, 64)])
def test_rotate_and_store_latent(device, dtype, fp8, heads, width, rotary):
    queries = torch.randn(5, heads, 16 + rotary, dtype=dtype, device=device)
    latent = strided(5, width + rotary, dtype=dtype, device=device)
    weight = torch.randn(width, dtype=dtype, device=device)
    turns, slots = turns_and_slots(rotary, device)
    results = []
    for run in (rotate_and_store_latent.triton, rotate_and_store_latent.twin):
        q, cache = queries.clone(), torch.ones(3, 4, 1, width + rotary, device=device).to(FP8 if fp8 else dtype)
        run(q[..., 16:], latent, weight, 0.1, turns, cache, slots, 0.5)
        results.append((q, cache))
    for got, expected in zip(*results, strict=True):
        assert_stored_alike(got, expected)


@pytest.mark.parametrize(("num_tokens", "page"), [(1, 16), (129, 4), (300, 1)])
def test_slots_follow_each_tokens_row_of_the_tables(device, num_tokens, page):
    tables = torch.randperm(3 * 5 * 7, device=device).int().view(3, 5, 7)[:-1]
    rows, positions = (torch.randint(most, (num_tokens,), dtype=torch.int32, device=device) for most in (5, 7 * page))
    places = list(zip(rows.tolist(), positions.tolist(), strict=True))
    expected = [[pool[row][at // page] * page + at % page for row, at in places] for pool in tables.tolist()]
    for find in (find_slots.triton, find_slots.twin):
        assert find(tables, rows, positions, page).tolist() == expected
