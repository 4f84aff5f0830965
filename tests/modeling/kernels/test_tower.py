"""The towers' Triton kernels against their twins, and the attention twin against a dense mask."""

from itertools import accumulate

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from modeling.kernels.patchify import patchify
from modeling.kernels.tower_attention import Packing, tower_attention
from modeling.kernels.tower_linear import fp8_linear, gated_linear, quantise_rows
from modeling.kernels.tower_rotary import rotate
from tests.modeling.kernels.twins import assert_rows_close, needs_gpu, on_gpu

pytest.importorskip("triton")

TOLERANCE = {torch.float32: {"atol": 2e-5, "rtol": 0}, torch.bfloat16: {"atol": 0.02, "rtol": 0.01}}
REACH = {
    "full": {},
    "banded": {"before": 6, "after": 6, "sinks": True},
    "wide band, reordered": {"before": 64, "after": 64, "sinks": True, "reordered": True},
    "behind": {"before": 4},
    "causal": {"after": 0},
    "causal window": {"before": 5, "after": 0},
}


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=str)
def dtype(request, device):
    if request.param == torch.bfloat16 and device.type == "cpu":
        pytest.skip("Triton's interpreter does not compute in bfloat16")
    torch.manual_seed(0)
    return request.param


def attention_case(lengths, size, reach, device, dtype, heads=(2, 1, 1)):
    q, k, v = torch.randn(sum(lengths), sum(heads), size + 8).to(device, dtype)[..., :size].split(heads, 1)
    order = torch.cat([end - n + torch.randperm(n) for n, end in zip(lengths, accumulate(lengths), strict=True)])
    sinks = 2 * torch.randn(heads[0]).to(device) if reach.get("sinks") else None
    packing = Packing.of(lengths, device, order.to(device, torch.int32))
    return reach | {"q": q, "k": k, "v": v, "packing": packing, "sinks": sinks}


@pytest.mark.parametrize(
    ("reach", "size"), [*((name, 72) for name in REACH), ("full", 16), ("banded", 24), ("causal", 64), ("full", 8)]
)
def test_attention_matches_twin(reach, size, device, dtype):
    case = attention_case([1, 33, 131, 4, 4], size, REACH[reach], device, dtype)
    expected = tower_attention.twin(**case | {name: case[name].float() for name in "qkv"})
    torch.testing.assert_close(tower_attention.triton(**case).float(), expected, **TOLERANCE[dtype])


@pytest.mark.parametrize(("reach", "size"), [("full", 72), ("wide band, reordered", 64)])
def test_attention_reads_no_padding(reach, size, device, dtype):
    """As in a graph: the last rows belong to no sequence, and the last sequences are empty."""
    case = attention_case([37, 9], size, REACH[reach], device, dtype, heads=(4, 1, 1))
    expected = tower_attention.twin(**case | {name: case[name].float() for name in "qkv"})
    padded = {name: torch.cat((case[name], case[name][:18] * torch.nan)) for name in "qkv"}
    padded["packing"] = Packing.of([37, 9, 0, 0], device, case["packing"].order)
    torch.testing.assert_close(tower_attention.triton(**case | padded)[:46].float(), expected, **TOLERANCE[dtype])


def linear_case(num_rows, num_outputs, num_inputs, device):
    half = torch.bfloat16 if device.type == "cuda" else torch.float16
    x, weight = (torch.randn(count, num_inputs).to(device, half) for count in (num_rows, num_outputs))
    return x, weight * num_inputs**-0.5, torch.randn(num_outputs).to(device, half)


@pytest.mark.parametrize("shape", [(1100, 272, 80), (3, 20, 12), on_gpu((3001, 9216, 1280))])
def test_gated_linear_matches_twin(shape, device):
    x, weight, bias = linear_case(*shape, device)
    expected = gated_linear.twin(x.float(), weight.float(), bias.float())
    assert_rows_close(gated_linear.triton(x, weight, bias).float(), expected, 0.01)


@needs_gpu
@pytest.mark.parametrize(("shape", "gated"), [((3001, 9216, 1280), True), ((130, 1280, 4608), False)])
def test_fp8_linear_matches_twin(shape, gated, device):
    x, weight, bias = linear_case(*shape, device)
    case = *quantise_rows.twin(x), *quantise_rows.twin(weight), bias, gated
    assert_rows_close(fp8_linear.triton(*case), fp8_linear.twin(*case), 0.01)


