"""The model runner: runs steps on one rank. Every tensor of the forward pass lives here."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llm_service.engine.running.batches import PageTables, Rows, Run, count_rows, runs_of
from llm_service.engine.running.block_speculation import BlockSpeculator
from llm_service.engine.running.graphs import DecodeGraphs
from llm_service.engine.running.lanes import LaneStep, PaddedSteps, eager_step
from llm_service.engine.running.memory import allocate
from llm_service.engine.running.pages import PageStore
from llm_service.engine.running.piecewise import PiecewiseGraphs
from llm_service.engine.running.speculation import Speculator
from llm_service.engine.running.splicing import splice_units
from llm_service.engine.running.transfer import stage, upload
from llm_service.engine.scheduling.cache import CacheShape
from llm_service.engine.scheduling.step import LAST_SAMPLED, Step
from llm_service.models.decoder import Decoder
from llm_service.models.drafts.base import DraftModel
from llm_service.models.drafts.dflash import DFlash
from llm_service.models.layers.batch import Batch
from llm_service.parallel.balancer import Balancer
from llm_service.parallel.ranks import Ranks
from modeling.kernels.experts import count_choices

_SCORED_AT_ONCE = 256  # positions; a whole chunk's logits would take gigabytes


@dataclass(frozen=True)
class Limits:
    num_seats: int  # request slots
    max_len: int
    max_step_tokens: int


class _Forward(NamedTuple):
    """What a forward pass leaves, with a row for each token."""

    hidden: Tensor
    captured: list[Tensor]  # for a draft model
    chosen: Tensor | None  # [tokens, layers with experts, top_k]

    def first_rows(self, count: int) -> "_Forward":
        chosen = None if self.chosen is None else self.chosen[:count]
        return _Forward(self.hidden[:count], [stream[:count] for stream in self.captured], chosen)


class Runner:
    def __init__(
        self,
        model: Decoder,
        draft: DraftModel | None,
        ranks: Ranks,
        shape: CacheShape,
        dtype: torch.dtype,
        limits: Limits,
    ) -> None:
        """`dtype` is the cache's."""
        self.model = model
        self.run_layers: Callable[[Tensor, Batch], Tensor] = model  # a CPU may put a replay in its place
        self.limits = limits
        self.embeddings: dict[bytes, memoryview] = {}  # on rank 0 alone
        self.chosen: Tensor | None = None  # the latest step's experts: [tokens, layers with experts, top_k]
        self._ranks = ranks
        self._device = device = ranks.device

        states = [*model.states, *(draft.states if draft else ())]
        allocate(states, shape, dtype, device)
        self.pages = PageStore(states, shape, ranks)
        self._tables = PageTables(shape, limits.num_seats, limits.max_len, device, model.num_rotary_axes)
        self.speculator: Speculator | None = None
        # By slot and position: what LAST_SAMPLED stands for.
        self._tape = torch.zeros(limits.num_seats + 1, 1, dtype=torch.int32, device=device)
        if draft:
            lanes = ranks.tp if ranks.dp_attention else None
            kind = BlockSpeculator if isinstance(draft, DFlash) else Speculator
            self.speculator = kind(draft, self._tables, limits.max_step_tokens, lanes)
            self._tape = self.speculator.tape

        self._decode_graphs: dict[int, DecodeGraphs[_Forward]] = {}  # by the rows for each request
        self._padded_steps: dict[int, PaddedSteps] = {}  # the same, under data-parallel attention
        self._piecewise_graphs: PiecewiseGraphs[_Forward] | None = None
        self._experts = model.expert_layers
        self._expert_tokens = torch.zeros(len(self._experts), model.sizes.num_experts, dtype=torch.int64, device=device)
        self._balancer: Balancer | None = None
        if self._experts and (eplb := ranks.layout.eplb):
            self._balancer = Balancer(self._experts, self._expert_tokens, ranks.tp, eplb)
        self._inflow = self._new_stream(limits.max_step_tokens if ranks.stage.rank else 0).zero_()

    def capture(self) -> None:
        widths = [1]
        if self.speculator:
            self.speculator.capture()
            widths.append(1 + self.speculator.draft.num_guesses)
        capture = self._capture_lanes if self._ranks.dp_attention else self._capture_decode
        for width in widths:
            if most := min(self.limits.num_seats, self.limits.max_step_tokens // width):
                self._decode_graphs[width] = capture(most, width)
        if not self._ranks.dp_attention:  # one rank's prefill would make all send as much padding
            self._piecewise_graphs = PiecewiseGraphs(
                self.limits.max_step_tokens, self._tables, self._padding_step, self._embed, self._forward_and_count
            )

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
        hidden = self._new_stream(sum(len(chunk.token_ids) for chunk in step.chunks))
        rows = self._wanted_rows(step)
        return hidden.index_copy_(0, rows, self._ranks.receive(self._new_stream(len(rows))))

    def next_logits(self, step: Step, hidden: Tensor) -> Tensor | None:
        """One row for each chunk that samples, and one more for each of its draft tokens."""
        rows = _sampling_rows(step)
        if not rows:
            return None
        if rows[-1] == len(rows) - 1:  # they are the first rows, as in every decode step
            return self.model.head.logits(hidden[: len(rows)])
        return self.model.head.logits(hidden[upload(rows, np.int64, self._device)])

    def prompt_logits(self, step: Step, hidden: Tensor) -> Iterator[tuple[int, int, Tensor]]:
        """(chunk index, first position, logits) for the positions to be scored."""
        offset = 0
        for index, chunk in enumerate(step.chunks):
            for first in range(0, chunk.num_scored, _SCORED_AT_ONCE):
                stop = min(first + _SCORED_AT_ONCE, chunk.num_scored)
                yield index, chunk.start + first, self.model.head.logits(hidden[offset + first : offset + stop])
            offset += len(chunk.token_ids)

    def remember(self, step: Step, token_ids: Tensor | None) -> Tensor | None:
        """Keeps rank 0's sampled tokens on every rank's device. Returns what `Speculator.verify` does."""
        if self._ranks.stage.size > 1:
            return None
        if token_ids is None:
            token_ids = torch.empty(len(_sampling_rows(step)), dtype=torch.int64, device=self._device)
        tokens = self._ranks.tp.broadcast(token_ids).int()
        if self.speculator:
            return self.speculator.verify(step, tokens)
        seats = upload([chunk.seat for chunk in step.chunks if chunk.samples], np.int64, self._device)
        self._tape[seats, 0] = tokens
        return None

    def count_expert_tokens(self) -> Tensor:
        """This rank's term of the sum over all stages."""
        return self._expert_tokens.sum(0) * (self._ranks.tp.rank == 0)

    def _compute(self, step: Step) -> Tensor:
        runs = [run for chunk in step.chunks for run in runs_of(chunk, chunk.start, chunk.token_ids)]
        num_tokens = count_rows(runs)
        if self.speculator:
            self.speculator.shift(step)
        forward = self._replay_decode(runs, step) or self._replay_mixed(runs, step) or self._run_mixed(runs, step)
        hidden, captured, self.chosen = forward.first_rows(num_tokens)
        if self.speculator:
            self.speculator.observe(hidden, captured)
        if self._ranks.stage.size > 1:
            self._ranks.pass_on(hidden[self._wanted_rows(step)] if self.model.is_last else hidden.clone())
        if self._balancer:
            self._balancer.after_step()
        return hidden

    def _capture_decode(self, most: int, width: int) -> DecodeGraphs[_Forward]:
        def padding(size: int) -> Tensor:
            return upload(self._tables.pack_array([], size, size * width), np.int32, self._device)

        def forward(packed: Tensor, size: int) -> _Forward:
            rows = self._tables.decode_rows(packed, size, width)
            return self._forward_and_count(self._embed(rows), self._tables.batch(rows), rows)

        return DecodeGraphs(most, padding, forward)

    def _capture_lanes(self, most: int, width: int) -> DecodeGraphs[_Forward]:
        layout = self._ranks.layout
        halved_from = layout.dbo_decode_token_threshold if layout.enable_dbo else None
        steps = self._padded_steps[width] = PaddedSteps(self._tables, self._ranks.tp, most, width, halved_from)

        def forward(packed: Tensor, size: int) -> _Forward:
            rows, lane_step = steps.unpack(packed, size)
            result = self._forward_lanes(lane_step, self._embed(rows))
            self._count_experts(result, rows)
            return result

        return DecodeGraphs(steps.largest, lambda size: upload(steps.pack([], size), np.int32, self._device), forward)

    def _replay_decode(self, runs: list[Run], step: Step) -> _Forward | None:
        """None if no graph holds this step."""
        if not self._decode_graphs or step.spans or not all(run.is_short for run in runs):
            return None
        width = max(self._decode_graphs) if any(chunk.num_guesses for chunk in step.chunks) else 1
        if len(runs) * width > self.limits.max_step_tokens or any(len(run.values) > width for run in runs):
            return None
        graphs = self._decode_graphs[width]
        steps = self._padded_steps.get(width)
        if steps and not steps.holds(runs):
            return None
        self._receive_stream(self._inflow[: count_rows(runs)])
        packed: list[int] | np.ndarray
        if steps:
            size = graphs.fit(steps.size_needed(runs))
            packed = steps.pack(runs, size)
        else:
            size = graphs.fit(len(runs))
            packed = self._tables.pack_array(runs, num_padding=size - len(runs), num_rows=size * width)
        return graphs.replay(size, stage(packed, np.int32, self._device))

    def _replay_mixed(self, runs: list[Run], step: Step) -> _Forward | None:
        """None if no graph holds this step."""
        graphs = self._piecewise_graphs
        if not graphs or count_rows(runs) > graphs.most:
            return None
        deepstack = self._complete_stream(graphs.begin(runs), step)
        return graphs.finish(runs, deepstack)

    def _run_mixed(self, runs: list[Run], step: Step) -> _Forward:
        rows = self._tables.rows(runs)
        stream = self._embed(rows)
        deepstack = self._complete_stream(stream, step)
        if self._ranks.dp_attention:
            lane_step = eager_step(runs, self._tables, self._ranks.tp, self._ranks.layout)
            forward = self._forward_lanes(lane_step, stream, deepstack)
            self._count_experts(forward, rows)
            return forward
        batch = self._tables.batch(rows)
        batch.deepstack = deepstack
        return self._forward_and_count(stream, batch, rows)

    def _forward_and_count(self, stream: Tensor, batch: Batch, rows: Rows) -> _Forward:
        forward = self._forward(stream, batch)
        self._count_experts(forward, rows)
        return forward

    def _forward(self, stream: Tensor, batch: Batch) -> _Forward:
        hidden = self.run_layers(stream, batch)
        chosen = torch.stack([layer.chosen for layer in self._experts], 1) if self._experts else None
        return _Forward(hidden, batch.captured, chosen)

    def _forward_lanes(self, step: LaneStep, stream: Tensor, deepstack: Tensor | None = None) -> _Forward:
        inputs = [stream] if deepstack is None else [stream, deepstack]
        hidden, *captured = step.run(self._forward_lane, *inputs)
        chosen = captured.pop() if self._experts else None
        return _Forward(hidden, captured, chosen)

    def _forward_lane(self, batch: Batch, stream: Tensor, deepstack: Tensor | None = None) -> list[Tensor]:
        """The fields of a `_Forward`, in one list."""
        lanes = batch.lanes
        assert lanes is not None
        batch.deepstack = None if deepstack is None else lanes.select(deepstack)
        hidden = self.model(lanes.select(stream), batch)
        outputs = [lanes.gather(own) for own in (hidden, *batch.captured)]
        return [*outputs, self.model.shard.dispatcher.choices(lanes)] if self._experts else outputs

    def _padding_step(self, size: int) -> tuple[Tensor, Batch]:
        run = Run(self._tables.padding_seat, start=0, values=[0] * min(size, self.limits.max_len))
        runs = [run] * (size // len(run.values))
        if num_left := size % len(run.values):
            runs.insert(0, run._replace(values=[0] * num_left))
        stream = self._new_stream(size).zero_()
        batch = self._tables.batch(self._tables.rows(runs))
        if levels := self.model.num_deepstack_levels:
            batch.deepstack = stream.new_zeros(size, levels, stream.shape[1])
        return stream, batch

    def _embed(self, rows: Rows) -> Tensor:
        """The stream that enters this stage."""
        if self._ranks.stage.rank:
            return self._inflow[: rows.num_rows]
        parts = rows.split()
        if self.speculator:
            kept = self._tape[parts.row_seats, self._tables.positions(rows) % self._tape.shape[1]]
        else:
            kept = self._tape[:, 0].index_select(0, parts.row_seats)
        return self.model.embedding.embed(torch.where(parts.values == LAST_SAMPLED, kept, parts.values))

    def _complete_stream(self, stream: Tensor, step: Step) -> Tensor | None:
        """Adds the units' rows, or the stream of the stage before. Returns any DeepStack rows."""
        deepstack = self._splice(stream, step) if step.spans else None
        self._receive_stream(stream)  # after the units' rows, which the stage before sent first
        return deepstack

    def _receive_stream(self, stream: Tensor) -> None:
        if self._ranks.stage.rank:
            self._ranks.receive(stream)

    def _splice(self, stream: Tensor, step: Step) -> Tensor | None:
        """Returns the step's DeepStack rows, if this stage has a use for them."""
        spliced = splice_units(stream, step.spans, self.embeddings, self.model, self._ranks, self.pages.bus)
        if self.speculator and spliced:
            self.speculator.media = spliced.places, spliced.embeddings
        return spliced.deepstack if spliced else None

    def _count_experts(self, forward: _Forward, rows: Rows) -> None:
        if forward.chosen is not None:
            count_choices(self._expert_tokens, forward.chosen, rows.split().row_seats, self._tables.padding_seat)

    def _wanted_rows(self, step: Step) -> Tensor:
        """The scored rows and each chunk's last, so that even a step that samples nothing is seen to end."""
        rows: list[int] = []
        offset = 0
        for chunk in step.chunks:
            count = len(chunk.token_ids)
            rows += range(offset, offset + min(chunk.num_scored, count - 1))
            rows.append(offset + count - 1)
            offset += count
        return upload(rows, np.int64, self._device)

    def _new_stream(self, num_rows: int) -> Tensor:
        return self.model.blocks[0].first_norm.weight.new_empty(num_rows, self.model.sizes.hidden)


def _sampling_rows(step: Step) -> list[int]:
    ends = accumulate(len(chunk.token_ids) for chunk in step.chunks)
    sampling = ((end, chunk) for end, chunk in zip(ends, step.chunks, strict=True) if chunk.samples)
    return [row for end, chunk in sampling for row in range(end - 1 - chunk.num_guesses, end)]
