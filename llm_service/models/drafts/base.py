"""What the engine asks of a model that guesses the next few tokens."""

from abc import ABC, abstractmethod

from torch import Tensor

from llm_service.models.decoder import Vocabulary
from llm_service.models.layers.batch import Batch
from llm_service.models.layers.state import State


class Draft(ABC):
    """Its row at position i joins the main model's features there with a later token.

    Chained, one layer reads token i + 1, and then continues from its own output for each further guess.
    Otherwise guess k has a layer of its own, which reads token i + k + 1.
    """

    chained: bool
    num_guesses: int
    width: int  # of the features
    embedding: Vocabulary
    states: list[State]

    @property
    def lookahead(self) -> int:
        """A cached row depends on this many later tokens."""
        return 1 if self.chained else self.num_guesses

    @abstractmethod
    def features(self, hidden: Tensor, captured: list[Tensor]) -> Tensor:
        """From the main model's output, and its stream at its `boundaries`."""

    @abstractmethod
    def __call__(self, guess: int, embeddings: Tensor, features: Tensor, batch: Batch) -> Tensor: ...

    @abstractmethod
    def choose(self, output: Tensor) -> Tensor:
        """The likeliest token of each row, in the main model's ids."""
