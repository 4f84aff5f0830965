"""Base class of the decoders: embedding, blocks, final norm, head."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar, Protocol

import torch.nn.functional as F
from torch import Tensor

from llm_service.models.layers.batch import Batch
from llm_service.models.layers.feed_forward import Experts
from llm_service.models.layers.kv_scales import read_kv_scales
from llm_service.models.layers.state import PagedState, State
from llm_service.parallel.group import Group
from llm_service.parallel.shard import Shard, Sizes
from modeling.linear import Linear
from modeling.loading.checkpoint import Config
from modeling.loading.weights import Weights
from modeling.matrix import Matrix, as_int8
from modeling.norms import RmsNorm
from protocol.errors import SetupError


class Mixer(Protocol):
    """The part of a block that looks across tokens."""

    @property
    def state(self) -> State: ...

    def __call__(self, x: Tensor, batch: Batch) -> Tensor: ...


class Block:
    """Pre-norm. The residual stream is `residual + x`: each sum is fused into the norm that follows it."""

    def __init__(
        self,
        weights: Weights,
        decoder: "Decoder",
        attention: Mixer,
        feed_forward: Callable[[Tensor], Tensor],
        second_norm: str = "post_attention_layernorm",
    ) -> None:
        self.tp = decoder.shard.tp
        self.attention = attention
        self.feed_forward = feed_forward
        self.dispatcher = decoder.shard.dispatcher
        self.first_norm = decoder.norm_at(weights / "input_layernorm")
        self.second_norm = decoder.norm_at(weights / second_norm)
        if isinstance(attention.state, PagedState):
            attention.state.calibrated = read_kv_scales(weights / "self_attn")

    def __call__(self, x: Tensor | None, residual: Tensor, batch: Batch) -> Tensor:
        x = self.first_norm(residual) if x is None else self.first_norm.add(x, residual)
        x = self.tp.sum(self.mix(x, batch))
        return self.feed(self.second_norm.add(x, residual), batch)

    def mix(self, x: Tensor, batch: Batch) -> Tensor:
        """This rank's term of the attention layer. One that does not use `Batch.across_tokens` runs inside it whole."""
        if getattr(self.attention, "leaves_own_gap", False):
            return self.attention(x, batch)
        return batch.across_tokens(self._attend, x)

    def _attend(self, batch: Batch, x: Tensor) -> Tensor:
        return self.attention(x, batch)

    def signature(self) -> str:
        """Tells one fine-tune from another, by weights that the first rank holds whole however the model is cut."""
        first = next(part for part in vars(self.attention).values() if isinstance(part, Linear))
        rows = self.first_norm.weight, self.second_norm.weight, first.matrix[:1].dense(self.first_norm.weight.dtype)
        return hashlib.sha256(b"".join(row.float().cpu().numpy().tobytes() for row in rows)).hexdigest()

    def feed(self, x: Tensor, batch: Batch) -> Tensor:
        """The whole feed-forward layer, from every rank's term."""
        if batch.lanes:
            return self.dispatcher.feed(self.feed_forward, x, batch.lanes)
        return self.tp.sum(self.feed_forward(x))


