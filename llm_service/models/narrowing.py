"""Holds a decoder's matrices as a CPU reads them fastest: in 16 bits where no value changes, and in huge pages."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from llm_service.models.decoder import Decoder, Vocabulary
from modeling.linear import Linear

_CACHE_LINE = 64

Layer = Linear | Vocabulary


def narrow_weights(model: Decoder, dtypes: Sequence[torch.dtype]) -> set[torch.dtype]:
    """In place, each float32 matrix into the first of `dtypes` that holds it exactly. Returns those now in use.

    The values decide, and not the files' dtype: many a float32 checkpoint was trained in bfloat16.
    """
    used = set()
    for layer in _layers(model, seen=set()):
        _replace_values(layer, _narrowed(_values(layer), dtypes))
        used.add(_values(layer).dtype)
    return used.intersection(dtypes)


def gather_weights(model: Decoder) -> None:
    """Moves the matrices into one block, for which NumPy asks the system for huge pages."""
    layers = list(_layers(model, seen=set()))
    sizes = [-(-_values(layer).nbytes // _CACHE_LINE) * _CACHE_LINE for layer in layers]
    block = torch.from_numpy(np.empty(sum(sizes) + _CACHE_LINE, np.uint8))
    start = -block.data_ptr() % _CACHE_LINE
    for layer, size in zip(layers, sizes, strict=True):
        values = _values(layer)
        place = block[start : start + values.nbytes].view(values.dtype).view(values.shape)
        _replace_values(layer, place.copy_(values))
        start += size


def _values(layer: Layer) -> Tensor:
    return layer.rows if isinstance(layer, Vocabulary) else layer.matrix.data


def _replace_values(layer: Layer, values: Tensor) -> None:
    if isinstance(layer, Vocabulary):
        layer.rows = values
        vars(layer).pop("_project", None)  # which is made from the rows at its first use
    else:
        object.__setattr__(layer, "matrix", replace(layer.matrix, data=values))


def _narrowed(values: Tensor, dtypes: Sequence[torch.dtype]) -> Tensor:
    if values.dtype != torch.float32:
        return values
    for dtype in dtypes:
        # A few rows at a time, so that the check needs no second copy, and ends early where it fails.
        if all(torch.equal(rows.to(dtype).float(), rows) for rows in values.split(1024)):
            return values.to(dtype)
    return values


def _layers(part: object, seen: set[int]) -> Iterator[Layer]:
    if id(part) in seen:
        return
    seen.add(id(part))
    if isinstance(part, Linear | Vocabulary):
        yield part
    elif isinstance(part, list | tuple):
        for item in part:
            yield from _layers(item, seen)
    elif type(part).__module__.startswith("llm_service.models."):
        for item in getattr(part, "__dict__", {}).values():
            yield from _layers(item, seen)