@needs_gpu
@pytest.mark.parametrize("with_norm", [False, True])
def test_quantised_rows_keep_three_bits_of_each_value(with_norm, device):
    x, residual = (torch.randn(2, 5, 1280) * torch.logspace(-2, 3, 5)[:, None]).to(device, torch.bfloat16)
    gains, total = torch.rand_like(x[0]) + 0.5, x + residual
    expected = torch.rms_norm(total.float(), [1280], gains.float(), 1e-6) if with_norm else x.float()
    for run in quantise_rows.twin, quantise_rows.triton:
        values, scales = run(x, stream := residual.clone(), gains, 1e-6) if with_norm else run(x)
        assert (values.float().abs().amax(1) == 448).all()
        torch.testing.assert_close(values.float(), expected / scales[:, None], rtol=2**-4, atol=2**-9)
        assert not with_norm or stream.equal(total)


@pytest.mark.parametrize("reach", REACH)
def test_attention_twin_matches_a_dense_mask(reach):
    torch.manual_seed(0)
    lengths = [300, 5, 5, 129]
    case = attention_case(lengths, 24, REACH[reach], "cpu", torch.float32, heads=(4, 2, 2))
    sequence = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    place = case["packing"].order.argsort() if case.get("reordered") else torch.arange(sum(lengths))
    ahead = place - place[:, None]
    visible = (sequence == sequence[:, None]) & (-ahead <= case.get("before", 999)) & (ahead <= case.get("after", 999))
    k, v = (case[name].double()[:, [0, 0, 1, 1]] for name in "kv")
    shares = (torch.einsum("ihc,jhc->hij", case["q"].double(), k) / 24**0.5).exp() * visible
    sinks = 0 if case["sinks"] is None else case["sinks"].exp()[:, None, None]
    expected = torch.einsum("hij,jhc->ihc", shares / (shares.sum(-1, keepdim=True) + sinks), v)
    torch.testing.assert_close(tower_attention.twin(**case), expected.float(), **TOLERANCE[torch.float32])


def test_attention_twin_in_bfloat16_stays_near_float32():
    case = attention_case([1100, 300, 300, 7], 24, {}, "cpu", torch.bfloat16)
    expected = tower_attention.twin(**case | {name: case[name].float() for name in "qkv"})
    assert_rows_close(tower_attention.twin(**case).float(), expected, 0.03)


@pytest.mark.parametrize("reach", ["full", "wide band, reordered"])
def test_attention_twin_makes_nothing_square(reach):
    length = 4096
    case = attention_case([length], 16, REACH[reach], "cpu", torch.float32)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        tower_attention.twin(**case)
    limit = length**2 + torch.get_num_threads() * 2**20  # a byte for each pair, and a tile for each thread
    assert 0 < max(event.self_cpu_memory_usage for event in run.events()) < limit


@pytest.mark.parametrize(("num_heads", "size"), [(5, 72), (3, 24), (4, 16), (40, 64)])
def test_rotary_matches_twin(num_heads, size, device, dtype):
    x = torch.randn(7, num_heads + 2, size).to(device, dtype)
    angles = 50 * torch.rand(7, size // 2).to(device)
    turns, expected = torch.cat((angles.cos(), angles.sin()), 1), x.clone()
    rotate.twin(expected[:, :num_heads], turns)
    rotate.triton(x[:, :num_heads], turns)
    torch.testing.assert_close(x, expected, **TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("source", "target", "size", "cell", "resize"),
    [
        ((107, 150), (32, 96), 16, 2, True),
        ((20, 45), (64, 64), 16, 2, True),
        ((1, 1), (32, 32), 16, 2, True),
        ((29, 75), (56, 84), 14, 2, False),
        ((16, 32), (16, 32), 4, 4, False),
    ],
)
def test_patchify_matches_twin(source, target, size, cell, resize, device, dtype):
    frames = torch.randint(256, (2, source[0], source[1] + 3, 4), dtype=torch.uint8).to(device)[:, :, 3:, :3]
    mean_std = torch.tensor([[0.48, 0.46, 0.41], [0.27, 0.26, 0.28]], device=device)
    shape = target[0] * target[1] // size**2, 2, 3 * size**2
    out, expected = (torch.zeros(shape, device=device, dtype=dtype).transpose(0, 1) for _ in range(2))
    patchify.twin(frames, expected, mean_std, *target, size, cell, resize)
    patchify.triton(frames, out, mean_std, *target, size, cell, resize)
    # Source positions are float32, so over noise a resize moves with the last bit of one.
    tolerance = {"atol": 5e-4, "rtol": 0} if resize and dtype == torch.float32 else TOLERANCE[dtype]
    torch.testing.assert_close(out, expected, **tolerance)