class Vocabulary:
    """A [vocabulary, hidden] table whose rows are cut between ranks."""

    def __init__(self, weights: Weights, tp: Group, sizes: Sizes) -> None:
        self.tp = tp
        self.size = sizes.vocab
        count = -(-sizes.vocab // tp.size)
        self.first = tp.rank * count
        rows = weights.read("weight", [sizes.vocab, sizes.hidden], slice(self.first, self.first + count))
        self.rows = rows if len(rows) == count else F.pad(rows, (0, 0, 0, count - len(rows)))
        self._int8 = weights.int8
        self._dtype = weights.dtype  # `rows` may come to be held in fewer bits

    @cached_property
    def _project(self) -> Linear:
        return Linear(as_int8(Matrix("plain", self.rows)) if self._int8 else Matrix("plain", self.rows))

    def embed(self, token_ids: Tensor) -> Tensor:
        if self.tp.size == 1:
            return F.embedding(token_ids, self.rows).to(self._dtype)
        own = token_ids - self.first
        nearest = own.clamp(0, len(self.rows) - 1)
        return self.tp.sum(F.embedding(nearest, self.rows).to(self._dtype) * (own == nearest)[:, None])

    def logits(self, x: Tensor) -> Tensor:
        return self.tp.gather(self._project(x), 1)[:, : self.size]


class Decoder(ABC):
    owns: ClassVar[str] = ""  # matches the names of its tensors, as opposed to the towers'
    eps_key: ClassVar[str] = "rms_norm_eps"
    num_rotary_axes = 1  # more under M-RoPE, where `Batch.rotary_positions` holds them
    num_deepstack_levels = 0  # a unit's row is the embedding, then this many more of the hidden size

    def __init__(self, weights: Weights, config: Config, shard: Shard) -> None:
        self.shard = shard
        self.device = weights.device
        self.sizes = self.read_sizes(config)
        self.config: Config = config.get("text_config", config)
        require(self.config, hidden_act="silu", attention_bias=False, mlp_bias=False)
        body, layers, head = self.locate(weights)
        self.layers = shard.layers(self.sizes.num_layers)
        self.is_last = shard.stage.rank == shard.stage.size - 1
        self.boundaries: tuple[int, ...] = ()  # the layers whose input a draft model reads
        # Before the first read, which downloads the shards of all that is not skipped.
        if others := [str(index) for index in range(self.sizes.num_layers) if index not in self.layers]:
            layers.skip(rf"({'|'.join(others)})\.")
        if shard.stage.rank == 0:
            self.embedding = self.head = Vocabulary(body / "embed_tokens", shard.wide.tp, self.sizes)
            if head.has("weight", published=False) or not config.get("tie_word_embeddings"):
                self.head = Vocabulary(head, shard.wide.tp, self.sizes)
        else:
            body.discard("embed_tokens.weight")
            head.skip("")
        self.blocks = [self.read_block(layers / index, index) for index in self.layers]
        if self.is_last:
            self.norm = self.norm_at(body / "norm")
        else:
            body.discard("norm.weight")

    @staticmethod
    @abstractmethod
    def read_sizes(config: Config) -> Sizes: ...

    @abstractmethod
    def read_block(self, weights: Weights, index: int) -> Block: ...

    def locate(self, weights: Weights) -> tuple[Weights, Weights, Weights]:
        """Where the embedding and last norm, the layers, and the head are."""
        return weights / "model", weights / "model" / "layers", weights / "lm_head"

    def norm_at(self, weights: Weights) -> RmsNorm:
        return RmsNorm(weights, self.sizes.hidden, self.config[self.eps_key])

    @property
    def states(self) -> list[State]:
        return [block.attention.state for block in self.blocks]

    @property
    def expert_layers(self) -> list[Experts]:
        return [block.feed_forward for block in self.blocks if isinstance(block.feed_forward, Experts)]

    def __call__(self, embeddings: Tensor, batch: Batch) -> Tensor:
        """The stream that leaves this stage, normalised if it is the last. `embeddings` becomes that stream."""
        x = None
        for index, block in zip(self.layers, self.blocks, strict=True):
            if index in self.boundaries:
                batch.captured.append(embeddings.clone() if x is None else embeddings + x)
            x = block(x, embeddings, batch)
            if batch.deepstack is not None and index < self.num_deepstack_levels:
                embeddings += batch.deepstack[:, index]
        assert x is not None
        if self.layers.stop in self.boundaries:
            batch.captured.append(embeddings + x)
        return self.norm.add(x, embeddings) if self.is_last else embeddings + x


def require(config: Config, **supported: object) -> None:
    """Refuses a variant that would otherwise load and answer wrongly. An absent or null key has the supported value."""
    for key, value in supported.items():
        if config.get(key) not in (None, value):
            raise SetupError(f"The config sets {key} to {config[key]!r}, but only {value!r} is supported.")


def per_layer(config: Config, key: str, index: int) -> Any:
    if not isinstance(config[key], list) or index >= len(config[key]):
        raise SetupError(f"The config's {key} must list each of its {config['num_hidden_layers']} layers.")
    return config[key][index]


def rope_settings(config: Config, *supported: str) -> Config:
    """The rotary keys, from either the older or the newer place in a config."""
    rope: Config = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
    rope |= config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope["type"] = rope.get("rope_type") or rope.get("type") or "default"
    if rope["type"] not in ("default", *supported):
        raise SetupError(f"Rotary scaling of type {rope['type']!r} is not supported for this model.")
    return rope
