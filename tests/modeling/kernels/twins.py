"""Compares a kernel with its torch twin."""

import pytest
import torch

# Triton's interpreter has no bfloat16 arithmetic, and is too slow for published sizes.
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DTYPES = [pytest.param(torch.float32, id="float32"), pytest.param(torch.bfloat16, id="bfloat16", marks=needs_gpu)]
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2}


def on_gpu(*values):
    return pytest.param(*values, marks=needs_gpu)


def strided(*shape, dtype, device):
    """Random values in a view whose rows have gaps between them."""
    return torch.randn(*shape[:-1], shape[-1] + 16, device=device).to(dtype)[..., : shape[-1]]


def assert_rows_close(got, expected, tolerance=None):
    """Each row by itself, so that one wrong token or head cannot hide among the others."""
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    error = (got.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1).clamp(min=1e-20)
    assert error.max().item() <= (tolerance or TOLERANCES[got.dtype])
