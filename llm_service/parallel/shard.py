"""One rank's share of a model: which slice of each matrix it reads, and which sizes of group can work."""

from dataclasses import dataclass, field, replace

import torch

from llm_service.parallel.dispatch import AllGather, AllToAll, Dispatcher
from llm_service.parallel.group import Group
from llm_service.parallel.layout import ParallelLayout
from llm_service.parallel.placement import Placement
from modeling.loading.quantised import Scheme
from modeling.loading.weights import Weights
from modeling.matrix import Matrix
from protocol.errors import SetupError


@dataclass(frozen=True)
class Sizes:
    """What the engine must know of a decoder before it is loaded."""

    num_layers: int
    hidden: int
    vocab: int
    context: int
    heads: tuple[int, ...]  # query heads, for each kind of layer
    kv_heads: tuple[int, ...]  # these are copied where ranks outnumber them
    widths: tuple[int, ...]  # inner widths of the dense MLPs
    num_experts: int = 0
    expert_width: int = 0

    def valid_tp(self, scheme: Scheme, ep: int = 1, dp_attention: bool = False, all_to_all: bool = False) -> list[int]:
        heads, kv_heads = ((), ()) if dp_attention else (self.heads, self.kv_heads)
        widths = () if all_to_all else self.widths
        return [
            size
            for size in range(ep, max(ep, min(self.heads)) + 1, ep)
            if all(count % size == 0 for count in heads)
            and all(count % size == 0 or size % count == 0 for count in kv_heads)
            and all(width % (size * scheme.column_step) == 0 for width in widths)
            and self.expert_width % (size // ep * scheme.column_step) == 0
        ]

    def check(self, layout: ParallelLayout, scheme: Scheme) -> None:
        if layout.pp > self.num_layers:
            raise SetupError(f"--pp {layout.pp} is more than this model's {self.num_layers} layers.")
        if layout.ep > 1 and (not self.num_experts or self.num_experts % layout.ep):
            raise SetupError(f"--ep {layout.ep} does not divide this model's {self.num_experts} experts.")
        if layout.eplb and layout.eplb.num_redundant_experts > (most := self.num_experts * (layout.ep - 1)):
            raise SetupError(f"num_redundant_experts must be at most {most}, with which each set has every expert.")
        if layout.tp not in (valid := self.valid_tp(scheme, layout.ep, layout.dp_attention, layout.is_all_to_all)):
            raise SetupError(
                f"--tp {layout.tp} does not divide this model's heads and widths. "
                f"These work: {', '.join(map(str, valid)) or f'none with --ep {layout.ep}'}."
            )


@dataclass(frozen=True)
class Shard:
    """`packed` says whether the publisher quantises a matrix; real files are judged by their tensors instead."""

    tp: Group  # what attention is cut between
    scheme: Scheme
    lanes: Group | None = None  # with data-parallel attention, what everything else is cut between
    ep: int = 1
    stage: Group = field(default_factory=Group)
    all_to_all: bool = False
    num_redundant_experts: int | None = None  # None if experts never move

    @property
    def wide(self) -> "Shard":
        """For the experts and the vocabulary."""
        return replace(self, tp=self.lanes or self.tp)

    @property
    def dense(self) -> "Shard":
        """For dense MLPs and shared experts."""
        return self if self.all_to_all else self.wide

    @property
    def dispatcher(self) -> Dispatcher:
        return AllToAll() if self.all_to_all else AllGather()

    def place_experts(self, count: int, device: torch.device) -> Placement:
        group = self.wide.tp
        sets = Group(group.rank // (group.size // self.ep), self.ep)
        return Placement(count, sets, self.num_redundant_experts, device)

    def experts(self, count: int) -> tuple[range, "Shard"]:
        """The experts that this rank has a part of, and how each of those is cut."""
        group = self.wide.tp
        size = group.size // self.ep
        own = Group(group.rank // size, self.ep).part(count)
        return range(count)[own], replace(self, tp=Group(group.rank % size, size))

    def layers(self, count: int) -> range:
        """The first stage also holds the vocabulary, so it gets no more than any other."""
        return range(self.stage.rank * count // self.stage.size, (self.stage.rank + 1) * count // self.stage.size)

    def whole(self, weights: Weights, num_outputs: int, num_inputs: int, *, packed: bool) -> Matrix:
        return self.scheme.read(weights, (num_outputs, num_inputs), published=packed)

    def outputs(self, weights: Weights, count: int, width: int, num_inputs: int, *, packed: bool) -> Matrix:
        """This rank's part of a matrix whose outputs are `count` pieces (heads, say) of `width`."""
        return self.scheme.read(weights, (count * width, num_inputs), self.tp.part(count, width), published=packed)

    def inputs(self, weights: Weights, num_outputs: int, num_inputs: int, *, packed: bool) -> Matrix:
        """This rank's columns. The ranks' products must be summed."""
        return self.scheme.read(weights, (num_outputs, num_inputs), columns=self.tp.part(num_inputs), published=packed)
