"""The speculator for a draft model that drafts a whole block of tokens in one pass."""

import torch
from torch import Tensor

from llm_service.engine.running.batches import Rows
from llm_service.engine.running.speculation import Media, Speculator
from llm_service.models.drafts.dflash import DFlash
from llm_service.models.layers.batch import Batch
from modeling.kernels.paged import Sequences


class BlockSpeculator(Speculator):
    """A block is cached just past the last accepted token, where the next step's features overwrite it."""

    draft: DFlash

    def _draft(
        self, rows: Rows, batch: Batch, keepers: Tensor, bases: Tensor, media: Media, singles: Batch | None
    ) -> None:
        parts = rows.split()
        features = self._features[parts.values]
        self.draft.cache_context(batch.lanes.select(features) if batch.lanes else features, batch)
        if not len(bases):
            return
        last_accepted = bases + self.num_accepted[parts.row_seats[bases]]
        seats = parts.row_seats[last_accepted]
        positions = self._tables.positions(rows)[last_accepted, None] + 1 + self._ahead
        places = positions % self.tape.shape[1]
        embeddings = self.draft.embedding.embed(self.tape[seats, places[:, 0]])
        output = self._run_blocks(embeddings, seats, positions, singles)
        self.tape[seats[:, None], places[:, 1:]] = self.draft.choose(output.flatten(0, 1)).int().view(len(seats), -1)

    def _run_blocks(self, embeddings: Tensor, seats: Tensor, positions: Tensor, singles: Batch | None) -> Tensor:
        if not singles or not (lanes := singles.lanes):
            return self.draft(embeddings, self._block_batch(seats, positions))
        own_seats = torch.where(singles.sequences.lengths > 0, lanes.select(seats), self._tables.padding_seat)
        # A lane with no block is given a row of zeros, which must still count up.
        own_positions = lanes.select(positions)[:, :1] + self._ahead
        output = self.draft(lanes.select(embeddings), self._block_batch(own_seats, own_positions))
        return lanes.gather(output.contiguous())

    def _block_batch(self, seats: Tensor, positions: Tensor) -> Batch:
        count, size = positions.shape
        starts = torch.arange(0, count * size + 1, size, dtype=torch.int32, device=self._device)
        sequences = Sequences(starts, positions[:, -1] + 1, num_single=count, max_new=size, max_short=size)
        row_seats = seats[:, None].expand(count, size).flatten()
        return self._tables.batch_at(positions.flatten(), row_seats, seats, sequences)
