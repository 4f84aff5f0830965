"""`epd inspect`: what a model is and what it needs, by building it on the meta device from its configs and headers."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from encoder_service.towers.base import load_towers
from llm_service.models.decoder import Decoder
from llm_service.models.load import check_layout, load_decoder
from llm_service.models.state import PagedState, RecurrentState, State
from llm_service.parallel.group import Group
from llm_service.parallel.layout import ParallelLayout
from llm_service.parallel.ranks import Ranks
from modeling.device import choose_dtype, dtype_name
from modeling.matrix import Matrix
from modeling.options import ModelOptions
from modeling.outline import Listing, Outline
from modeling.quantised import FP8, Scheme
from modeling.weights import Weights

META = torch.device("meta")
_FORMATS = {"fp8": "block FP8", "int4": "INT4", "nvfp4": "NVFP4"}


@dataclass(frozen=True)
class Target:
    """Any machine can plan for a GPU, so that is the default."""

    dtype: torch.dtype
    on_cpu: bool

    @classmethod
    def of(cls, options: ModelOptions) -> "Target":
        on_cpu = options.device == "cpu"
        return cls(choose_dtype(options.dtype, torch.device("cpu" if on_cpu else "cuda")), on_cpu)

    def held_bytes(self, model: object) -> int:
        """Of every tensor that can be reached from `model`."""
        seen: dict[int, object] = {}
        waiting, total = [model], 0
        while waiting:
            item: Any = waiting.pop()
            item = item.untyped_storage() if isinstance(item, Tensor) else item  # views share theirs
            if id(item) in seen or isinstance(item, type | Weights):
                continue
            seen[id(item)] = item
            if isinstance(item, torch.UntypedStorage):
                total += item.nbytes()
            elif isinstance(item, Matrix) and item.format != "plain" and self.on_cpu:  # it would be unpacked
                total += item.data.shape[:-1].numel() * item.num_inputs * self.dtype.itemsize
            elif isinstance(item, list | tuple):
                waiting += item
            else:
                waiting += (item if isinstance(item, dict) else getattr(item, "__dict__", {})).values()
        return total


def inspect(options: ModelOptions) -> str:
    """Raises what loading the model would, if its configs or headers are at fault."""
    outline, target = Outline(options), Target.of(options)
    family, sizes, scheme = outline.family, check_layout(outline, ParallelLayout()), Scheme.of(outline.config)

    def build(tp: int) -> Decoder:
        return load_decoder(outline, Ranks(META, tp=Group(0, tp)), target.dtype)

    def part(service: str, name: str, load: Callable[[], object]) -> list[str]:
        held = target.held_bytes(load())
        listing = outline.take_listing(sizes.num_experts)
        return [service, name, f"{len(listing.shapes):,}", _size(held), _shards(listing)]

    parts = [["Service", "Loads", "Tensors", "In memory", "From"], part("llm", "language model", partial(build, 1))]
    if family.towers:
        names = " and ".join(family.towers) + (" towers" if len(family.towers) > 1 else " tower")
        parts.append(part("encoder", names, partial(load_towers, outline, META, target.dtype)))
    inputs = ["text", *(["images", "video"] if "vision" in family.towers else [])]
    if "audio" in family.towers:
        inputs.append("audio")
    elif options.speech_to_text != "none":
        inputs.append("speech (as a transcript)")
        parts.append(["encoder", "speech to text", "", "", options.speech_to_text])

    ranks = [["--tp", "Weights", "KV a token", "as FP8", "Windows and state, a request"]]
    whole: list[str] = []
    for tp in sizes.valid_tp(scheme):
        model = build(tp)
        outline.stores.clear()
        whole = whole or list(_describe_states(model.states, target.dtype))
        growth = [f"{_token_bytes(model.states, dtype)[None]:,} B" for dtype in (target.dtype, FP8)]
        ranks.append([str(tp), _size(target.held_bytes(model)), *growth, _size(_fixed(model.states, target.dtype))])

    packing = "unpacked" if target.on_cpu or target.dtype == torch.float32 else "kept packed"
    checked = "No weight files were read: sizes assume the publisher's layout."
    if outline.has_weights:
        checked = "Every tensor is in its shard, with the shape and type that the config implies."
    facts = [
        ["Model", outline.name],
        ["Family", f"{family.name} ({outline.config['architectures'][0]})"],
        ["Inputs", ", ".join(inputs)],
        ["Context", f"{sizes.context:,} tokens"],
        ["Weights", f"{_FORMATS[scheme.format]}, {packing}" if scheme.format in _FORMATS else "unquantised"],
        ["Planned for", f"{dtype_name(target.dtype)} on a {'CPU' if target.on_cpu else 'GPU'}"],
        *(["" if index else "KV cache", line] for index, line in enumerate(whole)),
        ["Headers", checked],
    ]
    notes = "The llm service also loads what an encoder does, unless it has --no-local-encode."
    return f"{_table(facts)}\n\n{_table(parts)}\n{notes}\n\nEach rank holds, besides its activations:\n{_table(ranks)}"


def _token_bytes(states: Sequence[State], dtype: torch.dtype) -> Counter[int | None]:
    """For each length of window."""
    totals = Counter[int | None]()
    for state in states:
        if isinstance(state, PagedState):
            totals[state.window] += state.bytes_per_token(dtype)
    return totals


def _slot_bytes(states: Sequence[State]) -> int:
    return sum(state.bytes_per_slot for state in states if isinstance(state, RecurrentState))


def _fixed(states: Sequence[State], dtype: torch.dtype) -> int:
    return _slot_bytes(states) + sum(size * window for window, size in _token_bytes(states, dtype).items() if window)


def _describe_states(states: Sequence[State], dtype: torch.dtype) -> Iterator[str]:
    counts = Counter(state.window for state in states if isinstance(state, PagedState))
    for window, size in _token_bytes(states, dtype).items():
        kind = f"layers that keep only the last {window:,}" if window else "full-attention layers"
        yield f"{size:,} bytes a token, in {counts[window]} {kind}"
    if size := _slot_bytes(states):
        yield f"{_size(size)} a request, in {len(states) - counts.total()} recurrent layers"


def _shards(listing: Listing) -> str:
    count = len(listing.shards)
    return f"{count} {'shard' if count == 1 else 'shards'}, {_size(sum(listing.shards.values()))}" if count else ""


def _size(num_bytes: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if num_bytes >> shift:
            return f"{num_bytes / (1 << shift):,.1f} {unit}"
    return f"{num_bytes} B"


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
