"""Chooses the next token of a whole batch at once."""

import hashlib
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from llm_service.engine.running.transfer import upload
from llm_service.engine.scheduling.request import Request, reads_history
from protocol.generation import Sampling


def sample(
    logits: Tensor, requests: Sequence[Request], positions: Sequence[int], allowed: Tensor | None = None
) -> Tensor:
    """Row i chooses the token at `positions[i]` of `requests[i]`. `logits` is left as it is."""
    logits = _adjust(logits, requests)
    if allowed is not None:
        logits = logits.masked_fill(~allowed, -torch.inf)
    tokens = logits.argmax(-1)
    if rows := [row for row, request in enumerate(requests) if request.sampling.temperature > 0]:
        index = upload(rows, np.int64, logits.device)
        tokens[index] = _draw(logits[index], [requests[row].sampling for row in rows], [positions[row] for row in rows])
    return tokens


def score(logits: Tensor, tokens: Tensor, num_top: int) -> list[Tensor]:
    """The tokens' logprobs, and the ids and logprobs of the `num_top` likeliest."""
    logprobs = logits.float().log_softmax(-1)
    top = logprobs.topk(min(num_top, logits.shape[1]))
    return [logprobs.gather(1, tokens[:, None])[:, 0], top.indices, top.values]


def _adjust(logits: Tensor, requests: Sequence[Request]) -> Tensor:
    """Applies penalties and biases, which touch few tokens, as one sparse update."""
    places: list[int] = []
    changes: list[tuple[float, float]] = []  # the repetition penalty, then what to add
    for row, request in enumerate(requests):
        sampling = request.sampling
        if not (sampling.logit_bias or reads_history(sampling)):
            continue
        added = dict(sampling.logit_bias)
        if sampling.presence_penalty or sampling.frequency_penalty:
            for token, count in Counter(request.token_ids[request.num_prompt_tokens :]).items():
                added[token] = added.get(token, 0) - sampling.presence_penalty - sampling.frequency_penalty * count
        seen = set(request.token_ids) if sampling.repetition_penalty != 1 else set()
        for token in seen | added.keys():
            places.append(row * logits.shape[1] + token)
            changes.append((sampling.repetition_penalty if token in seen else 1.0, added.get(token, 0.0)))
    if not places:
        return logits
    adjusted = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    index = upload(places, np.int64, logits.device)
    penalty, shift = upload(np.clip(changes, -1e30, 1e30), np.float32, logits.device).unbind(1)
    values, penalty = adjusted.view(-1)[index], penalty.clamp(min=1e-30)
    adjusted.view(-1)[index] = torch.where(values > 0, values / penalty, values * penalty) + shift
    return adjusted


def _draw(logits: Tensor, settings: Sequence[Sampling], positions: Sequence[int]) -> Tensor:
    """Inverts each row's distribution at one uniform number, made from the seed and the position alone.

    So a request's tokens do not depend on its batch, on preemption, or on which process samples them.
    """
    vocab = logits.shape[1]
    rows = [
        (max(s.temperature, 1e-6), s.top_p, min(s.top_k or vocab, vocab), s.min_p, _uniform(s.seed, position))
        for s, position in zip(settings, positions, strict=True)
    ]
    temperature, top_p, top_k, min_p, uniform = upload(rows, np.float32, logits.device).split(1, 1)
    weights = ((logits.float() - logits.amax(-1, keepdim=True)) / temperature).exp()  # the likeliest has 1
    least = min_p
    if any(s.top_p < 1 or s.top_k for s in settings):
        ordered = weights.sort(descending=True).values
        total = ordered.cumsum(-1)
        last = top_k.long() - 1
        last = torch.searchsorted(total, top_p * total.gather(1, last)).minimum(last)
        unlimited = (top_p >= 1) & (top_k >= vocab)
        least = ordered.gather(1, last).masked_fill(unlimited, 0).maximum(min_p)
    weights = weights.masked_fill(weights < least, 0)
    total = weights.cumsum(-1)
    tokens = torch.searchsorted(total, uniform * total[:, -1:], right=True).clamp(max=vocab - 1)
    # A parallel sum can round upwards on a token that has no weight.
    return torch.where(weights.gather(1, tokens) > 0, tokens, logits.argmax(-1, keepdim=True))[:, 0]


def _uniform(seed: int, position: int) -> float:
    digest = hashlib.blake2b(f"{seed} {position}".encode(), digest_size=3).digest()
    return int.from_bytes(digest, "little") / 2**24  # exact in float32, and below 1
