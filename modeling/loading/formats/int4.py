"""4-bit integers in words of eight, with a scale and perhaps a zero point for each group of inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from modeling.loading.formats.base import Packing, Shape, Tensors, covering, has_typed, pass_over, regroup
from modeling.matrix import Matrix, pack_codes, unpack_codes, with_zero_points

_IN_ORDER = (0, 1, 2, 3, 4, 5, 6, 7)
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble that holds each of a word's outputs


@dataclass(frozen=True)
class Int4(Packing):
    group: int  # as the config gives it. A matrix's own scales decide, since configs make exceptions
    symmetric: bool

    format = "int4"

    def _find_group(self, width: int, num_groups: int) -> int:
        """Scales that fit no group give the config's, and so an error that names them."""
        if num_groups == -(-width // self.group) or not num_groups or width % num_groups:
            return self.group
        return width // num_groups

    @staticmethod
    def _assemble(data: Tensor, scales: Tensor, zeros: Tensor | None, group: int, columns: slice, width: int) -> Matrix:
        """`scales` and `zeros` are [rows, all groups]."""
        grid = scales if zeros is None else with_zero_points(scales, zeros)
        scale, group = regroup(grid, group, columns, width)
        return Matrix("int4" if zeros is None else "uint4", data, scale, group=group)


class PackQuantized(Int4):
    """compressed-tensors: words run along the inputs, and those of the zero points along the outputs."""

    title = "INT4"

    def holds(self, weights: Tensors, *, published: bool) -> bool:
        return has_typed(weights, "weight_packed", torch.int32, published=published)

    def read(self, weights: Tensors, shape: Shape, rows: slice, columns: slice) -> Matrix:
        num_rows, width = shape
        weights.read("weight_shape", [2], stored=weights.stored_dtype("weight_shape", published=torch.int32))
        words = weights.read("weight_packed", [num_rows, width // 8], rows, covering(columns, 8), stored=torch.int32)
        group = self._find_group(width, weights.shape("weight_scale", published=(0,))[-1])
        num_groups = -(-width // group)
        zeros = None
        if weights.has("weight_zero_point", published=not self.symmetric):
            packed = weights.read("weight_zero_point", [-(-num_rows // 8), num_groups], stored=torch.int32)
            zeros = _by_output(packed.T.contiguous())[rows]
        dtype = None if zeros is None else torch.float32
        scales = weights.read("weight_scale", [num_rows, num_groups], rows, dtype=dtype)
        return self._assemble(words.view(torch.uint8), scales, zeros, group, columns, width)


class Transposed(Int4):
    """What AWQ and GPTQ share: every tensor is [inputs, outputs]."""

    def holds(self, weights: Tensors, *, published: bool) -> bool:
        return weights.has("qweight", published=published)

    def _read_groups(self, weights: Tensors, shape: Shape, rows: slice) -> tuple[Tensor, Tensor, int]:
        """The scales [rows, groups], the words of all zero points [groups, outputs / 8], and the group."""
        num_rows, width = shape
        group = self._find_group(width, weights.shape("scales", published=(0,))[0])
        num_groups = -(-width // group)
        dtype = None if self.symmetric else torch.float32
        scales = weights.read("scales", [num_groups, num_rows], slice(None), rows, dtype=dtype)
        return scales.T, weights.read("qzeros", [num_groups, -(-num_rows // 8)], stored=torch.int32), group


class Awq(Transposed):
    """Words run along the outputs, shuffled."""

    title = "AWQ INT4"

    def read(self, weights: Tensors, shape: Shape, rows: slice, columns: slice) -> Matrix:
        num_rows, width = shape
        words = weights.read("qweight", [width, -(-num_rows // 8)], columns, covering(rows, 8), stored=torch.int32)
        codes = _by_output(words, _AWQ_ORDER).narrow(0, rows.start % 8, rows.stop - rows.start)
        scales, zero_words, group = self._read_groups(weights, shape, rows)
        zeros = _by_output(zero_words, _AWQ_ORDER)[rows]
        return self._assemble(pack_codes(codes), scales, zeros, group, columns, width)


@dataclass(frozen=True)
class Gptq(Transposed):
    """Words run along the inputs, and those of the zero points along the outputs."""

    zeros_are_one_less: bool = True  # in all but the `gptq_v2` format

    title = "GPTQ INT4"

    def read(self, weights: Tensors, shape: Shape, rows: slice, columns: slice) -> Matrix:
        num_rows, width = shape
        words = weights.read("qweight", [width // 8, num_rows], covering(columns, 8), rows, stored=torch.int32)
        data = words.T.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        scales, zero_words, group = self._read_groups(weights, shape, rows)
        pass_over(weights, "g_idx")  # it counts up, since reordered inputs are refused
        pass_over(weights, "bias")  # AutoGPTQ gives zeros to layers that have none; the others read theirs
        if self.zeros_are_one_less:
            zero_words += 0x11111111  # by the word, which returns what a zero point of 0 borrowed
        zeros = None if self.symmetric else _by_output(zero_words)[rows]
        return self._assemble(data, scales, zeros, group, columns, width)


def _by_output(words: Tensor, order: tuple[int, ...] = _IN_ORDER) -> Tensor:
    """int32 [any, outputs / 8] to uint8 [outputs, any]."""
    nibbles = unpack_codes(words.flatten().view(torch.uint8)).view(*words.shape, 8)
    return nibbles[..., list(order)].flatten(1).T
