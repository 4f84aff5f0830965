"""The compiled loops against their torch twins."""

import pytest
import torch
import torch.nn.functional as F

from modeling.kernels.cpu import compiled as cpu
from modeling.kernels.matmul import packed_matmul
from modeling.kernels.norm import add_rms_norm, rms_norm
from modeling.kernels.paged import paged_attention, rotate_and_store
from modeling.matrix import Matrix, as_int8
from tests.modeling.kernels.test_paged import SHORT, attention_case, turns_and_slots
from tests.modeling.kernels.twins import assert_rows_close, strided

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def three_threads():
    """So that the work divides unevenly."""
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(("num_tokens", "outputs", "inputs"), [(1, 1, 5), (4, 70, 200), (7, 33, 64)])
def test_matmul(dtype, int8, num_tokens, outputs, inputs):
    matrix = Matrix("plain", (torch.randn(outputs, inputs) * torch.rand(outputs, 1)).to(dtype))
    matrix, x = as_int8(matrix) if int8 else matrix, strided(num_tokens, inputs, dtype=dtype, device="cpu")
    expected = F.linear(x.float(), matrix.dense(torch.float32)).to(dtype)
    assert_rows_close(cpu.packed_matmul(x, matrix), expected)
    assert_rows_close(packed_matmul.twin(x, matrix), expected)


@pytest.mark.parametrize("num_tokens", [1, 5])
def test_float32_tokens_times_16_bit_weights(dtype, num_tokens, monkeypatch):
    monkeypatch.setattr("modeling.kernels.matmul._WIDENED_VALUES", 1000)
    stored = torch.float16 if dtype == torch.float32 else dtype
    weights = (torch.randn(37, 70) * torch.logspace(-7, 2, 37)[:, None]).to(stored)  # from float16's subnormals up
    x = torch.randn(num_tokens, 70)
    expected = F.linear(x.double(), weights.double())
    for multiply in (cpu.packed_matmul, packed_matmul.twin):
        error = multiply(x, Matrix("plain", weights)) - expected
        assert (error.abs() <= 1e-5 * weights.double().norm(dim=1)).all()


def test_int8_is_within_half_a_step_and_keeps_a_row_of_zeros(dtype):
    values = (torch.randn(4, 50) * torch.tensor([[1e-3], [1.0], [0.0], [300.0]])).to(dtype).float()
    error = (as_int8(Matrix("plain", values.to(dtype))).dense(torch.float32) - values).abs()
    assert (error <= values.abs().amax(1, keepdim=True) / 253).all()


def test_norms(dtype):
    x, weight = strided(3, 70, dtype=dtype, device="cpu"), torch.randn(70).to(dtype)
    assert_rows_close(cpu.rms_norm(x, weight, 0.1), rms_norm.twin(x, weight, 0.1))
    for residual in (torch.randn(3, 70).to(dtype), strided(3, 70, dtype=dtype, device="cpu")):
        expected = residual.clone()
        assert_rows_close(cpu.add_rms_norm(x, residual, weight, 0.1), add_rms_norm.twin(x, expected, weight, 0.1))
        assert torch.equal(residual, expected)


def test_rotate_and_store(dtype):
    projection, (turns, slots), results = torch.randn(5, 152).to(dtype), turns_and_slots(8, "cpu"), []
    for run in (cpu.rotate_and_store, rotate_and_store.twin):
        q, k, v = projection.clone().split([72, 48, 32], -1)
        q, caches = q.view(5, 3, 24), [torch.ones(3, 4, 2, width, dtype=dtype) for width in (24, 16)]
        run(q, k.view(5, 2, 24), v.view(5, 2, 16), turns, *caches, slots, 0.5, 0.707)
        results.append((q, *caches))
    for got, expected in zip(*results, strict=True):
        assert_rows_close(got, expected)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "k_width", "v_width", "page", "window", "sinks"),
    [(4, 2, 24, 16, 4, 8, True), (9, 3, 64, 64, 16, None, False)],
)
def test_attention(dtype, heads, kv_heads, k_width, v_width, page, window, sinks):
    args = attention_case(SHORT, heads, kv_heads, k_width, v_width, page, window, sinks, dtype, False, "cpu")
    assert_rows_close(cpu.paged_attention(*args), paged_attention.twin(*args))


def test_silu_gate(dtype):
    x = (torch.randn(3, 2 * 37) * torch.tensor([[0.1], [3.0], [200.0]])).to(dtype)
    gate, up = x.float().chunk(2, -1)
    assert_rows_close(cpu.silu_gate(x), (F.silu(gate) * up).to(dtype))
