"""Runs steps on one rank. Every tensor of the forward pass lives here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from llm_service.engine.running.batches import PageTables, Rows, runs_of
from llm_service.engine.running.graphs import DecodeGraphs
from llm_service.engine.running.memory import allocate
from llm_service.engine.running.pages import PageStore
from llm_service.engine.running.speculation import Speculator
from llm_service.engine.running.transfer import upload, upload_bytes
from llm_service.engine.scheduling.cache import CacheShape
from llm_service.engine.scheduling.step import LAST_SAMPLED, Step
from llm_service.models.decoder import Decoder
from llm_service.models.drafts.base import Draft
from llm_service.models.layers.feed_forward import Experts
from llm_service.parallel.lanes import Lanes
from llm_service.parallel.ranks import Ranks

_SCORED_AT_ONCE = 256  # positions; a whole chunk's logits would take gigabytes


@dataclass(frozen=True)
class Limits:
    num_seats: int
    max_len: int
    max_step_tokens: int


class Runner:
    def __init__(
        self, model: Decoder, draft: Draft | None, ranks: Ranks, shape: CacheShape, dtype: torch.dtype, limits: Limits
    ) -> None:
        """`dtype` is the cache's."""
        self.model, self._ranks, self._device = model, ranks, ranks.device
        states = [*model.states, *(draft.states if draft else ())]
        allocate(states, shape, dtype, self._device)
        self.pages = PageStore(states, shape, ranks)
        self._tables = PageTables(shape, limits.num_seats, limits.max_len, self._device)
        self.speculator = Speculator(draft, self._tables, limits.max_step_tokens) if draft else None
        # By seat and position: what LAST_SAMPLED stands for.
        self._tape = torch.zeros(limits.num_seats + 1, 1, dtype=torch.int32, device=self._device)
        self._tape = self.speculator.tape if self.speculator else self._tape
        self._max_singles = min(limits.num_seats * (1 + (draft.num_guesses if draft else 0)), limits.max_step_tokens)
        self._graphs: DecodeGraphs | None = None
        self._experts = [block.feed_forward for block in model.blocks if isinstance(block.feed_forward, Experts)]
        self._expert_tokens = torch.zeros(model.sizes.num_experts, dtype=torch.int64, device=self._device)
        self._inflow = self._new_stream(limits.max_step_tokens if ranks.stage.rank else 0).zero_()
        self.embeddings: dict[bytes, memoryview] = {}  # on rank 0 alone

    def capture(self) -> None:
        self._graphs = DecodeGraphs(
            self._max_singles,
            lambda size: upload(self._tables.pack([], size), np.int32, self._device),
            lambda packed, size: self._forward(Rows(packed, size, size)),
        )
        if self.speculator:
            self.speculator.capture()

    def run(self, step: Step, imported: Sequence[memoryview] = ()) -> Tensor | None:
        """What this stage makes of each of the step's tokens. A pipeline passes it on."""
        self._tables.write(step.page_writes)
        self.pages.write(step.imports, imported)
        self.pages.copy_states(step.restores)
        hidden = self._compute(step) if step.chunks else None
        self.pages.copy_states(step.snapshots)
        return hidden

    def collect(self, step: Step) -> Tensor:
        """In the first stage of a pipeline: the last stage's output, of which only the rows that give logits count."""
        hidden, rows = self._new_stream(sum(len(chunk.token_ids) for chunk in step.chunks)), self._wanted_rows(step)
        return hidden.index_copy_(0, rows, self._receive(self._new_stream(len(rows))))

    def next_logits(self, step: Step, hidden: Tensor) -> Tensor | None:
        """One row for each chunk that samples, and one more for each of its guesses."""
        if not (rows := _sampling_rows(step)):
            return None
        leading = rows[-1] == len(rows) - 1
        return self.model.head.logits(hidden[: len(rows)] if leading else hidden[upload(rows, np.int64, self._device)])

    def prompt_logits(self, step: Step, hidden: Tensor) -> Iterator[tuple[int, int, Tensor]]:
        """(chunk index, first position, logits) for the positions to be scored."""
        offset = 0
        for index, chunk in enumerate(step.chunks):
            for first in range(0, chunk.num_scored, _SCORED_AT_ONCE):
                rows = hidden[offset + first : offset + min(first + _SCORED_AT_ONCE, chunk.num_scored)]
                yield index, chunk.start + first, self.model.head.logits(rows)
            offset += len(chunk.token_ids)

    def remember(self, step: Step, token_ids: Tensor | None) -> Tensor | None:
        """Keeps rank 0's sampled tokens on every rank's device. Returns how many guesses of each chunk were right."""
        if self._ranks.stage.size > 1:
            return None
        if token_ids is None:
            token_ids = torch.empty(len(_sampling_rows(step)), dtype=torch.int64, device=self._device)
        tokens = self._ranks.tp.broadcast(token_ids).int()
        if self.speculator:
            return self.speculator.verify(step, tokens)
        self._tape[upload([chunk.seat for chunk in step.chunks if chunk.samples], np.int64, self._device), 0] = tokens
        return None

    def count_expert_tokens(self) -> Tensor:
        """This rank's term of the sum over all stages."""
        return self._expert_tokens * (self._ranks.tp.rank == 0)

    def _compute(self, step: Step) -> Tensor:
        runs = [run for chunk in step.chunks for run in runs_of(chunk, chunk.start, chunk.token_ids)]
        num_tokens, ranks = sum(len(run.values) for run in runs), self._ranks
        if ranks.stage.rank:
            self._receive(self._inflow[:num_tokens])
        if self._graphs and num_tokens == len(runs) and not step.spans:
            size = self._graphs.fit(num_tokens)
            packed = upload(self._tables.pack(runs, size - num_tokens), np.int32, self._device)
            hidden = self._graphs.replay(size, packed)[:num_tokens]
        else:
            hidden = self._forward(self._tables.rows(runs), step)
        if ranks.stage.size > 1:
            ranks.outflow.post(hidden[self._wanted_rows(step)] if self.model.is_last else hidden.clone())
        return hidden

    def _forward(self, rows: Rows, step: Step | None = None) -> Tensor:
        tokens, positions, seats = rows.split()[:3]
        if self._ranks.stage.rank:
            x = self._inflow[: len(tokens)]
        else:
            width = self._tape.shape[1]
            kept = self._tape[seats, positions % width] if width > 1 else self._tape[:, 0].index_select(0, seats)
            x = self.model.embedding.embed(torch.where(tokens == LAST_SAMPLED, kept, tokens))
            if step and step.spans:
                self._splice(x, step)
        if step and self._ranks.dp_attention:
            hidden = self._forward_lane(x, step)
        else:
            batch = self._tables.batch(rows)
            hidden = self.model(x, batch)
            if self.speculator:
                self.speculator.observe(hidden, batch.captured)
        if self._experts:
            chosen = torch.cat([layer.chosen for layer in self._experts], 1).long()
            is_live = (seats != self._tables.padding_seat).long()[:, None].expand_as(chosen)
            self._expert_tokens.scatter_add_(
                0, chosen.flatten().clamp_(0, len(self._expert_tokens) - 1), is_live.flatten()
            )
        return hidden

    def _forward_lane(self, x: Tensor, step: Step) -> Tensor:
        own = [chunk for chunk in step.chunks if chunk.lane == self._ranks.lane]
        runs = [run for chunk in own for run in runs_of(chunk, chunk.start, chunk.token_ids)]
        batch, counts = self._tables.batch(self._tables.rows(runs)), [0] * self._ranks.tp.size
        for chunk in step.chunks:
            counts[chunk.lane] += len(chunk.token_ids)
        batch.lanes = lanes = Lanes(self._ranks.tp, counts)
        return lanes.gather(self.model(lanes.select(x), batch))

    def _splice(self, x: Tensor, step: Step) -> None:
        """Overwrites the placeholders' embeddings with the units' rows. Only this step's rows leave rank 0."""
        places = [place for span in step.spans for place in range(span.start, span.start + span.count)]
        if self._ranks.control.rank == 0:
            width = x.shape[1] * x.element_size()
            pieces = [self.embeddings[span.key][span.offset * width :][: span.count * width] for span in step.spans]
            rows = upload_bytes(pieces, self._device).view(x.dtype).view(len(places), -1)
        else:
            rows = x.new_empty(len(places), x.shape[1])
        x[upload(places, np.int64, self._device)] = self._ranks.tp.broadcast(rows)
        if self.speculator:
            self.speculator.media = places, rows

    def _wanted_rows(self, step: Step) -> Tensor:
        """The scored rows and each chunk's last, so that even a step that samples nothing is seen to end."""
        rows, offset = [], 0
        for chunk in step.chunks:
            count = len(chunk.token_ids)
            rows += [*range(offset, offset + min(chunk.num_scored, count - 1)), offset + count - 1]
            offset += count
        return upload(rows, np.int64, self._device)

    def _new_stream(self, num_rows: int) -> Tensor:
        return self.model.blocks[0].first_norm.weight.new_empty(num_rows, self.model.sizes.hidden)

    def _receive(self, x: Tensor) -> Tensor:
        return self._ranks.inflow.broadcast(x, source=1 - self._ranks.inflow.rank)


def _sampling_rows(step: Step) -> list[int]:
    ends = accumulate(len(chunk.token_ids) for chunk in step.chunks)
    sampling = ((end, chunk) for end, chunk in zip(ends, step.chunks, strict=True) if chunk.samples)
    return [row for end, chunk in sampling for row in range(end - 1 - chunk.num_guesses, end)]
