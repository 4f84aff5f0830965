from dataclasses import replace

import pytest
import torch

from modeling.kernels.activation import silu_gate
from modeling.kernels.experts import count_choices, route, run_experts, takes_fp8_activations
from modeling.kernels.triton import expert_tilings, fp8_experts
from modeling.kernels.triton.expert_tilings import Tiling
from modeling.kernels.triton.sorting import sort_pairs
from modeling.kernels.triton.tiles import Tile
from modeling.matrix import noting_blocks
from modeling.streams import Pending
from tests.modeling.kernels.matrices import random_matrix
from tests.modeling.kernels.twins import DTYPES, assert_rows_close, needs_gpu, on_gpu, strided


def make_experts(format, count, width, hidden, **where):
    return random_matrix(format, count, 2 * width, hidden, **where), random_matrix(
        format, count, hidden, width, **where
    )


def choose(num_tokens, num_experts, top_k, device):
    shares, chosen = torch.rand(num_tokens, num_experts, device=device).topk(top_k)
    return chosen.int(), shares


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("count", "top_k", "biased", "softmax", "normalise"),
    [(48, 8, True, False, True), (32, 2, False, True, True), (6, 3, True, True, False)],
)
@pytest.mark.parametrize("num_tokens", [1, 5])
def test_route(device, dtype, count, top_k, biased, softmax, normalise, num_tokens):
    x, gate = strided(num_tokens, 32, dtype=dtype, device=device), torch.randn(count, 32, device=device) / 6
    bias = torch.randn(count, device=device) - 5 if biased else None
    tables = []
    for run in (route.triton, route.twin):
        chosen, shares = run(x, gate, bias, top_k, softmax=softmax, normalise=normalise, factor=2.5)
        assert chosen.dtype == torch.int32
        tables.append(shares.new_zeros(num_tokens, count).scatter_(1, chosen.long(), shares))
    torch.testing.assert_close(*tables)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("format", "width"), [("plain", 6), ("fp8", 32), ("int4", 32), ("nvfp4", 48), ("mxfp4", 32)])
@pytest.mark.parametrize("num_tokens", [1, 26])
def test_experts(device, dtype, format, width, num_tokens):
    experts = make_experts(format, 3, width, 96, dtype=dtype, device=device)
    args = strided(num_tokens, 96, dtype=dtype, device=device), *experts, *choose(num_tokens, 3, 2, device)
    assert_rows_close(run_experts.triton(*args), run_experts.twin(*args))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("num_tokens", [1, 5])
def test_int4_in_phases_beside_a_shared_expert(device, dtype, num_tokens):
    experts = make_experts("int4", 3, 64, 192, dtype=dtype, device=device)
    x = torch.randn(num_tokens, 192, dtype=dtype, device=device)
    base = Pending(torch.sin, x)
    args = x, *experts, *choose(num_tokens, 5, 2, device), 1
    assert_rows_close(run_experts.triton(*args, base=base), run_experts.twin(*args, base=base))


def in_blocks(matrix):
    return noting_blocks(replace(matrix, scale=matrix.scale[:, ::128].repeat_interleave(128, 1)))


def make_block_experts(count, width, hidden, num_tokens, device):
    """The arguments of `run_experts`."""
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    by_row = make_experts("fp8", count, width, hidden, dtype=dtype, device=device)
    experts = [in_blocks(matrix) for matrix in by_row]
    assert all(map(takes_fp8_activations, experts)) and not any(noting_blocks(matrix).in_blocks for matrix in by_row)
    return strided(num_tokens, hidden, dtype=dtype, device=device), *experts, *choose(num_tokens, count + 1, 2, device)


@pytest.mark.parametrize("sizes", [(3, 256, 128, 70), (2, 128, 256, 1), on_gpu((16, 2048, 4096, 300))])
def test_fp8_activations(device, sizes):
    args = make_block_experts(*sizes, device)
    assert_rows_close(run_experts.triton(*args), run_experts.twin(*args))
    rounded = run_experts.triton(*args, fp8_activations=True)
    assert_rows_close(rounded, run_experts.twin(*args, fp8_activations=True), 2e-2)
    assert_rows_close(rounded, run_experts.twin(*args), 8e-2)


