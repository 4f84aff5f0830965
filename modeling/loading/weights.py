"""Strict, sliced reading of a checkpoint's tensors.

A layer's constructor asks for each tensor by name and shape, so a model file is also the list of what it expects.
"""

import logging
import math
import os
import re
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial
from typing import Protocol, cast

import torch
from safetensors import SafetensorError
from torch import Tensor
from tqdm import tqdm

from modeling.loading.checkpoint import Checkpoint
from modeling.loading.formats.base import ALL as ALL
from modeling.loading.formats.base import Shape
from modeling.loading.formats.configs import check_modelslim
from modeling.loading.outline import Outline
from modeling.loading.quantised import Scheme
from protocol.errors import SetupError

logger = logging.getLogger(__name__)

View = tuple[tuple[str, ...], Callable[..., Tensor] | None]  # stored tensors, and how to make one of them

_MAX_MAPPED_BYTES = 1 << 30
_QUIET_SECONDS = 2  # a load that is over by then shows no progress
_LOG_SECONDS = 10  # between lines of progress, where there is no terminal for a bar
# What exporters save beside the weights: rotary tables, and scales for activations, which we do not quantise.
_UNUSED = (
    *(".rotary_emb.inv_freq", ".input_scale", ".input_global_scale", ".input_zero_point"),
    *(".q_scale", ".q_proj.output_scale", ".prob_scale", ".prob_output_scale"),
)


class Store(Protocol):
    packed: dict[str, Shape]  # the matrices that were read from packed tensors, by prefix

    def has(self, name: str) -> bool | None:
        """None where there are no files to ask."""

    def shape(self, name: str) -> Shape | None: ...

    def stored_dtype(self, name: str) -> torch.dtype | None: ...

    def read(self, name: str, shape: Shape, index: tuple[int | slice, ...], stored: torch.dtype | None) -> Tensor: ...

    def discard(self, name: str) -> None: ...

    def skip(self, pattern: str) -> None: ...


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix: `weights / "layers" / 0` narrows it."""

    store: Store
    device: torch.device
    dtype: torch.dtype
    prefix: str = ""
    int8: bool = False  # whether matrices are rounded to it as they are read
    scheme: Scheme = field(default_factory=Scheme)

    def __truediv__(self, name: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def has(self, name: str, *, published: bool) -> bool:
        """Whether the files hold this tensor. Random weights follow `published`, the publisher's layout."""
        found = self.store.has(self.prefix + name)
        return published if found is None else found

    def shape(self, name: str, *, published: Shape) -> Shape:
        found = self.store.shape(self.prefix + name)
        return published if found is None else found

    def stored_dtype(self, name: str, *, published: torch.dtype) -> torch.dtype:
        return self.store.stored_dtype(self.prefix + name) or published

    def read(
        self,
        name: str,
        shape: Sequence[int],
        *index: int | slice,
        dtype: torch.dtype | None = None,
        stored: torch.dtype | None = None,
    ) -> Tensor:
        """`tensor[index]` on the device, in `dtype` or else the model's. Only that slice is read.

        `stored` is for packed data: the file must have that dtype, and it is kept. Without it, a matrix that the
        checkpoint stores packed is unpacked.
        """
        if self.scheme.packings and stored is None and len(shape) == 2 and name.endswith("weight"):
            owner = replace(self, prefix=self.prefix + name.removesuffix("weight"))
            slices = cast(tuple[slice, ...], index)
            if (unpacked := self.scheme.unpack(owner, tuple(shape), dtype or self.dtype, *slices)) is not None:
                return unpacked
        tensor = self.store.read(self.prefix + name, tuple(shape), index, stored)
        # Always a copy, so that nothing keeps a shard mapped.
        return tensor.to(self.device, stored or dtype or self.dtype, copy=True, memory_format=torch.contiguous_format)

    def scalar(self, name: str) -> Tensor:
        """One float32 number, whether it is stored with a dimension or without."""
        shape = () if self.shape(name, published=()) == () else (1,)
        return self.read(name, shape, dtype=torch.float32).reshape(())

    def number(self, name: str) -> float:
        """`scalar` on the host. The meta device has no values, and gives 1."""
        value = self.scalar(name)
        return 1.0 if value.is_meta else float(value)

    def note_packed(self, shape: Shape) -> None:
        self.store.packed[self.prefix] = shape

    def discard(self, name: str) -> None:
        """Declares that one tensor, if it is there, is left out on purpose."""
        self.store.discard(self.prefix + name)

    def skip(self, pattern: str) -> None:
        """Declares that tensors whose names continue with this regular expression are left out on purpose."""
        self.store.skip(re.escape(self.prefix) + f"(?:{pattern})")


