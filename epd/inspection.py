"""`epd inspect`: what a model is and what it needs, by building it on the meta device from its configs and headers."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from encoder_service.towers.base import load_towers
from llm_service.models.decoder import Decoder
from llm_service.models.drafts.mtp import load_mtp
from llm_service.models.drafts.qwen_mtp import has_qwen_mtp
from llm_service.models.layers.state import PagedState, RecurrentState, State
from llm_service.models.load import check_layout, load_decoder
from llm_service.models.mimo import MimoDecoder
from llm_service.models.qwen3_5 import Qwen35Decoder
from llm_service.parallel.group import Group
from llm_service.parallel.layout import ParallelLayout
from llm_service.parallel.ranks import Ranks
from modeling.device import choose_dtype, dtype_name
from modeling.loading.outline import Listing, Outline
from modeling.loading.quantised import FP8, Scheme
from modeling.loading.weights import Weights
from modeling.matrix import Matrix
from modeling.options import ModelOptions

META = torch.device("meta")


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
        waiting = [model]
        total = 0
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


def inspect(options: ModelOptions, layout: ParallelLayout | None = None) -> str:
    """Raises what loading the model would, if its configs or headers are at fault."""
    layout = layout or ParallelLayout()
    outline = Outline(options)
    target = Target.of(options)
    family = outline.family
    sizes = check_layout(outline, layout)
    scheme = Scheme.of(outline.config)

    listings: list[Listing] = []

    def part(service: str, name: str, built: object, beside: object = None) -> list[str]:
        held = target.held_bytes((built, beside)) - target.held_bytes(beside)
        listing = outline.take_listing(sizes.num_experts)
        listings.append(listing)
        return [service, name, f"{len(listing.shapes):,}", size_text(held), _shards(listing)]

    whole = build_rank(outline, ParallelLayout(), target.dtype)
    parts = [["Service", "Loads", "Tensors", "In memory", "From"], part("llm", "language model", whole)]
    if isinstance(whole, MimoDecoder) and (draft := load_mtp(outline, whole, None)).num_guesses:
        parts.append(part("llm", f"{_count(draft.num_guesses, 'MTP layer')}, with --speculative mtp", draft, whole))
    if isinstance(whole, Qwen35Decoder) and has_qwen_mtp(outline, whole):
        parts.append(part("llm", "1 MTP layer, with --speculative mtp", load_mtp(outline, whole, None), whole))
    outline.stores.clear()
    if family.towers:
        names = " and ".join(family.towers) + (" towers" if len(family.towers) > 1 else " tower")
        parts.append(part("encoder", names, load_towers(outline, META, target.dtype)))
    inputs = ["text", *(["images", "video"] if "vision" in family.towers else [])]
    if "audio" in family.towers:
        inputs.append("audio")
    elif options.speech_to_text != "none":
        inputs.append("speech (as a transcript)")
        parts.append(["encoder", "speech to text", "", "", options.speech_to_text])

    heading = "Stage"
    rows = [(stage, layout, stage) for stage in range(layout.pp)]
    if layout.num_ranks == 1:
        heading = "--tp"
        rows = [(tp, ParallelLayout(tp), 0) for tp in sizes.valid_tp(scheme)]
    ranks = [[heading, "Weights", "KV a token", "as FP8", "Windows and state, a request"]]
    for label, cut, stage in rows:
        model = whole if cut.num_ranks == 1 else build_rank(outline, cut, target.dtype, stage)
        outline.stores.clear()
        growth = [f"{token_bytes(model.states, dtype)[None]:,} B" for dtype in (target.dtype, FP8)]
        weights = size_text(target.held_bytes(model))
        ranks.append([str(label), weights, *growth, size_text(fixed_bytes(model.states, target.dtype))])

    packing = "unpacked" if target.on_cpu or target.dtype == torch.float32 else "kept packed"
    checked = "No weight files were read: sizes assume the publisher's layout."
    if outline.has_weights:
        checked = "Every tensor is in its shard, with the shape and type that the config implies."
    facts = [
        ["Model", outline.name],
        ["Family", f"{family.name} ({outline.config['architectures'][0]})"],
        ["Inputs", ", ".join(inputs)],
        ["Context", f"{sizes.context:,} tokens"],
        ["Parameters", _describe_size(listings)],
        ["Weights", f"{scheme.title}, {packing}" if scheme.packings else scheme.title],
        ["Planned for", f"{dtype_name(target.dtype)} on a {'CPU' if target.on_cpu else 'GPU'}"],
        *(
            ["" if index else "KV cache", line]
            for index, line in enumerate(_describe_states(whole.states, target.dtype))
        ),
        ["Headers", checked],
    ]
    notes = "The llm service also loads what an encoder does, unless it has --no-local-encode."
    return f"{_table(facts)}\n\n{_table(parts)}\n{notes}\n\nEach rank holds, besides its activations:\n{_table(ranks)}"


def build_rank(outline: Outline, layout: ParallelLayout, dtype: torch.dtype, stage: int = 0) -> Decoder:
    """The first rank of a stage, on the meta device."""
    place = Group(stage, layout.pp)
    ranks = Ranks(META, Group(0, layout.tp), stage=place, ep=layout.ep, dp_attention=layout.dp_attention)
    return load_decoder(outline, replace(ranks, layout=layout), dtype)


def token_bytes(states: Sequence[State], dtype: torch.dtype) -> Counter[int | None]:
    """For each length of window."""
    totals = Counter[int | None]()
    for state in states:
        if isinstance(state, PagedState):
            totals[state.window] += state.bytes_per_token(dtype)
    return totals


def _slot_bytes(states: Sequence[State]) -> int:
    return sum(state.bytes_per_slot for state in states if isinstance(state, RecurrentState))


def fixed_bytes(states: Sequence[State], dtype: torch.dtype) -> int:
    return _slot_bytes(states) + sum(size * window for window, size in token_bytes(states, dtype).items() if window)


def _describe_states(states: Sequence[State], dtype: torch.dtype) -> Iterator[str]:
    counts = Counter(state.window for state in states if isinstance(state, PagedState))
    for window, size in token_bytes(states, dtype).items():
        layers = _count(counts[window], "sliding layer" if window else "full-attention layer")
        yield f"{size:,} bytes a token, in {layers}" + (f", for the last {window:,} tokens" if window else "")
    if size := _slot_bytes(states):
        yield f"{size_text(size)} a request, in {_count(len(states) - counts.total(), 'recurrent layer')}"


def _describe_size(listings: Sequence[Listing]) -> str:
    num_parameters = sum(listing.num_parameters for listing in listings)
    num_elements = sum(listing.num_elements for listing in listings)
    if num_elements == num_parameters:
        return f"{num_parameters:,}"
    return f"{num_parameters:,}, stored as {num_elements:,} elements with their scales"


def _shards(listing: Listing) -> str:
    if not listing.shards:
        return ""
    return f"{_count(len(listing.shards), 'shard')}, {size_text(sum(listing.shards.values()))}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def size_text(num_bytes: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if num_bytes >> shift:
            return f"{num_bytes / (1 << shift):,.1f} {unit}"
    return f"{num_bytes} B"


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
