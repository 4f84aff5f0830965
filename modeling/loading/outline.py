"""A checkpoint seen through its configs and the headers of its shards. No weight is read or downloaded.

A model built from it on the meta device makes every check of a real load, and leaves a list of what it asked for.
"""

import math
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import httpx
import torch
from huggingface_hub import errors, parse_safetensors_file_metadata
from torch import Tensor

from modeling.loading.checkpoint import Checkpoint
from modeling.loading.formats.configs import check_modelslim
from modeling.options import ModelOptions
from protocol.errors import SetupError

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
}
_FIRST_EXPERT = re.compile(r"(.*\.experts\.)0(\..*)")


@dataclass(frozen=True)
class Header:
    """Stands in for an open shard."""

    tensors: dict[str, tuple[str, list[int]]]  # each one's dtype and shape
    num_bytes: int

    def keys(self) -> list[str]:
        return list(self.tensors)

    def get_tensor(self, name: str) -> Tensor:
        dtype, shape = self.tensors[name]
        return torch.empty(shape, dtype=_DTYPES.get(dtype, torch.uint8), device="meta")


@dataclass
class Listing:
    """What one part of a model reads."""

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    shards: dict[str, int] = field(default_factory=dict)  # each file's bytes
    packed: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the quantised matrices, by prefix

    @property
    def num_parameters(self) -> int:
        """As if it were not quantised."""
        plain = (shape for name, shape in self.shapes.items() if not self._is_packing(name))
        return sum(map(math.prod, (*plain, *self.packed.values())))

    def _is_packing(self, name: str) -> bool:
        owner = name.partition(".weight")[0] if ".weight" in name else name.rpartition(".")[0]
        return name.endswith(("_scale", "_scale_inv")) or (f"{owner}." in self.packed and not name.endswith(".bias"))

    @property
    def num_elements(self) -> int:
        return sum(map(math.prod, self.shapes.values()))


class Outline(Checkpoint):
    def __init__(self, options: ModelOptions) -> None:
        super().__init__(options)
        self.stores: list[Any] = []  # one for each `open_weights` since the last listing
        self._headers: dict[str, Header | None] = {}

    @cached_property
    def has_weights(self) -> bool:
        """Without them, the tensors are taken to be laid out as the publisher's are."""
        if self.options.load_format == "dummy":
            return False
        index = self.json("model.safetensors.index.json", optional=True).get("weight_map")
        names = sorted(set(map(str, index.values()))) if isinstance(index, dict) else ["model.safetensors"]
        with ThreadPoolExecutor(8) as threads:
            has_any = any(list(threads.map(self.has, names)))
        if not has_any:
            check_modelslim(self)
        return has_any

    def has(self, name: str) -> bool:
        if name not in self._headers:
            self._headers[name] = self._read_header(name)
        return self._headers[name] is not None

    def download(self, names: Collection[str]) -> None:
        """An outline reads only headers."""

    def shard(self, name: str) -> Header:
        if not self.has(name) or (header := self._headers[name]) is None:
            raise SetupError(f"{self.name} has no {name}, or it could not be reached.")
        return header

    def take_listing(self, num_experts: int = 0) -> Listing:
        """Finishes the checks of what was built. On the meta device expert 0 is read for all, which are added here."""
        listing = Listing()
        stores = self.stores
        self.stores = []
        for store in stores:
            for first in filter(None, map(_FIRST_EXPERT.fullmatch, list(store.asked))):
                shape = store.asked[first[0]]
                dtype = store.stored_dtype(first[0])
                for expert in range(1, num_experts):
                    store.asked[name := f"{first[1]}{expert}{first[2]}"] = shape
                    if self.has_weights:
                        is_text = ".quant_state." in name  # bitsandbytes' JSON, whose length varies
                        store.read(name, store.shape(name) if is_text else shape, (), dtype)
            for first in filter(None, map(_FIRST_EXPERT.fullmatch, store.packed)):
                others = (f"{first[1]}{expert}{first[2]}" for expert in range(1, num_experts))
                listing.packed |= dict.fromkeys(others, store.packed[first[0]])
            listing.shapes |= store.asked
            listing.packed |= store.packed
            if self.has_weights:
                store.finish()
                files = {store.folder + store.files[part] for name in store.asked for part in store.views[name][0]}
                listing.shards |= {file: self.shard(file).num_bytes for file in files}
        return listing

    def _read_header(self, name: str) -> Header | None:
        if not self.is_local(name):
            try:
                found = parse_safetensors_file_metadata(self.name, name, revision=self._revision).tensors
            except (OSError, httpx.HTTPError, errors.SafetensorsParsingError) as error:
                self.check_hub(name, error)
                return None
            size = max((tensor.data_offsets[1] for tensor in found.values()), default=0)
            return Header({key: (tensor.dtype, tensor.shape) for key, tensor in found.items()}, size)
        path: Path | None = self.find(name)
        if path is None:
            return None
        shard = super().shard(name)  # mapping it reads only the header
        slices = {key: shard.get_slice(key) for key in shard.keys()}  # noqa: SIM118
        return Header({key: (one.get_dtype(), one.get_shape()) for key, one in slices.items()}, path.stat().st_size)