class FileStore:
    """Safetensors shards, found through the index. Those not skipped by the first read are downloaded together."""

    def __init__(self, checkpoint: Checkpoint, owns: str, folder: str = "", unlisted: str | None = None) -> None:
        """Tensors that match `owns` must all be read. `unlisted` is a shard that the index may leave out."""
        self._checkpoint = checkpoint
        self.folder = folder
        # Several stay open, since a weight and its scale may lie in different shards.
        self._shard = lru_cache(maxsize=4)(lambda file: checkpoint.shard(folder + file))
        self._size = cache(lambda file: checkpoint.file(folder + file).stat().st_size)
        self._download_once = cache(self._download)
        self._mapped_bytes = 0
        self.on_read: Callable[[int], object] = lambda count: None
        self.asked: dict[str, Shape] = {}
        self.packed: dict[str, Shape] = {}
        index = checkpoint.json(f"{folder}model.safetensors.index.json", optional=True)
        if not index and not checkpoint.has(f"{folder}model.safetensors"):
            check_modelslim(checkpoint)
        self.files: dict[str, str] = index.get("weight_map") or self._list("model.safetensors")
        if not isinstance(self.files, dict) or not all(isinstance(file, str) for file in self.files.values()):
            raise SetupError(f"The weight_map in the index of {checkpoint.name} must map tensors to file names.")
        if unlisted and checkpoint.has(folder + unlisted):
            self.files |= self._list(unlisted)
        self.views: dict[str, View] = {name: ((name,), None) for name in self.files}
        if dialects := checkpoint.dialects:
            self.views = dialects.translate_tensors(self.files, checkpoint.config)
        self.unread = {name for name in filter(re.compile(owns).match, self.views) if not name.endswith(_UNUSED)}

    def has(self, name: str) -> bool:
        return name in self.views

    def shape(self, name: str) -> Shape:
        return tuple(self._tensor(name).shape)

    def stored_dtype(self, name: str) -> torch.dtype:
        return self._tensor(name).dtype

    def read(self, name: str, shape: Shape, index: tuple[int | slice, ...], stored: torch.dtype | None) -> Tensor:
        tensor = self._tensor(name)
        if tensor.shape != shape:
            raise SetupError(f"Tensor {name} has shape {list(tensor.shape)}, but the config implies {list(shape)}.")
        plain = tensor.is_floating_point() and tensor.element_size() > 1
        if (tensor.dtype != stored) if stored else not plain:
            raise SetupError(f"Tensor {name} is stored as {tensor.dtype}, but {stored or 'plain floats'} was expected.")
        self.asked[name] = shape
        self.discard(name)
        self._release(name, tensor)
        return tensor[index] if index else tensor

    def discard(self, name: str) -> None:
        if name in self.unread:
            self.unread.remove(name)
            self.on_read(1)

    def skip(self, pattern: str) -> None:
        skipped = set(filter(re.compile(pattern).match, self.unread))
        self.unread -= skipped
        self.on_read(len(skipped))

    def finish(self) -> None:
        self._shard.cache_clear()
        if extra := sorted(self.unread):
            named = ", ".join(extra[:5]) + (f" and {len(extra) - 5} more" if len(extra) > 5 else "")
            raise SetupError(f"{self._checkpoint.name} has tensors that its config does not explain: {named}.")

    def _download(self) -> None:
        parts = {part for name in self.unread for part in self.views[name][0]}
        self._checkpoint.download({self.folder + self.files[part] for part in parts & self.files.keys()})

    def _list(self, file: str) -> dict[str, str]:
        return dict.fromkeys(self._shard(file).keys(), file)

    def _release(self, name: str, tensor: Tensor) -> None:
        """Pages that were read stay in this process until their shard is closed, so close after a shard's worth."""
        if not tensor.is_meta:
            self._mapped_bytes += tensor.nbytes
            if self._mapped_bytes >= min(_MAX_MAPPED_BYTES, self._size(self.files[self.views[name][0][0]])):
                self._shard.cache_clear()
                self._mapped_bytes = 0

    def _tensor(self, name: str) -> Tensor:
        """A view of a mapped shard: only the pages that are then used are read."""
        self._download_once()
        parts, make = self.views.get(name, ((name,), None))
        tensors = []
        for part in parts:
            if part not in self.files:
                raise SetupError(f"Tensor {part} is missing from {self._checkpoint.name}.")
            try:
                tensors.append(self._shard(self.files[part]).get_tensor(part))
            except (SafetensorError, KeyError):
                raise SetupError(
                    f"Tensor {part} is missing from {self.files[part]}, where the index puts it."
                ) from None
        return make(*tensors) if make else tensors[0]


