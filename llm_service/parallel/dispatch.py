"""Expert dispatch: how the tokens of data-parallel ranks reach a feed-forward layer, and its results come back."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from llm_service.parallel.lanes import AnyLanes, Lanes
from llm_service.parallel.placement import Placement
from modeling.streams import Pending

FeedForward = Callable[[Tensor], Tensor]


class RoutedLayer(ABC):
    """What dispatch and rebalancing ask of a layer of experts."""

    placement: Placement
    shared: FeedForward | None  # the expert that every token takes
    chosen: Tensor  # [tokens, top_k] of the latest call

    @abstractmethod
    def choose(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts and their shares."""

    @abstractmethod
    def run(self, x: Tensor, slots: Tensor, shares: Tensor, num_tokens: int, base: Pending | None = None) -> Tensor:
        """`base` plus the terms of the slots that this rank holds. `x` is some or all of the step's `num_tokens`."""

    @abstractmethod
    def expert_tensors(self) -> list[Tensor]:
        """All that this rank holds by slot."""


class Dispatcher(ABC):
    @abstractmethod
    def feed(self, layer: FeedForward, x: Tensor, lanes: AnyLanes) -> Tensor:
        """The layer's output for this rank's rows."""

    def choices(self, lanes: AnyLanes) -> Tensor:
        """After the last layer: [the step's rows, layers with experts, top_k]."""
        return torch.stack(lanes.chosen, 1)


class AllGather(Dispatcher):
    """Every token goes to every rank, so dense MLPs and shared experts are cut between the ranks too."""

    def feed(self, layer: FeedForward, x: Tensor, lanes: AnyLanes) -> Tensor:
        terms = layer(lanes.gather(x))
        if isinstance(layer, RoutedLayer):
            lanes.chosen.append(layer.chosen)
        return lanes.sum(terms)


class AllToAll(Dispatcher):
    """A token goes once to each rank that holds any of its experts. Dense MLPs and shared experts are held whole.

    The host must learn the sizes, which a CUDA graph cannot wait for. In one, tokens go to every rank.
    """

    def feed(self, layer: FeedForward, x: Tensor, lanes: AnyLanes) -> Tensor:
        if not isinstance(layer, RoutedLayer):
            return layer(x)
        routed = _to_holders(layer, x, lanes) if isinstance(lanes, Lanes) else _to_all(layer, x, lanes)
        return routed.add_(layer.shared(x)) if layer.shared else routed

    def choices(self, lanes: AnyLanes) -> Tensor:
        chosen = super().choices(lanes)
        return lanes.gather(chosen) if isinstance(lanes, Lanes) else chosen


def _to_all(layer: RoutedLayer, x: Tensor, lanes: AnyLanes) -> Tensor:
    rows = lanes.gather(x)
    chosen, shares = layer.choose(rows)
    lanes.chosen.append(chosen)
    return lanes.sum(layer.run(rows, layer.placement.slots(chosen), shares, len(rows)))


def _to_holders(layer: RoutedLayer, x: Tensor, lanes: Lanes) -> Tensor:
    group = lanes.group
    chosen, shares = (part[: lanes.num_own] for part in layer.choose(x))
    lanes.chosen.append(chosen)
    slots = layer.placement.slots(chosen, lanes.first_own)

    is_sent = layer.placement.holders(slots, group.size)  # [ranks, tokens]
    num_sent = is_sent.sum(1)
    (num_received,) = group.exchange([num_sent], [1] * group.size, [1] * group.size)
    sent, received = torch.stack((num_sent, num_received)).tolist()
    tokens = is_sent.nonzero()[:, 1]

    routing = torch.stack((slots, shares.view(slots.dtype)), 1)
    rows, routing = group.exchange([x[tokens], routing[tokens]], sent, received, lanes.meanwhile)
    terms = rows
    if len(rows):
        terms = layer.run(rows, routing[:, 0], routing[:, 1].view(shares.dtype), sum(lanes.counts))
    (returned,) = group.exchange([terms], received, sent, lanes.meanwhile)
    return lanes.or_padding(_sum_by_token(returned, tokens, is_sent.sum(0)))


def _sum_by_token(terms: Tensor, tokens: Tensor, counts: Tensor) -> Tensor:
    """In float32 and in the ranks' order. `index_add_` would round each sum, in an order that changes between runs."""
    if not len(terms):
        return terms
    return F.embedding_bag(tokens.argsort(stable=True), terms, counts.cumsum(0) - counts, mode="sum")
