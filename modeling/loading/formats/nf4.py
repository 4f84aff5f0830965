"""bitsandbytes' NF4. The matrix is flattened, cut into blocks, and each block scaled by its largest magnitude."""

import json
import math

import torch
from torch import Tensor

from modeling.loading.formats.base import Packing, Shape, Tensors, covering
from modeling.matrix import Matrix
from protocol.errors import SetupError

_STATE = "weight.quant_state.bitsandbytes__nf4"  # JSON, as bytes
_NESTED_BLOCK = 256


class Nf4(Packing):
    format = "nf4"
    title = "bitsandbytes NF4"
    group = 64  # what transformers asks for. A matrix's own scales decide

    def holds(self, weights: Tensors, *, published: bool) -> bool:
        return weights.has(_STATE, published=published)

    def read(self, weights: Tensors, shape: Shape, rows: slice, columns: slice) -> Matrix:
        num_rows, width = shape
        stored = weights.stored_dtype("weight", published=torch.uint8)  # `bnb_4bit_quant_storage` only labels the bytes
        per_element = 2 * stored.itemsize
        if width % per_element:
            raise SetupError(f"The rows of {weights.prefix}weight do not end on whole elements of {stored}.")
        taken = slice(rows.start * width // per_element, rows.stop * width // per_element)
        flat = weights.read("weight", [num_rows * width // per_element, 1], taken, stored=stored)
        data = flat.flatten().view(torch.uint8).view(-1, width // 2)[:, covering(columns, 2)]

        scales, block = self._read_scales(weights, num_rows * width)
        # Blocks run on from one row into the next, so a width that they do not divide gets a finer grid.
        group = math.gcd(block, width, columns.start, columns.stop)
        row_starts = torch.arange(rows.start, rows.stop, device=weights.device)[:, None] * width
        places = row_starts + torch.arange(columns.start, columns.stop, group, device=weights.device)
        low_nibble_first = data << 4 | data >> 4
        return Matrix("nf4", low_nibble_first, scales[places // block], group=group)

    def _read_scales(self, weights: Tensors, num_weights: int) -> tuple[Tensor, int]:
        """float32 [blocks], and the weights in each. Double quantisation stores them as codes of a second table."""
        (count,) = weights.shape("weight.absmax", published=(-(-num_weights // self.group),))
        block = 1 << (-(-num_weights // count) - 1).bit_length()
        count = -(-num_weights // block)
        state = weights.read(_STATE, weights.shape(_STATE, published=(1,)), stored=torch.uint8)
        weights.read("weight.quant_map", [16])  # the format fixes it
        if not weights.has("weight.nested_absmax", published=False):
            return weights.read("weight.absmax", [count], dtype=torch.float32), block
        codes = weights.read("weight.absmax", [count], stored=torch.uint8)
        table = weights.read("weight.nested_quant_map", [256], dtype=torch.float32)
        factors = weights.read("weight.nested_absmax", [-(-count // _NESTED_BLOCK)], dtype=torch.float32)
        offset = 0.0 if state.is_meta else _nested_offset(state, weights.prefix)
        return table[codes.int()] * factors.repeat_interleave(_NESTED_BLOCK)[:count] + offset, block


def _nested_offset(state: Tensor, prefix: str) -> float:
    try:
        return float(json.loads(bytes(state.tolist()))["nested_offset"])
    except (ValueError, LookupError, TypeError):
        raise SetupError(f"Tensor {prefix}{_STATE} is damaged: it gives no nested_offset.") from None