class RandomStore:
    """Weights made from their names, so that every process gets the same ones. `asked` lists what a model expects."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.asked: dict[str, Shape] = {}
        self.packed: dict[str, Shape] = {}

    def has(self, name: str) -> None:
        return None

    def shape(self, name: str) -> None:
        return None

    def stored_dtype(self, name: str) -> None:
        return None

    def read(self, name: str, shape: Shape, index: tuple[int | slice, ...], stored: torch.dtype | None) -> Tensor:
        self.asked[name] = shape
        if self._device.type == "meta":
            return torch.empty(shape, dtype=stored, device="meta")[index]
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        if stored and not stored.is_floating_point:
            limits = torch.iinfo(stored)
            values = torch.randint(
                limits.min, limits.max, shape, generator=generator, device=self._device, dtype=stored
            )
            if name.endswith("weight_scale"):  # exponents of about -7
                values = 119 + values % 3
            elif stored == torch.int32:  # -8 becomes 0: with a mean below 0, all tokens would route alike
                values |= (~(values | values >> 1 | values >> 2 | values >> 3) & 0x11111111) << 3
            return values[index]
        values = torch.randn(shape, generator=generator, device=self._device)[index]
        # Sized to keep activations near 1, so that routers spread their tokens and nothing overflows.
        if name.endswith("global_scale"):  # a divisor
            values = 250 + values
        elif "_scale" in name or name.endswith((".scales", ".absmax")):
            values = (1 + 0.1 * values.clamp(-3, 3)) * (1.0 if stored else 0.004)
        elif len(shape) > 1:
            if "o_proj" in name:  # random attention averages a prompt: at full gain, deep layers see all tokens alike
                values = values / 4
            values = values * (4.0 if stored else 1.0 if "embed_tokens" in name else math.prod(shape[1:]) ** -0.5)
        else:
            values = 1 + 0.02 * values if name.endswith("weight") else 0.002 * values
        return values.to(stored or torch.float32)

    def discard(self, name: str) -> None:
        pass

    def skip(self, pattern: str) -> None:
        pass


@contextmanager
def open_weights(
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: torch.dtype,
    *,
    owns: str = "",
    folder: str = "",
    unlisted: str | None = None,
) -> Iterator[Weights]:
    """Yields the checkpoint's tensors. On leaving, any whose name matches `owns` must have been read or skipped."""
    over = partial(Weights, device=device, dtype=dtype, scheme=Scheme.of(checkpoint.config))
    if isinstance(checkpoint, Outline):
        outlined = FileStore(checkpoint, owns, folder, unlisted) if checkpoint.has_weights else RandomStore(device)
        checkpoint.stores.append(outlined)
        yield over(outlined)
    elif checkpoint.options.load_format == "dummy" or device.type == "meta":
        yield over(RandomStore(device))
    else:
        store = FileStore(checkpoint, owns, folder, unlisted)
        with _progress(len(store.unread)) as store.on_read:
            yield over(store)
        store.finish()


@contextmanager
def _progress(total: int) -> Iterator[Callable[[int], object]]:
    done = 0
    logged_at = time.monotonic()

    def log(count: int) -> None:
        nonlocal done, logged_at
        done += count
        if (now := time.monotonic()) - logged_at >= _LOG_SECONDS:
            logger.info("Loading weights: %d/%d tensors", done, total)
            logged_at = now

    if os.environ.get("LOCAL_RANK", "0") != "0":  # the ranks share a terminal
        yield lambda count: None
    elif sys.stderr.isatty():
        with tqdm(None, "Loading weights", total, unit=" tensors", delay=_QUIET_SECONDS, mininterval=1) as bar:
            yield bar.update
    else:
        yield log
