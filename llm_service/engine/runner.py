"""Runs steps on one rank. Every tensor of the forward pass lives here."""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from llm_service.engine.cache import CacheShape
from llm_service.engine.graphs import DecodeGraphs
from llm_service.engine.memory import allocate, zeros
from llm_service.engine.step import LAST_SAMPLED, Chunk, StateCopy, Step
from llm_service.engine.transfer import move, upload
from llm_service.models.decoder import Decoder
from llm_service.models.state import Batch, RecurrentState
from llm_service.parallel.ranks import Ranks
from modeling.kernels.paged import Sequences

_SCORED_AT_ONCE = 256  # positions; a whole chunk's logits would take gigabytes


class Runner:
    def __init__(
        self, model: Decoder, ranks: Ranks, shape: CacheShape, cache_dtype: torch.dtype, num_seats: int, max_len: int
    ) -> None:
        self.model, self._ranks, self._shape, self._device = model, ranks, shape, ranks.device
        allocate(model.states, shape, cache_dtype, self._device)
        # One more seat than requests can have: its table stays 0, the page that padding writes to.
        self._padding_seat = num_seats
        table_shape = (len(shape.num_pages) + 1, num_seats + 1, -(-max_len // shape.page_size))
        self._tables = zeros(table_shape, torch.int32, self._device)
        self._last_sampled = torch.zeros(num_seats + 1, dtype=torch.int32, device=self._device)
        self._graphs: DecodeGraphs | None = None
        self.embeddings: dict[bytes, memoryview] = {}  # on rank 0 alone

    def capture(self) -> None:
        self._graphs = DecodeGraphs(
            self._padding_seat,
            lambda size: upload(self._pack([], size), np.int32, self._device),
            lambda packed, size: self._forward(packed, size, size, 1),
        )

    def run(self, step: Step) -> Tensor:
        """The model's last hidden state for each of the step's tokens."""
        self._write_pages(step)
        self._copy_states(step.restores)
        hidden = self._compute(step)
        self._copy_states(step.snapshots)
        return hidden

    def _copy_states(self, copies: list[StateCopy]) -> None:
        for copy in copies:
            for state in self.model.states:
                if isinstance(state, RecurrentState):
                    state.tensors[0][copy.target] = state.tensors[0][copy.source]

    def _compute(self, step: Step) -> Tensor:
        chunks = step.chunks
        counts = [len(chunk.token_ids) for chunk in chunks]
        if self._graphs and sum(counts) == len(chunks) and not step.spans:
            size = self._graphs.fit(len(chunks))
            return self._graphs.replay(size, upload(self._pack(chunks, size - len(chunks)), np.int32, self._device))
        packed = upload(self._pack(chunks), np.int32, self._device)
        longest = max(chunk.start + count for chunk, count in zip(chunks, counts, strict=True))
        return self._forward(packed, len(chunks), counts.count(1), max(counts), longest, step)

    def next_logits(self, step: Step, hidden: Tensor) -> Tensor | None:
        """One row for each chunk that samples."""
        ends = accumulate(len(chunk.token_ids) for chunk in step.chunks)
        rows = [end - 1 for end, chunk in zip(ends, step.chunks, strict=True) if chunk.samples]
        if not rows:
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

    def remember(self, step: Step, token_ids: Tensor | None) -> None:
        """Keeps rank 0's sampled tokens on every rank's device, where the next step finds them as LAST_SAMPLED."""
        seats = upload([chunk.seat for chunk in step.chunks if chunk.samples], np.int64, self._device)
        tokens = torch.empty_like(seats) if token_ids is None else token_ids
        self._last_sampled[seats] = self._ranks.tp.broadcast(tokens).int()

    def _write_pages(self, step: Step) -> None:
        _, num_seats, width = self._tables.shape
        places: list[int] = []
        pages: list[int] = []
        for write in step.page_writes:
            first = (write.pool * num_seats + write.seat) * width + write.first
            places += range(first, first + len(write.pages))
            pages += write.pages
        if pages:
            both = upload([places, pages], np.int64, self._device)
            self._tables.view(-1)[both[0]] = both[1].int()

    def _pack(self, chunks: list[Chunk], num_padding: int = 0) -> list[int]:
        """Everything that `_forward` needs, as one upload."""
        tokens: list[int] = []
        positions: list[int] = []
        token_seats: list[int] = []
        seats, lengths, starts = [], [], [0]
        for chunk in chunks:
            stop = chunk.start + len(chunk.token_ids)
            tokens += chunk.token_ids
            positions += range(chunk.start, stop)
            token_seats += [chunk.seat] * len(chunk.token_ids)
            seats.append(chunk.seat)
            lengths.append(stop)
            starts.append(len(tokens))
        nothing, nowhere = [0] * num_padding, [self._padding_seat] * num_padding
        starts += range(len(tokens) + 1, len(tokens) + 1 + num_padding)
        return [
            *tokens,
            *nothing,
            *positions,
            *nothing,
            *token_seats,
            *nowhere,
            *seats,
            *nowhere,
            *lengths,
            *nothing,
            *starts,
        ]

    def _forward(
        self,
        packed: Tensor,
        num_chunks: int,
        num_single: int,
        max_new: int,
        longest: int | None = None,
        step: Step | None = None,
    ) -> Tensor:
        num_tokens, size = (len(packed) - 1) // 3 - num_chunks, self._shape.page_size
        parts = packed.split([num_tokens] * 3 + [num_chunks] * 2 + [num_chunks + 1])
        tokens, positions, token_seats, seats, lengths, starts = parts
        tokens = torch.where(tokens == LAST_SAMPLED, self._last_sampled.index_select(0, token_seats), tokens)
        slots = self._tables[:-1, token_seats, positions // size] * size + positions % size
        tables = self._tables[:-1, :, : longest and -(-longest // size)].index_select(1, seats)
        windows = self._shape.num_pages
        batch = Batch(
            positions,
            Sequences(starts, lengths, num_single, max_new),
            dict(zip(windows, tables, strict=True)),
            dict(zip(windows, slots.contiguous(), strict=True)),
            self._tables[-1, :, 0].index_select(0, seats),
        )
        x = self.model.embedding.embed(tokens)
        if step and step.spans:
            self._splice(x, step)
        return self.model(x, batch)

    def _splice(self, x: Tensor, step: Step) -> None:
        """Overwrites the placeholders' embeddings with the units' rows. Only this step's rows leave rank 0."""
        places = [place for span in step.spans for place in range(span.start, span.start + span.count)]
        if self._ranks.control.rank == 0:
            width = x.shape[1] * x.element_size()
            pieces = [self.embeddings[span.key][span.offset * width :][: span.count * width] for span in step.spans]
            rows = move(torch.frombuffer(bytearray().join(pieces), dtype=x.dtype), self._device).view(len(places), -1)
        else:
            rows = x.new_empty(len(places), x.shape[1])
        x[upload(places, np.int64, self._device)] = self._ranks.tp.broadcast(rows)
