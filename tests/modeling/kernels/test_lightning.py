import pytest
import torch
import torch.nn.functional as F

from modeling.kernels.lightning import lightning_attention
from modeling.kernels.paged import Sequences
from modeling.kernels.split_norm import mean_squares, scale_parts
from tests.modeling.kernels.twins import DTYPES, assert_rows_close, on_gpu, strided


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "width", "longest"), [(2, 24, 37), on_gpu(8, 128, 700)])
def test_lightning_follows_the_recurrence(device, dtype, heads, width, longest):
    counts, lengths, slots = [1, 1, 1, longest, 16], [1, 9, 0, longest, 20], [3, 1, 0, 4, 2]
    starts = torch.tensor([0, *counts]).cumsum(0).tolist()
    qkv = strided(starts[-1], heads * 3 * width, dtype=dtype, device=device).unflatten(1, (heads, -1))
    rates = torch.logspace(0, -5, heads, device=device)
    before = torch.randn(6, heads, width, width, device=device)

    expected, after = torch.zeros(starts[-1], heads, width, device=device), before.clone()
    for start, count, length, slot in zip(starts, counts, lengths, slots, strict=False):
        after[slot] *= length != count
        for token in range(start, start + count) if length else ():
            q, k, v = F.silu(qkv[token].float()).chunk(3, -1)
            after[slot] = after[slot] * (-rates).exp()[:, None, None] + k[:, :, None] * v[:, None]
            expected[token] = (q[:, :, None] * after[slot]).sum(1)

    sequences, real = Sequences(ints(starts, device), ints(lengths, device), 3, longest), torch.arange(starts[-1]) != 2
    for attend in (lightning_attention.twin, lightning_attention.triton):
        states = before.clone()
        out = attend(qkv, rates, states, ints(slots, device), sequences)
        assert_rows_close(out[real], expected[real].to(dtype))
        assert_rows_close(states, after, 2e-5 if dtype == torch.float32 else 2e-3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("widths", [(48, 24), (40, 0), on_gpu((6144, 1024))])
def test_split_norm_of_two_equal_ranks_is_the_whole_norm(device, dtype, widths):
    x, weight = strided(3, sum(widths), dtype=dtype, device=device), torch.randn(sum(widths), device=device).to(dtype)
    parts = zip(x.float().split(widths, 1), weight.float().split(widths), strict=True)
    expected = torch.cat([F.rms_norm(part, w.shape, w, 0.1) for part, w in parts if len(w)], 1).to(dtype)
    for measure, scale in ((mean_squares.twin, scale_parts.twin), (mean_squares.triton, scale_parts.triton)):
        y = x.clone()
        scale(y, widths[0], 2 * measure(x, widths[0]), 2, weight, 0.1)
        assert_rows_close(y, expected)
