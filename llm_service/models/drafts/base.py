"""Base classes of the draft models: what the engine asks of a model that drafts the next few tokens."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from llm_service.models.decoder import Decoder, Vocabulary
from llm_service.models.layers.batch import Batch
from llm_service.models.layers.state import State
from modeling.loading.checkpoint import Checkpoint
from modeling.loading.weights import Weights, open_weights
from protocol.errors import SetupError


class DraftModel(ABC):
    num_guesses: int  # draft tokens a step
    width: int  # of the features
    embedding: Vocabulary
    states: list[State]

    @property
    @abstractmethod
    def lookahead(self) -> int:
        """A cached row depends on this many later tokens."""

    @property
    @abstractmethod
    def margin(self) -> int:
        """It caches this many positions past the last accepted token."""

    @abstractmethod
    def features(self, hidden: Tensor, captured: list[Tensor]) -> Tensor:
        """From the main model's output, and its stream at its `boundaries`."""

    @abstractmethod
    def choose(self, output: Tensor) -> Tensor:
        """The likeliest token of each row, in the main model's ids."""


class Draft(DraftModel):
    """Drafts a token a pass. Its row at position i joins the main model's features there with a later token.

    Chained, one layer reads token i + 1, and then continues from its own output for each further draft token.
    Otherwise draft token k has a layer of its own, which reads token i + k + 1.
    """

    chained: bool

    @property
    def lookahead(self) -> int:
        return 1 if self.chained else self.num_guesses

    @property
    def margin(self) -> int:
        return self.num_guesses - 1 if self.chained else 0

    @abstractmethod
    def __call__(self, guess: int, embeddings: Tensor, features: Tensor, batch: Batch) -> Tensor: ...


@contextmanager
def open_draft(checkpoint: Checkpoint, model: Decoder, folder: str = "") -> Iterator[Weights]:
    """The tensors of a draft that has a config of its own. Inside, a key that it lacks is refused by name."""
    with open_weights(checkpoint, model.device, model.embedding.rows.dtype, folder=folder) as weights:
        try:
            yield weights
        except KeyError as error:
            raise SetupError(f"The {folder}config.json of {checkpoint.name} lacks {error}.") from None
