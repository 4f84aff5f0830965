"""Guesses each request's next tokens with a draft model, and checks them a step later, all on the device.

A guess is right if it equals the token sampled at its position. The sampler's random number depends on the position
alone, so the output is what it would have been without guesses, greedy or not.

The draft runs on every row of a step before the host knows which guesses held. Rows after a wrong guess are rubbish
that nothing attends to, and the next step overwrites them.
"""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from llm_service.engine.running.batches import PageTables, Rows, Run, runs_of
from llm_service.engine.running.graphs import DecodeGraphs
from llm_service.engine.running.transfer import upload
from llm_service.engine.scheduling.step import Step
from llm_service.models.drafts.base import Draft
from modeling.kernels.paged import Sequences

Media = dict[int, tuple[Tensor, Tensor]]  # by how far ahead the draft reads: its rows, and their embeddings


class Speculator:
    def __init__(self, draft: Draft, tables: PageTables, max_step_tokens: int) -> None:
        self.draft, self._tables = draft, tables
        like, num_seats = draft.embedding.rows, tables.padding_seat + 1
        self._device = like.device
        self._width = draft.lookahead + draft.num_guesses  # the most draft rows of a decode
        # Tokens by seat and position, in a ring: known, sampled and guessed.
        self.tape = like.new_zeros(num_seats, max_step_tokens + 2 * self._width, dtype=torch.int32)
        # The step's features, and then for each seat a ring of its latest, for the rows that are redone.
        self._first_kept = max_step_tokens
        self._features = like.new_zeros(max_step_tokens + num_seats * self._width, draft.width)
        self._num_accepted = like.new_zeros(num_seats, dtype=torch.int32)  # by seat
        self._ahead = torch.arange(draft.num_guesses + 1, dtype=torch.int32, device=self._device)
        self._graphs: DecodeGraphs | None = None
        self.media: tuple[list[int], Tensor] | None = None  # the step's placeholders, and the units' rows for them

    def capture(self) -> None:
        def forward(packed: Tensor, size: int) -> Tensor:
            num_rows = size * self._width
            rows, keep_at, bases = packed.split([6 * num_rows + 1, num_rows, size])
            self._guess(Rows(rows, num_rows, num_rows), keep_at, bases, {})
            return packed

        self._graphs = DecodeGraphs(self._tables.padding_seat, lambda size: self._pack([], [], [], size), forward)

    def observe(self, hidden: Tensor, captured: list[Tensor]) -> None:
        self._features[: len(hidden)] = self.draft.features(hidden, captured)

    def verify(self, step: Step, sampled: Tensor) -> Tensor:
        """Records `sampled`, and returns how many guesses were right for each chunk that samples."""
        chunks = [chunk for chunk in step.chunks if chunk.samples]
        counts = [chunk.num_guesses for chunk in chunks]
        firsts = [0, *accumulate(count + 1 for count in counts)][:-1]
        positions = [chunk.start + len(chunk.token_ids) - chunk.num_guesses for chunk in chunks]
        columns = [chunk.seat for chunk in chunks], firsts, counts, positions
        seats, first, count, position = upload(columns, np.int32, self._device)[:, :, None]
        tokens, places = sampled[first + self._ahead.minimum(count)], (position + self._ahead) % self.tape.shape[1]
        is_right = (tokens == self.tape[seats, places]) & (self._ahead < count)
        num_accepted = is_right.cumprod(1).sum(1, dtype=torch.int32)
        self.tape[seats, places], self._num_accepted[seats[:, 0]] = tokens, num_accepted
        return num_accepted

    def propose(self, step: Step) -> None:
        """Extends the draft's cache over the step's chunks, and guesses what follows those that sampled."""
        self._write_known(step)
        runs: list[Run] = []
        keep_at: list[int] = []  # where each row's features are kept
        bases, first_rows, offset = [], [], 0
        for chunk in step.chunks:
            first, stop = chunk.start - chunk.num_redone, chunk.start + len(chunk.token_ids)
            sources = [self._kept(chunk.seat, position) for position in range(first, chunk.start)]
            runs += runs_of(chunk, first, [*sources, *range(offset, offset + len(chunk.token_ids))])
            offset, latest = offset + len(chunk.token_ids), max(first, stop - self._width)
            first_rows.append(len(keep_at))
            keep_at += [self._kept(self._tables.padding_seat, 0)] * (latest - first)
            keep_at += [self._kept(chunk.seat, position) for position in range(latest, stop)]
            if chunk.samples:
                bases.append(len(keep_at) - 1 - chunk.num_guesses)
        if self._graphs and len(bases) == len(step.chunks) and len(runs) == len(keep_at) and not self.media:
            size = self._graphs.fit(len(bases))
            self._graphs.replay(size, self._pack(runs, keep_at, bases, size))
        else:
            numbers = upload([*keep_at, *bases], np.int32, self._device).split([len(keep_at), len(bases)])
            self._guess(self._tables.rows(runs), numbers[0], numbers[1], self._place_media(step, first_rows))
        self.media = None

    def _guess(self, rows: Rows, keep_at: Tensor, bases: Tensor, media: Media) -> None:
        """`bases` are the rows that sampled first. The last accepted row of each is where guessing goes on from."""
        draft, tape, width = self.draft, self.tape, self.tape.shape[1]
        sources, positions, seats = rows.split()[:3]
        self._features[keep_at] = features = self._features[sources]
        batch, wanted = self._tables.batch(rows), bases + self._num_accepted[seats[bases]]
        last_seats, last = seats[wanted], positions[wanted]
        for guess in range(1 if draft.chained and not len(bases) else draft.num_guesses):
            ahead = 1 if draft.chained else guess + 1
            embeddings = draft.embedding.embed(tape[seats, (positions + ahead) % width])
            if guess + 1 in media:
                embeddings[media[ahead][0]] = media[ahead][1]
            output = draft(guess, embeddings, features, batch)[wanted]
            if len(bases):
                tape[last_seats, (last + guess + 2) % width] = draft.choose(output).int()
            if draft.chained and guess + 1 < draft.num_guesses:
                starts = torch.arange(len(bases) + 1, dtype=torch.int32, device=self._device)
                seats, positions, features, wanted = last_seats, last + guess + 1, output, starts[:-1]
                batch = self._tables.batch_at(positions, seats, seats, Sequences(starts, positions + 1, len(bases), 1))

    def _write_known(self, step: Step) -> None:
        width, places, tokens = self.tape.shape[1], list[int](), list[int]()
        for chunk in step.chunks:
            known = [] if chunk.num_guesses else chunk.token_ids + chunk.following
            places += (
                chunk.seat * width + position % width for position in range(chunk.start, chunk.start + len(known))
            )
            tokens += known
        if tokens:
            both = upload([places, tokens], np.int64, self._device)
            self.tape.view(-1)[both[0]] = both[1].int()

    def _place_media(self, step: Step, first_rows: list[int]) -> Media:
        """A row that reads a placeholder in its own chunk gets the unit's row, as the main model did."""
        if not self.media or self.media[1].shape[1] != self.draft.width:
            return {}
        places, embeddings = np.array(self.media[0]), self.media[1]
        offsets = np.cumsum([0, *(len(chunk.token_ids) for chunk in step.chunks)])
        owners = np.searchsorted(offsets, places, side="right") - 1
        within = places - offsets[owners] + np.array([chunk.num_redone for chunk in step.chunks])[owners]
        media = {}
        for ahead in range(1, self.draft.lookahead + 1):
            (used,) = np.nonzero(within >= ahead)
            rows, sources = upload(
                [(np.array(first_rows)[owners] + within - ahead)[used], used], np.int64, self._device
            )
            media[ahead] = rows, embeddings[sources]
        return media

    def _kept(self, seat: int, position: int) -> int:
        return self._first_kept + seat * self._width + position % self._width

    def _pack(self, runs: list[Run], keep_at: list[int], bases: list[int], size: int) -> Tensor:
        num_padding, nowhere = size * self._width - len(runs), self._kept(self._tables.padding_seat, 0)
        last_row = [size * self._width - 1] * (size - len(bases))  # padding, whenever there are too few bases
        numbers = [*self._tables.pack(runs, num_padding), *keep_at, *[nowhere] * num_padding, *bases, *last_row]
        return upload(numbers, np.int32, self._device)
