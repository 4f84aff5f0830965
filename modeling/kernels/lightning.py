"""Lightning attention: linear attention whose state decays, S = exp(-rate) S + k'v and out = q S."""

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.dispatch import kernel
from modeling.kernels.paged import Sequences

_BLOCK = 256


@kernel
def lightning_attention(qkv: Tensor, rates: Tensor, states: Tensor, slots: Tensor, sequences: Sequences) -> Tensor:
    """[tokens, heads, q | k | v], before their SiLU, to [tokens, heads, width].

    Sequence s continues `states[slots[s]]`, float32 [heads, width, width], and updates it. One with no earlier tokens
    starts from zero, whatever its slot holds. Padding touches no state.
    """
    out = qkv.new_zeros(*qkv.shape[:2], states.shape[-1])
    starts = sequences.starts.tolist()
    rates = rates[:, None, None]
    for index, (length, slot) in enumerate(zip(sequences.lengths.tolist(), slots.tolist(), strict=True)):
        if length == 0:
            continue
        start, stop = starts[index : index + 2]
        state = states[slot] if length > stop - start else torch.zeros_like(states[slot])
        for first in range(start, stop, _BLOCK):
            block = slice(first, min(stop, first + _BLOCK))
            q, k, v = F.silu(qkv[block].float()).transpose(0, 1).chunk(3, -1)
            steps = torch.arange(1, q.shape[1] + 1, device=qkv.device)[:, None]
            ages = steps - steps.T
            within = (q @ k.mT) * (-rates * ages.clamp(min=0)).exp() * (ages >= 0)
            out[block] = (within @ v + (q * (-rates * steps).exp()) @ state).transpose(0, 1)
            state = state * (-rates * len(steps)).exp() + (k * (-rates * (len(steps) - steps)).exp()).mT @ v
        states[slot] = state
    return out
