"""Holds a float32 decoder's matrices in 16 bits where no value changes. A CPU's decode step then reads half as much."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from llm_service.models.decoder import Decoder, Vocabulary
from modeling.linear import Linear
from modeling.matrix import Matrix


def narrow_weights(model: Decoder, dtypes: Sequence[torch.dtype]) -> set[torch.dtype]:
    """In place, each into the first of `dtypes` that holds it exactly. Returns those that are now in use.

    The values decide, and not the files' dtype: many a float32 checkpoint was trained in bfloat16.
    """
    used = set()
    for layer in _layers(model, seen=set()):
        if isinstance(layer, Vocabulary):
            layer.rows = _narrowed(layer.rows, dtypes)
            vars(layer).pop("_project", None)  # which is made from the rows at its first use
            used.add(layer.rows.dtype)
        elif layer.matrix.format == "plain":
            object.__setattr__(layer, "matrix", Matrix("plain", _narrowed(layer.matrix.data, dtypes)))
            used.add(layer.matrix.data.dtype)
    return used.intersection(dtypes)


def _narrowed(values: Tensor, dtypes: Sequence[torch.dtype]) -> Tensor:
    if values.dtype != torch.float32:
        return values
    for dtype in dtypes:
        # A few rows at a time, so that the check needs no second copy, and ends early where it fails.
        if all(torch.equal(rows.to(dtype).float(), rows) for rows in values.split(1024)):
            return values.to(dtype)
    return values


def _layers(part: object, seen: set[int]) -> Iterator[Linear | Vocabulary]:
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
