import pytest
import torch

from modeling.kernels.matmul import packed_matmul
from modeling.kernels.triton.thin_matmul import thin_matmul
from tests.modeling.kernels.matrices import random_matrix
from tests.modeling.kernels.twins import DTYPES, assert_rows_close, needs_gpu, strided


def check(matrix, num_tokens, dtype, device):
    x = strided(num_tokens, matrix.num_inputs, dtype=dtype, device=device)
    assert_rows_close(packed_matmul.triton(x, matrix), packed_matmul.twin(x, matrix))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("format", "group"), [("fp8", 128), ("fp8", 8), ("int4", 32), ("nvfp4", 16)])
@pytest.mark.parametrize(
    ("num_tokens", "inputs"), [(1, 288), (2, 576), (17, 48), (257, 48)], ids=["one", "split", "whole", "unpacked"]
)
def test_sizes_that_end_inside_a_tile(device, dtype, format, group, num_tokens, inputs):
    check(random_matrix(format, 70, inputs, dtype=dtype, device=device, group=group), num_tokens, dtype, device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", ["uint4", "mxfp4", "nf4"])
@pytest.mark.parametrize(("num_tokens", "inputs"), [(1, 288), (17, 160), (257, 32)], ids=["one", "whole", "unpacked"])
def test_other_codes_of_four_bits(device, dtype, format, num_tokens, inputs):
    check(random_matrix(format, 70, inputs, dtype=dtype, device=device), num_tokens, dtype, device)


@pytest.mark.parametrize("format", ["plain", "fp8"])
@pytest.mark.parametrize(("num_tokens", "inputs"), [(2, 512), (8, 1536)])
def test_slices_of_inputs(device, format, num_tokens, inputs):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    matrix = random_matrix(format, 21, inputs, dtype=dtype, device=device)
    x = strided(num_tokens, inputs, dtype=dtype, device=device)
    assert_rows_close(thin_matmul(x, matrix), packed_matmul.twin(x, matrix))


@needs_gpu
@pytest.mark.parametrize(
    ("format", "outputs", "inputs"), [("fp8", 1856, 4096), ("plain", 1030, 1536), ("plain", 7168, 1024)]
)
@pytest.mark.parametrize("num_tokens", [3, 8, 9, 33, 64])
def test_the_small_matrices_of_one_rank(device, format, outputs, inputs, num_tokens):
    check(
        random_matrix(format, outputs, inputs, dtype=torch.bfloat16, device=device), num_tokens, torch.bfloat16, device
    )


@needs_gpu
def test_one_token_against_a_whole_vocabulary(device):
    check(random_matrix("plain", 70_000, 4096, dtype=torch.bfloat16, device=device), 1, torch.bfloat16, device)


@needs_gpu
@pytest.mark.parametrize(
    ("format", "outputs", "inputs"),
    [
        ("fp8", 13568, 4096),
        ("nvfp4", 7168, 2048),
        ("int4", 4096, 4096),
        ("plain", 2112, 7168),
        ("uint4", 4608, 3584),
        ("nf4", 4608, 3584),
    ],
)
@pytest.mark.parametrize("num_tokens", [1, 32, 128, 200, 1000])
def test_published_sizes(device, format, outputs, inputs, num_tokens):
    matrix = random_matrix(format, outputs, inputs, dtype=torch.bfloat16, device=device)
    check(matrix, num_tokens, torch.bfloat16, device)
