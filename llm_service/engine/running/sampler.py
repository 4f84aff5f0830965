"""The sampler: chooses the next token of a whole batch at once, from token counts and biases kept on the device."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llm_service.engine.running.memory import zeros
from llm_service.engine.running.speculation import Speculator
from llm_service.engine.running.transfer import stage, upload
from llm_service.engine.scheduling.request import Request, is_penalised
from modeling.kernels.sampling import IN_PROMPT, IS_STOP, adjust_logits, draw_tokens
from protocol.generation import Sampling

_LARGEST = 1e30  # settings are cut to this, so that float32 arithmetic on them stays finite


class Draw(NamedTuple):
    """The token that one row of logits chooses."""

    request: Request
    seat: int
    position: int  # before any shift
    depth: int = 0  # how many of this step's draft tokens come before it


class Sampler:
    def __init__(self, num_seats: int, vocab: int, device: torch.device, speculator: Speculator | None = None) -> None:
        self._shape = num_seats, vocab
        self._device = device
        self._speculator = speculator
        self._owners: dict[int, tuple[int, int]] = {}  # by slot: the request's arrival, and its admission

    @cached_property
    def _counts(self) -> Tensor:
        """How often each token is in the output, with the flags of `adjust_logits`."""
        return zeros(self._shape, torch.int32, self._device)

    @cached_property
    def _biases(self) -> Tensor:
        return zeros(self._shape, torch.float32, self._device)

    def sample(self, logits: Tensor, draws: Sequence[Draw], allowed: Tensor | None = None) -> Tensor:
        """`logits` is left as it is."""
        if any(_needs_tables(draw.request.sampling) for draw in draws):
            logits = self._adjust(logits, draws)
        if allowed is not None:
            logits = logits.masked_fill(~allowed, -torch.inf)
        if not any(draw.request.sampling.temperature for draw in draws):
            return logits.argmax(-1)
        return self._draw(logits, draws)

    def count(self, draws: Sequence[Draw], tokens: Tensor) -> None:
        """Adds the tokens that join the output. Any draft tokens have been verified."""
        counted = [
            (row, draw.seat, draw.depth) for row, draw in enumerate(draws) if is_penalised(draw.request.sampling)
        ]
        if not counted:
            return
        rows, seats, depths = upload(counted, np.int64, self._device).unbind(1)
        joins = depths <= (self._speculator.num_accepted[seats] if self._speculator else 0)
        self._counts.view(-1).index_add_(0, seats * self._shape[1] + tokens[rows], joins.int())

    def _adjust(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        places = []
        penalties = []
        for request, seat, position, depth in draws:
            sampling = request.sampling
            if _needs_tables(sampling):
                self._load(request, seat)
            num_missing = min(request.num_prompt_tokens + sampling.min_tokens - position, 2**30)
            places.append((seat, position, depth, num_missing, _needs_tables(sampling), _has_biases(sampling)))
            penalties.append((sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty))
        seats, positions, depths, num_barred, has_counts, has_biases = upload(places, np.int32, self._device).unbind(1)
        drafted = None
        if speculator := self._speculator:
            shifts = speculator.shifts[seats]
            num_barred = num_barred - shifts
            drafted = speculator.drafted_before(seats, positions + shifts, depths)
        return adjust_logits(
            logits,
            self._counts,
            self._biases,
            count_rows=torch.where(has_counts > 0, seats, -1),
            bias_rows=torch.where(has_biases > 0, seats, -1),
            penalties=upload(np.clip(penalties, -_LARGEST, _LARGEST), np.float32, self._device),
            bars_stops=num_barred > 0,
            drafted=drafted,
        )

    def _load(self, request: Request, seat: int) -> None:
        """Fills a slot's rows at the first draw after an admission, when the host knows all the request's tokens."""
        owner = request.arrival, request.num_admissions
        if self._owners.get(seat) == owner:
            return
        self._owners[seat] = owner
        sampling = request.sampling
        vocab = self._shape[1]
        token_ids = np.array(request.token_ids if is_penalised(sampling) else [], np.int64)
        counts = np.bincount(token_ids[request.num_prompt_tokens :], minlength=vocab).astype(np.int32)
        counts[token_ids[: request.num_prompt_tokens]] |= IN_PROMPT
        counts[[token for token in sampling.stop_token_ids if 0 <= token < vocab]] |= IS_STOP
        self._write_row(self._counts[seat], counts)
        if _has_biases(sampling):
            biases = np.zeros(vocab, np.float32)
            if sampling.allowed_token_ids is not None:
                biases.fill(-np.inf)
                biases[list(sampling.allowed_token_ids)] = 0
            amounts = np.fromiter(sampling.logit_bias.values(), np.float64)
            biases[np.fromiter(sampling.logit_bias, np.int64)] += np.clip(amounts, -_LARGEST, _LARGEST)
            self._write_row(self._biases[seat], biases)

    def _write_row(self, row: Tensor, values: np.ndarray) -> None:
        row.copy_(stage(values, values.dtype, self._device), non_blocking=True)

    def _draw(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        """Each row's random number is made from the seed and the position alone.

        So a request's tokens do not depend on its batch, on preemption, or on which process samples them.
        """
        speculator = self._speculator
        shifts = range(1 + speculator.draft.num_guesses if speculator else 1)
        rows = []
        for draw in draws:
            sampling = draw.request.sampling
            temperature = sampling.temperature and min(max(sampling.temperature, 1e-6), _LARGEST)
            top_k = min(sampling.top_k, logits.shape[1])
            uniforms = (_uniform(sampling.seed, draw.position + shift) for shift in shifts)
            rows.append((temperature, top_k, sampling.top_p, sampling.min_p, draw.seat, *uniforms))
        settings, seats, uniforms = upload(rows, np.float32, self._device).split([4, 1, len(shifts)], 1)
        if speculator:
            uniforms = uniforms.gather(1, speculator.shifts[seats.long()].long())
        return draw_tokens(logits, settings, uniforms[:, 0])


def sample(
    logits: Tensor, requests: Sequence[Request], positions: Sequence[int], allowed: Tensor | None = None
) -> Tensor:
    """Row i chooses the token at `positions[i]` of `requests[i]`, with a sampler that is made for this call."""
    seats = {request: seat for seat, request in enumerate(dict.fromkeys(requests))}
    draws = [Draw(request, seats[request], position) for request, position in zip(requests, positions, strict=True)]
    return Sampler(len(seats), logits.shape[1], logits.device).sample(logits, draws, allowed)


def score(logits: Tensor, tokens: Tensor, num_top: int) -> list[Tensor]:
    """The tokens' logprobs, and the ids and logprobs of the `num_top` likeliest."""
    logprobs = logits.float().log_softmax(-1)
    top = logprobs.topk(min(num_top, logits.shape[1]))
    return [logprobs.gather(1, tokens[:, None])[:, 0], top.indices, top.values]


def _has_biases(sampling: Sampling) -> bool:
    return bool(sampling.logit_bias) or sampling.allowed_token_ids is not None


def _needs_tables(sampling: Sampling) -> bool:
    return is_penalised(sampling) or _has_biases(sampling) or sampling.min_tokens > 0


def _uniform(seed: int, position: int) -> float:
    digest = hashlib.blake2b(f"{seed} {position}".encode(), digest_size=3).digest()
    return int.from_bytes(digest, "little") / 2**24  # exact in float32, and below 1
