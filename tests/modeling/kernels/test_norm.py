import pytest
import torch

from modeling.kernels.norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from tests.modeling.kernels.twins import DTYPES, assert_rows_close, strided

pytestmark = [pytest.mark.parametrize("dtype", DTYPES), pytest.mark.parametrize("width", [24, 7168])]


def test_norms(device, dtype, width):
    x = strided(3, width, dtype=dtype, device=device).add_(2)
    weight, bias = torch.randn(2, width, dtype=dtype, device=device)
    for norm, *args in [(rms_norm, weight), (layer_norm, weight, bias), (layer_norm, weight, None)]:
        assert_rows_close(norm.triton(x, *args, 0.1), norm.twin(x, *args, 0.1))


def test_fused_norms_update_the_residual(device, dtype, width):
    x, residual = (strided(3, width, dtype=dtype, device=device) for _ in range(2))
    weight, bias = torch.randn(2, width, dtype=dtype, device=device)
    for norm, *args in [(add_rms_norm, weight), (add_layer_norm, weight, bias)]:
        expected = residual.clone()
        assert_rows_close(norm.triton(x, residual, *args, 0.1), norm.twin(x, expected, *args, 0.1))
        assert torch.equal(residual, expected)
