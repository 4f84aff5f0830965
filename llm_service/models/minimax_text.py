"""MiniMax-Text-01 and M1: lightning attention in most layers, and a residual stream that is scaled at every step."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from llm_service.models.decoder import Block, Decoder, Mixer, per_layer
from llm_service.models.layers.attention import Heads
from llm_service.models.layers.batch import Batch
from llm_service.models.layers.feed_forward import Experts, Mlp, Routing
from llm_service.models.layers.split_norm import SplitNorm
from llm_service.models.layers.state import RecurrentState
from llm_service.models.minimax_m2 import EXPERT_NAMES, MiniMaxDecoder, shared_widths
from llm_service.parallel.shard import Shard
from modeling.kernels.lightning import lightning_attention
from modeling.linear import Linear
from modeling.loading.checkpoint import Config
from modeling.loading.weights import Weights
from modeling.matrix import join_rows
from protocol.errors import SetupError

_OUTPUT_EPS = 1e-6  # the publisher's code ignores rms_norm_eps for this norm


class LightningAttention:
    def __init__(self, weights: Weights, shard: Shard, heads: Heads, hidden: int, depth: float) -> None:
        """`depth` runs from 0 in the model's first layer to 1 in its last, which forgets most slowly."""
        count = heads.num_queries
        width = heads.key_width
        tp = shard.tp
        qkv = shard.outputs(weights / "qkv_proj", count, 3 * width, hidden, packed=True)
        gate = shard.outputs(weights / "output_gate", count, width, hidden, packed=True)
        self.project = Linear(join_rows([qkv, gate]))
        self.widths = [qkv.num_outputs, gate.num_outputs]
        self.norm = SplitNorm(tp, [weights.read("norm.weight", [count * width], tp.part(count, width))], _OUTPUT_EPS)
        self.out = Linear(shard.inputs(weights / "out_proj", hidden, count * width, packed=True))
        for derived in ("slope_rate", "query_decay", "key_decay", "diagonal_decay"):
            weights.discard(derived)
        rates = 2 ** (-8 * torch.arange(1, count + 1) / count) * (1 - depth + 1e-5)
        self.rates = rates[tp.part(count)].to(weights.device)
        self.state = RecurrentState(tp.part(count), count, width)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        qkv, gate = self.project(x).split(self.widths, -1)
        qkv = qkv.unflatten(1, (len(self.rates), -1))
        (states,) = self.state.tensors
        mixed = lightning_attention(qkv, self.rates, states, batch.state_slots, batch.sequences).flatten(1)
        self.norm(mixed)
        return self.out(mixed.mul_(gate.sigmoid()))


class MixedExperts(Experts):
    """experts * (1 - c) + shared MLP * c, in float32. The first factor goes into the experts' shares."""

    def __init__(self, weights: Weights, decoder: Decoder, width: int) -> None:
        if not weights.has("coefficient.weight", published=True):
            raise SetupError(f"The config sets shared_intermediate_size, but {weights.prefix}coefficient is missing.")
        self.mode = decoder.config.get("shared_moe_mode", "softmax")
        if self.mode not in ("softmax", "sigmoid"):
            raise SetupError(f"The config's shared_moe_mode must be softmax or sigmoid, not {self.mode!r}.")
        routing = Routing(decoder.config["num_experts_per_tok"], softmax=True, bias=None)
        super().__init__(weights / "block_sparse_moe", decoder.shard, decoder.sizes, routing, names=EXPERT_NAMES)
        self.coefficient = weights.read("coefficient.weight", [1, decoder.sizes.hidden], dtype=torch.float32)
        self.mlp = Mlp(weights / "shared_mlp", decoder.shard, decoder.sizes.hidden, width)
        self.shared = self._shared_term

    def choose(self, x: Tensor) -> tuple[Tensor, Tensor]:
        chosen, shares = super().choose(x)
        return chosen, shares * (1 - self._mixing(x))

    def _shared_term(self, x: Tensor) -> Tensor:
        return self.mlp(x) * self._mixing(x)

    def _mixing(self, x: Tensor) -> Tensor:
        """c. The softmax is over a single number, and so is always 1."""
        logit = F.linear(x.float(), self.coefficient)
        return logit.sigmoid() if self.mode == "sigmoid" else logit.softmax(-1)


class ScaledBlock(Block):
    """Each sublayer makes alpha * stream + beta * output. Post-norm takes the normalised stream there."""

    def __init__(
        self, weights: Weights, decoder: Decoder, attention: Mixer, feed_forward: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__(weights, decoder, attention, feed_forward)
        config = decoder.config
        kind = "linear" if isinstance(attention, LightningAttention) else "full"
        self.post_norm = config.get("postnorm", "layer_types" in config)
        self.first_factors = _factors(config, f"{kind}_attention", f"{kind}_attn")
        self.second_factors = _factors(config, "mlp", "mlp")

    def __call__(self, x: Tensor | None, residual: Tensor, batch: Batch) -> Tensor:
        x = self.first_norm(residual) if x is None else self.first_norm.add(x, residual)
        x = self._scale(self.tp.sum(self.mix(x, batch)), x, residual, *self.first_factors)
        x = self.second_norm.add(x, residual)
        return self._scale(self.feed(x, batch), x, residual, *self.second_factors)

    def _scale(self, output: Tensor, normed: Tensor, residual: Tensor, alpha: float, beta: float) -> Tensor:
        torch.mul(normed if self.post_norm else residual, alpha, out=residual)
        return output if beta == 1 else output.mul_(beta)


def _factors(config: Config, original: str, hf: str) -> list[float]:
    """Alpha and beta, under either dialect's names."""
    names = [(f"layernorm_{original}_{x}", f"{hf}_{x}_factor") for x in ("alpha", "beta")]
    return [float(config[name] if name in config else config.get(other, 1)) for name, other in names]


class MiniMaxTextDecoder(MiniMaxDecoder):
    def read_block(self, weights: Weights, index: int) -> Block:
        kind = per_layer(self.config, "layer_types" if "layer_types" in self.config else "attn_type_list", index)
        attention: Mixer
        if kind in (0, "linear_attention"):
            depth = index / max(1, self.sizes.num_layers - 1)
            attention = LightningAttention(weights / "self_attn", self.shard, self.heads, self.sizes.hidden, depth)
        else:
            attention = self.read_attention(weights / "self_attn")
        if width := shared_widths(self.config)[index]:
            return ScaledBlock(weights, self, attention, MixedExperts(weights, self, width))
        return ScaledBlock(weights, self, attention, self.read_experts(weights, softmax=True, bias=None))
