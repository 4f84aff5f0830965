import pytest

from modeling.kernels.activation import silu_gate
from tests.modeling.kernels.twins import DTYPES, assert_rows_close, strided


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [6, 4304])
def test_silu_gate(device, dtype, width):
    x = strided(3, 2 * width, dtype=dtype, device=device)
    assert_rows_close(silu_gate.triton(x), silu_gate.twin(x))
