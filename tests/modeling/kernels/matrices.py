"""Random matrices in each format, scaled so that outputs are about as large as inputs."""

import torch

from modeling.matrix import Matrix

GROUPS = {"plain": 0, "fp8": 128, "int4": 32, "nvfp4": 16}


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
    row_scale = torch.empty(*rows, 1, device=device).uniform_(size / 4, size / 2)
    return Matrix(format, data, scale.to(torch.float8_e4m3fn), row_scale, group)
