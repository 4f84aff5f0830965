"""Sampling: penalties and biases on logits, and the draw of a token from each row."""

import torch
from torch import Tensor

from modeling.kernels.dispatch import kernel

# Flags in a table of token counts, above the count itself.
IN_PROMPT = 1 << 29
IS_STOP = 1 << 30


@kernel
def adjust_logits(
    logits: Tensor,
    counts: Tensor,
    biases: Tensor,
    *,
    count_rows: Tensor,
    bias_rows: Tensor,
    penalties: Tensor,
    bars_stops: Tensor,
    drafted: Tensor | None = None,
) -> Tensor:
    """float32 [rows, vocabulary]. Each row of logits names its rows of `counts` and `biases`; -1 is none.

    `penalties` is [rows, repetition | presence | frequency]. The first acts on tokens in the prompt or the output, and
    the others on those in the output. `drafted` [rows, any] lists more tokens of the output, padded with -1.
    Where `bars_stops` is set, stop tokens cannot be drawn.
    """
    scores = logits.float()
    is_penalised = bool((penalties != penalties.new_tensor([1.0, 0.0, 0.0])).any())
    if is_penalised or bars_stops.any():  # biases alone need a tenth of these passes over the vocabulary
        flags = counts[count_rows] * (count_rows >= 0)[:, None]
        num_output = flags & (IN_PROMPT - 1)
        if drafted is not None:
            num_output.scatter_add_(1, drafted.clamp(min=0).long(), (drafted >= 0).int())
        repetition, presence, frequency = penalties.split(1, 1)
        repetition = torch.where((num_output > 0) | (flags & IN_PROMPT > 0), repetition.clamp(min=1e-30), 1.0)
        scores = torch.where(scores > 0, scores / repetition, scores * repetition)
        scores -= presence * (num_output > 0) + frequency * num_output
        scores.masked_fill_(bars_stops[:, None] & (flags & IS_STOP > 0), -torch.inf)
    return scores + torch.where(bias_rows[:, None] >= 0, biases[bias_rows], 0.0)


@kernel
def draw_tokens(logits: Tensor, settings: Tensor, uniforms: Tensor) -> Tensor:
    """Inverts each row's distribution, in the vocabulary's order, at its number from [0, 1).

    `settings` is float32 [rows, temperature | top_k | top_p | min_p]. A temperature of 0 takes the likeliest token, and
    a top_k of 0 is off. top_p is a share of what top_k leaves. Tokens that tie with the last one kept are kept too.
    """
    vocab = logits.shape[1]
    temperature, top_k, top_p, min_p = settings.split(1, 1)
    weights = ((logits.float() - logits.amax(-1, keepdim=True)) / temperature.clamp(min=1e-6)).exp()  # at most 1
    is_dropped = weights < min_p
    is_cut = (top_p < 1) | (top_k > 0)
    if is_cut.any():
        ordered, order = logits.sort(descending=True)
        sums = weights.gather(1, order).cumsum(-1)
        kth = torch.where(top_k > 0, top_k, vocab).long() - 1
        mass = (sums * (ordered >= ordered.gather(1, kth))).amax(-1, keepdim=True)
        last = torch.searchsorted(sums, top_p * mass).minimum(kth)
        is_dropped |= is_cut & (logits < ordered.gather(1, last))
    weights = weights.masked_fill(is_dropped, 0)
    sums = weights.cumsum(-1)
    tokens = torch.searchsorted(sums, uniforms[:, None] * sums[:, -1:], right=True).clamp(max=vocab - 1)
    # A parallel sum can round upwards on a token that has no weight.
    is_drawn = (weights.gather(1, tokens) > 0) & (temperature > 0)
    return torch.where(is_drawn, tokens, logits.argmax(-1, keepdim=True))[:, 0]
