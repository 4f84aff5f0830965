"""One rank's share of a model: which slice of each matrix it reads, and which sizes of group can work."""

from dataclasses import dataclass

from llm_service.parallel.group import Group
from modeling.matrix import Matrix
from modeling.quantised import Scheme
from modeling.weights import Weights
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

    def valid_tp(self, scheme: Scheme) -> list[int]:
        return [
            size
            for size in range(1, min(self.heads) + 1)
            if all(count % size == 0 for count in self.heads)
            and all(count % size == 0 or size % count == 0 for count in self.kv_heads)
            and all(width % (size * scheme.column_step) == 0 for width in (*self.widths, self.expert_width))
        ]

    def check_tp(self, size: int, scheme: Scheme) -> None:
        if size not in (valid := self.valid_tp(scheme)):
            raise SetupError(
                f"--tp {size} does not divide this model's heads and widths. These work: {', '.join(map(str, valid))}."
            )


@dataclass(frozen=True)
class Shard:
    """`packed` says whether the publisher quantises a matrix; real files are judged by their tensors instead."""

    tp: Group
    scheme: Scheme

    def whole(self, weights: Weights, num_outputs: int, num_inputs: int, *, packed: bool) -> Matrix:
        return self.scheme.read(weights, (num_outputs, num_inputs), published=packed)

    def outputs(self, weights: Weights, count: int, width: int, num_inputs: int, *, packed: bool) -> Matrix:
        """This rank's part of a matrix whose outputs are `count` pieces (heads, say) of `width`."""
        return self.scheme.read(weights, (count * width, num_inputs), self.tp.part(count, width), published=packed)

    def inputs(self, weights: Weights, num_outputs: int, num_inputs: int, *, packed: bool) -> Matrix:
        """This rank's columns. The ranks' products must be summed."""
        return self.scheme.read(weights, (num_outputs, num_inputs), columns=self.tp.part(num_inputs), published=packed)
