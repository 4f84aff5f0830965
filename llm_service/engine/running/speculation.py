"""The speculator: drafts each request's next tokens with a draft model, and verifies them a step later, on the device.

A draft token is accepted if it equals the token sampled at its position. The sampler's random number depends on the
position alone, so the output is what it would have been without drafts, greedy or not.

The host plans a step before it knows how many draft tokens the last one accepted. It assumes none, and the device
shifts each chunk by the true number. The draft model runs on every row of a step. Rows after a rejected token are
rubbish that nothing attends to, and the next step overwrites them.
"""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from llm_service.engine.running.batches import PageTables, Rows, Run, runs_of
from llm_service.engine.running.graphs import DecodeGraphs
from llm_service.engine.running.lanes import PaddedSteps
from llm_service.engine.running.transfer import stage, upload
from llm_service.engine.scheduling.step import LAST_SAMPLED, Step
from llm_service.models.drafts.base import Draft, DraftModel
from llm_service.models.layers.batch import Batch
from llm_service.parallel.group import Group
from modeling.kernels.paged import Sequences

Media = dict[int, tuple[Tensor, Tensor]]  # by how far ahead the draft reads: its rows, and their embeddings

_KEPT = -1  # in place of a row of the step: the features that an earlier step left for this position


class Speculator:
    def __init__(self, draft: DraftModel, tables: PageTables, max_step_tokens: int, lanes: Group | None = None) -> None:
        """`lanes` are the ranks of data-parallel attention."""
        self.draft = draft
        self._tables = tables
        self._lanes = lanes
        like = draft.embedding.rows
        num_seats = tables.padding_seat + 1
        self._device = like.device
        self._width = max(1, draft.lookahead) + draft.num_guesses  # the most draft rows of a decode
        # Tokens by slot and position, in a ring: known, sampled and drafted.
        self.tape = like.new_zeros(num_seats, max_step_tokens + 2 * self._width, dtype=torch.int32)
        self.num_accepted = like.new_zeros(num_seats, dtype=torch.int32)  # by slot, in its latest step
        self.shifts = tables.shifts = torch.zeros_like(self.num_accepted)
        # The step's features, and then for each slot a ring of its latest, for the rows that are redone.
        self._first_kept = max_step_tokens
        self._features = like.new_zeros(max_step_tokens + num_seats * self._width, draft.width)
        self._ahead = torch.arange(draft.num_guesses + 1, dtype=torch.int32, device=self._device)
        self._graphs: DecodeGraphs[None] | None = None
        self._padded_steps: PaddedSteps | None = None
        self._padded_singles: PaddedSteps | None = None  # for the passes beyond the last accepted token
        if lanes:
            self._padded_steps = PaddedSteps(tables, lanes, tables.padding_seat, self._width)
        if lanes and draft.margin:
            self._padded_singles = PaddedSteps(tables, lanes, tables.padding_seat, 1)
        self.media: tuple[list[int], Tensor] | None = None  # the step's placeholders, and the units' rows for them

    def capture(self) -> None:
        def padding(size: int) -> Tensor:
            return upload(self._pack([], [], [], size), np.int32, self._device)

        def forward(packed: Tensor, size: int) -> None:
            num_runs = self._num_runs(size)
            num_rows = num_runs * self._width
            singles = None
            if self._padded_singles:
                packed, packed_singles = packed.tensor_split([-len(self._padded_singles.pack([], size))])
                (singles,) = self._padded_singles.unpack(packed_singles, size)[1].batches
            packed_rows, keepers, bases = packed.split([len(packed) - num_rows - num_runs, num_rows, num_runs])
            if self._padded_steps:
                rows, lane_step = self._padded_steps.unpack(packed_rows, size)
                (batch,) = lane_step.batches
            else:
                rows = self._tables.decode_rows(packed_rows, size, self._width)
                batch = self._tables.batch(rows)
            self._draft(rows, batch, keepers, bases, {}, singles)

        most = self._padded_steps.largest if self._padded_steps else self._tables.padding_seat
        self._graphs = DecodeGraphs(most, padding, forward)

    def shift(self, step: Step) -> None:
        """Before the step runs: works out where its chunks really begin."""
        max_shifts = np.zeros(len(self.shifts), np.int32)
        for chunk in step.chunks:
            max_shifts[chunk.seat] = chunk.max_shift
        torch.minimum(self.num_accepted, upload(max_shifts, np.int32, self._device), out=self.shifts)

    def observe(self, hidden: Tensor, captured: list[Tensor]) -> None:
        self._features[: len(hidden)] = self.draft.features(hidden, captured)

    def verify(self, step: Step, sampled: Tensor) -> Tensor:
        """Records `sampled`, and returns the number of accepted draft tokens for each chunk that samples."""
        chunks = [chunk for chunk in step.chunks if chunk.samples]
        columns = [
            [chunk.seat for chunk in chunks],
            list(accumulate((1 + chunk.num_guesses for chunk in chunks[:-1]), initial=0)),
            [chunk.num_guesses for chunk in chunks],
            [chunk.start + len(chunk.token_ids) - chunk.num_guesses for chunk in chunks],
        ]
        seats, first_row, num_drafted, first_position = upload(columns, np.int32, self._device)[:, :, None]
        tokens = sampled[first_row + self._ahead.minimum(num_drafted)]
        places = (first_position + self.shifts[seats] + self._ahead) % self.tape.shape[1]
        is_right = self.agree(tokens, self.tape[seats, places]) & (self._ahead < num_drafted)
        num_accepted = is_right.cumprod(1).sum(1, dtype=torch.int32)
        self.tape[seats, places] = tokens
        self.num_accepted[seats[:, 0]] = num_accepted
        return num_accepted

    def drafted_before(self, seats: Tensor, positions: Tensor, depths: Tensor) -> Tensor:
        """[rows, draft tokens a step]: the `depths` tokens just before each position, padded with -1."""
        back = self._ahead[1:]
        tokens = self.tape[seats[:, None], (positions[:, None] - back) % self.tape.shape[1]]
        return torch.where(back <= depths[:, None], tokens, -1)

    def agree(self, sampled: Tensor, drafted: Tensor) -> Tensor:
        """The rule of acceptance."""
        return sampled == drafted

    def propose(self, step: Step) -> None:
        """Extends the draft's cache over the step's chunks, and drafts what follows those that sampled."""
        self._write_known(step)
        runs: list[Run] = []
        keepers: list[int] = []  # for each row, the slot in whose ring its features are kept
        bases: list[int] = []
        first_rows: list[int] = []
        offset = 0
        for chunk in step.chunks:
            sources = [_KEPT] * chunk.num_redone + list(range(offset, offset + len(chunk.token_ids)))
            runs += runs_of(chunk, chunk.start - chunk.num_redone, sources)
            offset += len(chunk.token_ids)
            first_rows.append(len(keepers))
            num_kept = min(len(sources), self._width)
            keepers += [self._tables.padding_seat] * (len(sources) - num_kept) + [chunk.seat] * num_kept
            if chunk.samples:
                bases.append(len(keepers) - 1 - chunk.num_guesses)
        is_decode = len(bases) == len(runs) and all(run.is_short for run in runs) and not self.media
        if self._graphs and is_decode and (not self._padded_steps or self._padded_steps.holds(runs)):
            size = self._graphs.fit(self._padded_steps.size_needed(runs) if self._padded_steps else len(runs))
            self._graphs.replay(size, stage(self._pack(runs, keepers, bases, size), np.int32, self._device))
        else:
            rows = self._tables.rows(runs)
            batch = self._tables.lane_batch(runs, self._lanes) if self._lanes else self._tables.batch(rows)
            numbers = upload(keepers + bases, np.int32, self._device)
            media = self._place_media(step, first_rows)
            singles = None
            if self._lanes and self.draft.margin:
                sampling = [run for run, chunk in zip(runs, step.chunks, strict=True) if chunk.samples]
                singles = self._tables.lane_batch(_one_row_each(sampling), self._lanes)
            self._draft(rows, batch, numbers[: len(keepers)], numbers[len(keepers) :], media, singles)
        self.media = None

    def _draft(
        self, rows: Rows, batch: Batch, keepers: Tensor, bases: Tensor, media: Media, singles: Batch | None
    ) -> None:
        """`bases` are the rows that sampled first. Drafting goes on from the last accepted row of each.

        Under data-parallel attention, `singles` says on which rank each of those is.
        """
        draft = self.draft
        assert isinstance(draft, Draft)
        parts = rows.split()
        seats = parts.row_seats
        positions = self._tables.positions(rows)
        features = self._features[torch.where(parts.values == _KEPT, self._kept(seats, positions), parts.values)]
        self._features[self._kept(keepers, positions)] = features

        wanted = bases + self.num_accepted[seats[bases]]
        last_seats = seats[wanted]
        last_positions = positions[wanted]
        rotary_offsets = None if rows.rotary_offsets is None else rows.rotary_offsets[wanted]
        num_passes = 1 if draft.chained and not len(bases) else draft.num_guesses
        for depth in range(num_passes):
            ahead = 1 if draft.chained else depth + 1
            embeddings = draft.embedding.embed(self.tape[seats, (positions + ahead) % self.tape.shape[1]])
            if depth + 1 in media:
                media_rows, media_embeddings = media[ahead]
                embeddings[media_rows] = media_embeddings
            output = _run_draft(draft, depth, embeddings, features, batch)[wanted]
            if len(bases):
                places = (last_positions + depth + 2) % self.tape.shape[1]
                self.tape[last_seats, places] = draft.choose(output).int()
            if draft.chained and depth + 1 < num_passes:  # it goes on from its own output, with one row a request
                seats = last_seats
                positions = last_positions + depth + 1
                features = output
                wanted = torch.arange(len(bases), device=self._device)
                batch = self._chained_batch(seats, positions, rotary_offsets, singles)

    def _chained_batch(
        self, seats: Tensor, positions: Tensor, rotary_offsets: Tensor | None, singles: Batch | None
    ) -> Batch:
        lanes = singles.lanes if singles else None
        if singles and lanes:
            seats = torch.where(singles.sequences.lengths > 0, lanes.select(seats), self._tables.padding_seat)
            positions = lanes.select(positions)
            rotary_offsets = None if rotary_offsets is None else lanes.select(rotary_offsets)
        starts = torch.arange(len(seats) + 1, dtype=torch.int32, device=self._device)
        sequences = Sequences(starts, positions + 1, num_single=len(seats), max_new=1)
        batch = self._tables.batch_at(positions, seats, seats, sequences, rotary_offsets=rotary_offsets)
        batch.lanes = lanes
        return batch

    def _write_known(self, step: Step) -> None:
        width = self.tape.shape[1]
        places: list[int] = []
        tokens: list[int] = []
        for chunk in step.chunks:
            if chunk.token_ids[-1] == LAST_SAMPLED:  # `verify` has written its token
                continue
            known = chunk.token_ids + chunk.following
            places += (chunk.seat * width + (chunk.start + index) % width for index in range(len(known)))
            tokens += known
        if tokens:
            both = upload([places, tokens], np.int64, self._device)
            self.tape.view(-1)[both[0]] = both[1].int()

    def _place_media(self, step: Step, first_rows: list[int]) -> Media:
        """A row that reads a placeholder in its own chunk gets the unit's row, as the main model did."""
        if not self.media or self.media[1].shape[1] != self.draft.width:
            return {}
        places = np.array(self.media[0])
        embeddings = self.media[1]
        offsets = np.cumsum([0, *(len(chunk.token_ids) for chunk in step.chunks)])
        owners = np.searchsorted(offsets, places, side="right") - 1
        within = places - offsets[owners] + np.array([chunk.num_redone for chunk in step.chunks])[owners]
        media = {}
        for ahead in range(1, self.draft.lookahead + 1):
            (used,) = np.nonzero(within >= ahead)
            readers = np.array(first_rows)[owners] + within - ahead
            rows, sources = upload([readers[used], used], np.int64, self._device)
            media[ahead] = rows, embeddings[sources]
        return media

    def _kept(self, seats: Tensor, positions: Tensor) -> Tensor:
        return self._first_kept + seats * self._width + positions % self._width

    def _num_runs(self, size: int) -> int:
        """In the graph of that size, padding included."""
        return self._padded_steps.num_runs(size) if self._padded_steps else size

    def _pack(self, runs: list[Run], keepers: list[int], bases: list[int], size: int) -> list[int]:
        num_rows = self._num_runs(size) * self._width
        num_padding = self._num_runs(size) - len(runs)
        steps = self._padded_steps
        packed = steps.pack(runs, size) if steps else self._tables.pack(runs, num_padding, num_rows)
        packed += keepers + [self._tables.padding_seat] * (num_rows - len(keepers))
        packed += bases + [len(keepers)] * num_padding  # the first row of padding
        if self._padded_singles:
            packed += self._padded_singles.pack(_one_row_each(runs), size)
        return packed


def _run_draft(draft: Draft, depth: int, embeddings: Tensor, features: Tensor, batch: Batch) -> Tensor:
    lanes = batch.lanes
    if lanes is None:
        return draft(depth, embeddings, features, batch)
    return lanes.gather(draft(depth, lanes.select(embeddings), lanes.select(features), batch))


def _one_row_each(runs: list[Run]) -> list[Run]:
    return [Run(run.seat, start=0, values=[0], lane=run.lane) for run in runs]