@pytest.mark.parametrize("sizes", [(2, 256, 128, 210), on_gpu((16, 256, 4096, 2100))])
def test_each_product_of_narrow_fp8_experts(device, sizes):
    """Apart, since among so many rows some large activation lies on a tie, and rounds the other way in the twin."""
    x, gate_up, down, chosen, shares = make_block_experts(*sizes, device)
    count = len(down.data)
    up_tiling, down_tiling = fp8_experts.choose_fp8_tilings(chosen.numel() // count, down)
    x = x.contiguous()
    pairs = sort_pairs(chosen, shares, 0, count, up_tiling.tokens)
    tokens = fp8_experts.round_rows(x)
    inner = fp8_experts.project_up(tokens, gate_up, pairs, up_tiling, top_k=2)
    parts = fp8_experts.project_down(inner, down, pairs, down_tiling, x.dtype)
    order = pairs.order[: (chosen < count).sum()].long()
    for expert in range(count):
        (places,) = (chosen.flatten()[order] == expert).nonzero(as_tuple=True)
        exact = silu_gate.twin(widened(tokens)[order[places] // 2] @ gate_up[expert].dense(torch.float32).T)
        got = widened(inner)[places]
        half_steps = exact.abs() / 16  # FP8 has three bits after the point
        assert ((got - exact).abs() <= half_steps + 2e-3 * exact.abs().amax(1, keepdim=True)).all()
        assert_rows_close(parts[order[places]], (got @ down[expert].dense(torch.float32).T).to(x.dtype))
    whole = x, gate_up, down, chosen, shares
    assert_rows_close(run_experts.triton(*whole, fp8_activations=True), run_experts.twin(*whole), 8e-2)


def widened(rounded):
    return rounded.values.float() * rounded.scales.repeat_interleave(128, 1)


def test_an_expert_that_overflows_the_largest_tile(device, monkeypatch):
    monkeypatch.setattr(expert_tilings, "choose_tile", lambda *_: Tile(256, 16, 16, 8, 1))
    experts = make_experts("plain", 2, 8, 16, dtype=torch.float32, device=device)
    chosen = (torch.randperm(290, device=device) < 33).int()[:, None]  # 256 + 1 tokens, and one past the short tile
    args = torch.randn(290, 16, device=device), *experts, chosen, torch.rand(290, 1, device=device)
    assert_rows_close(run_experts.triton(*args), run_experts.twin(*args))


@pytest.mark.parametrize(("format", "joins_phases"), [("plain", False), ("int4", False), ("int4", True)])
def test_tiles_of_two_parts_that_the_second_product_takes_in_pieces(device, monkeypatch, format, joins_phases):
    up = Tiling(Tile(96, 64, 128, 4, 2, joins_phases), tails=(16, 48))
    down = Tiling(Tile(48, 64, 64, 4, 2, joins_phases), columns=2, tails=(32,))
    monkeypatch.setattr("modeling.kernels.triton.experts.choose_tilings", lambda *_: (up, down))
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    counts = torch.tensor([16, 0, 17, 33, 49, 97], device=device)
    chosen = torch.arange(6, device=device).repeat_interleave(counts)[torch.randperm(212, device=device)].int()[:, None]
    x = torch.randn(212, 192, dtype=dtype, device=device)
    args = x, *make_experts(format, 6, 64, 192, dtype=dtype, device=device), chosen, torch.rand(212, 1, device=device)
    assert_rows_close(run_experts.triton(*args), run_experts.twin(*args))


@pytest.mark.parametrize("first", [0, 3])
@pytest.mark.parametrize("num_tokens", [3, 16, 17, 140])
def test_padding_and_other_ranks_choices_add_nothing(device, first, num_tokens):
    experts = make_experts("plain", 3, 8, 16, dtype=torch.float32, device=device)
    x, (chosen, shares) = torch.randn(num_tokens, 16, device=device), choose(num_tokens, 24, 8, device)
    x[-2:], chosen[-2:], shares[-2:] = torch.nan, -1, torch.nan
    chosen[chosen == first + 1] = 23  # an expert that nobody chose
    args = x, *experts, chosen, shares, first
    assert_rows_close(run_experts.triton(*args), run_experts.twin(*args))


@needs_gpu
@pytest.mark.parametrize(
    ("format", "count", "width", "hidden", "top_k"),
    [
        ("fp8", 136, 2048, 4096, 8),  # the stack passes 2**31 elements
        ("fp8", 16, 1536, 3072, 8),
        ("int4", 16, 2048, 7168, 8),
        ("nvfp4", 16, 2048, 7168, 8),
        ("mxfp4", 16, 2048, 4096, 8),
        ("plain", 4, 9216, 6144, 2),
    ],
)
@pytest.mark.parametrize("tokens_each", [1, 10, 20, 40, 70, 280])  # one for each size of tile
def test_published_sizes(device, format, count, width, hidden, top_k, tokens_each):
    experts = make_experts(format, count, width, hidden, dtype=torch.bfloat16, device=device)
    num_tokens = tokens_each * count // top_k
    x = torch.randn(num_tokens, hidden, dtype=torch.bfloat16, device=device)
    args = x, *experts, *choose(num_tokens, count, top_k, device)
    out = run_experts.triton(*args)
    assert_rows_close(out, run_experts.twin(*args))
    assert all(torch.equal(out, run_experts.triton(*args)) for _ in range(4))  # a race shows as a difference


@needs_gpu
@pytest.mark.parametrize(("format", "hidden"), [("fp8", 4096), ("int4", 7168)])
@pytest.mark.parametrize("num_tokens", [3, 8, 9, 100, 333, 640, 1100, 1400, 2100])
def test_narrow_experts_of_one_rank(device, format, hidden, num_tokens):
    experts = make_experts(format, 48, 256, hidden, dtype=torch.bfloat16, device=device)
    x = torch.randn(num_tokens, hidden, dtype=torch.bfloat16, device=device)
    args = x, *experts, *choose(num_tokens, 64, 8, device), 8
    out = run_experts.triton(*args, num_experts=64)
    assert_rows_close(out, run_experts.twin(*args))
    assert all(torch.equal(out, run_experts.triton(*args, num_experts=64)) for _ in range(4))


@needs_gpu
@pytest.mark.parametrize("num_tokens", [100, 3000])
def test_routing_at_a_published_size_keeps_float32_precision(device, num_tokens):
    x, gate = torch.randn(num_tokens, 7168, device=device).bfloat16(), torch.randn(384, 7168, device=device) / 85
    chosen, shares = route.triton(x, gate, None, 8, softmax=False, normalise=False, factor=1.0)
    scores = (x.double() @ gate.double().T).sigmoid().float()
    torch.testing.assert_close(shares, scores.gather(1, chosen.long()))
    torch.testing.assert_close(shares.sort(descending=True).values, scores.topk(8).values)


@needs_gpu
def test_a_graph_follows_new_routing(device):
    experts = make_experts("fp8", 4, 32, 96, dtype=torch.bfloat16, device=device)
    x, gate = torch.randn(3, 96, dtype=torch.bfloat16, device=device), torch.randn(4, 96, device=device)

    def step():
        base = Pending(torch.sin, x)
        routing = route.triton(x, gate, None, 2, softmax=True, normalise=True, factor=1)
        return run_experts.triton(x, *experts, *routing, base=base)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step()
    x.normal_()
    graph.replay()
    assert torch.equal(out, step())


@pytest.mark.parametrize("num_tokens", [1, 70])
def test_choices_are_counted_without_those_of_padding(device, num_tokens):
    chosen = torch.randint(11, (num_tokens, 3, 5), dtype=torch.int32, device=device)
    owners = torch.arange(num_tokens, dtype=torch.int32, device=device) % 4
    live = chosen[owners != 3]
    expected = [(1 + live[:, layer].flatten().bincount(minlength=11)).tolist() for layer in range(3)]
    for count in (count_choices.triton, count_choices.twin):
        counts = torch.ones(3, 11, dtype=torch.int64, device=device)
        count(counts, chosen, owners, 3)
        assert counts.tolist() == expected
