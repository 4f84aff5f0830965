"""Multi-head latent attention (MLA). Only [latent | rotated key] is cached, the same on every rank."""

from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from llm_service.models.layers.batch import Batch
from llm_service.models.layers.state import PagedState
from llm_service.parallel.shard import Shard
from modeling.kernels.paged import Sequences, expanded_attention, latent_attention, rotate_and_store_latent
from modeling.linear import Linear
from modeling.loading.checkpoint import Config
from modeling.loading.weights import Weights
from modeling.matrix import join_rows
from modeling.norms import RmsNorm

_LATENT_EPS = 1e-6  # the publisher's code ignores rms_norm_eps for the two inner norms
_MOST_PADDED = 4  # positions for each new token, up to which a step's prefills are expanded together
_LEAST_EXPANDED = 256  # new tokens; for fewer, expanding a long context costs more than it saves
_EXPANDED_BYTES = 512 << 20  # of keys and values at once; a longer context is expanded a few heads at a time


class LatentAttention:
    leaves_own_gap = True

    def __init__(self, weights: Weights, shard: Shard, config: Config, frequencies: Tensor, gain: float) -> None:
        hidden = config["hidden_size"]
        num_heads = config["num_attention_heads"]
        query_rank = config["q_lora_rank"]
        rank = config["kv_lora_rank"]
        plain = config["qk_nope_head_dim"]
        rotary = config["qk_rope_head_dim"]
        value = config["v_head_dim"]
        self.ranks = [query_rank, rank + rotary]
        self.query_widths = [plain, rotary]
        self.frequencies = frequencies
        self.scale = gain * (plain + rotary) ** -0.5

        query_down = shard.whole(weights / "q_a_proj", query_rank, hidden, packed=False)
        latent_down = shard.whole(weights / "kv_a_proj_with_mqa", rank + rotary, hidden, packed=False)
        self.down = Linear(join_rows([query_down, latent_down]))
        self.query_norm = RmsNorm(weights / "q_a_layernorm", query_rank, _LATENT_EPS)
        self.latent_norm = weights.read("kv_a_layernorm.weight", [rank])
        self.query = Linear(shard.outputs(weights / "q_b_proj", num_heads, plain + rotary, query_rank, packed=False))
        up = shard.outputs(weights / "kv_b_proj", num_heads, plain + value, rank, packed=False).dense(weights.dtype)
        self.up = up.view(-1, plain + value, rank)
        self.key_up, self.value_up = self.up.split([plain, value], 1)
        self.out = Linear(shard.inputs(weights / "o_proj", hidden, num_heads * value, packed=False))
        self.state = PagedState(None, slice(0, 1), 1, (rank + rotary,))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        (cache,) = self.state.tensors
        scale = self.state.scales[0]
        turns = batch.turns(self.frequencies)
        query, latent = self.down(x).split(self.ranks, -1)
        query = self.query(self.query_norm(query)).view(len(x), len(self.up), -1)
        rotary = query[..., self.query_widths[0] :]
        rotate_and_store_latent(
            rotary, latent, self.latent_norm, _LATENT_EPS, turns, cache, batch.slots[None], 1 / scale
        )
        return self.out(batch.across_tokens(self._read_cache, query).flatten(1))

    def _read_cache(self, batch: Batch, query: Tensor) -> Tensor:
        table = batch.tables[None]
        sequences = batch.sequences
        if not sequences.extents:
            return self._absorbed(query, table, sequences)
        page_size = self.state.tensors[0].shape[1]
        ranges = _plan(sequences)
        room = batch.gap_output if len(ranges) == 1 else None
        outputs = []
        for first, stop, expands in ranges:
            tokens, part = sequences.take(first, stop)
            if expands:
                num_pages = -(-max(extent.length for extent in part.extents) // page_size)
                outputs.append(self._expanded(query[tokens], table[first:stop, :num_pages], part, room))
            else:
                outputs.append(self._absorbed(query[tokens], table[first:stop], part))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, out=batch.gap_output)

    def _absorbed(self, query: Tensor, table: Tensor, sequences: Sequences) -> Tensor:
        """Takes the queries into the latent space, so that all heads read the cache as it is."""
        (cache,) = self.state.tensors
        scale = self.state.scales[0]
        plain, rotary = query.split(self.query_widths, -1)
        absorbed = _per_head(plain, self.key_up)
        mixed = latent_attention(absorbed, rotary, cache, table, sequences, self.scale * scale, scale)
        return _per_head(mixed, self.value_up.mT)

    def _expanded(self, query: Tensor, table: Tensor, sequences: Sequences, room: Tensor | None) -> Tensor:
        """Makes every head's keys and values, with which attention takes under a third of the arithmetic."""
        (cache,) = self.state.tensors
        scale = self.state.scales[0]
        plain, rotary = self.query_widths
        num_heads, width, rank = self.up.shape
        rows = cache.index_select(0, table.flatten()).to(query.dtype).view(len(table), -1, 1, rank + rotary)
        latent, shared_keys = rows.split([rank, rotary], -1)
        at_once = max(1, _EXPANDED_BYTES // (rows.nbytes * width // (rank + rotary)))
        outputs = []
        for first in range(0, num_heads, at_once):
            heads = slice(first, first + at_once)
            both = F.linear(latent.flatten(0, 2), self.up[heads].flatten(0, 1)).view(*rows.shape[:2], -1, width)
            keys, values = both.split([plain, width - plain], -1)
            outputs.append(
                expanded_attention(
                    query[:, heads], keys, shared_keys, values, sequences, self.scale * scale, scale, room
                )
            )
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)


def _plan(sequences: Sequences) -> list[tuple[int, int, bool]]:
    """Consecutive ranges of the sequences, and whether each one is expanded."""
    num_short = sequences.num_single
    extents = sequences.extents
    ranges = [(0, num_short, False)] if num_short else []
    num_padded = len(extents) * max(extent.length for extent in extents)
    if num_padded <= _MOST_PADDED * sum(extent.num_new for extent in extents):
        return [*ranges, (num_short, num_short + len(extents), True)]
    for expands, group in groupby(enumerate(extents, num_short), lambda each: each[1].num_new >= _LEAST_EXPANDED):
        indices = [index for index, _ in group]
        if expands:
            ranges += [(index, index + 1, True) for index in indices]
        else:
            ranges.append((indices[0], indices[-1] + 1, False))
    return ranges


def _per_head(x: Tensor, matrices: Tensor) -> Tensor:
    """[tokens, heads, in] times [heads, in, out], written straight into token order."""
    out = x.new_empty(*x.shape[:2], matrices.shape[2])
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
    return out
