"""Random matrices in each format, scaled so that outputs are about as large as inputs."""

import torch

from modeling.matrix import Matrix, with_zero_points

GROUPS = {"plain": 0, "fp8": 128, "int4": 32, "uint4": 128, "nvfp4": 16, "mxfp4": 32, "nf4": 64}


def random_matrix(format, *shape, dtype, device, group=None):
    *rows, inputs = shape
    group, size = group or GROUPS[format], inputs**-0.5
    if format == "plain":
        return Matrix(format, torch.empty(shape, dtype=dtype, device=device).normal_(0, size))
    scale = torch.empty(*rows, -(-inputs // group), device=device).uniform_(0.5, 1.5)
    data = torch.randint(256, (*rows, inputs if format == "fp8" else inputs // 2), dtype=torch.uint8, device=device)
    if format == "fp8":
        data &= 0b10111111  # below 2, and never NaN
        return Matrix(format, data.view(torch.float8_e4m3fn), scale * size, group=group)
    if format == "int4":
        return Matrix(format, data, (scale * size / 4).to(dtype), group=group)
    if format == "uint4":
        zeros = torch.randint_like(scale, 16)
        return Matrix(format, data, with_zero_points((scale * size / 6).bfloat16(), zeros), group=group)
    if format == "mxfp4":
        return Matrix(format, data, (127 + (scale * size / 3).log2()).to(torch.uint8).view(torch.int8), group=group)
    if format == "nf4":
        return Matrix(format, data, scale * size * 2, group=group)
    row_scale = torch.empty(*rows, 1, device=device).uniform_(size / 4, size / 2)
    return Matrix(format, data, scale.to(torch.float8_e4m3fn), row_scale, group)
