"""Splices the encoders' rows into a step's token stream."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from torch import Tensor

from llm_service.engine.running.transfer import upload
from llm_service.models.decoder import Decoder
from llm_service.parallel.ranks import Ranks
from modeling.host_bus import HostBus
from protocol.generation import Span


class Spliced(NamedTuple):
    places: list[int]  # the step's rows that are placeholders
    embeddings: Tensor  # what they became
    deepstack: Tensor | None  # as in `Batch`


def splice_units(
    stream: Tensor, spans: list[Span], units: Mapping[bytes, memoryview], model: Decoder, ranks: Ranks, bus: HostBus
) -> Spliced | None:
    """Overwrites the placeholders in the first stage's `stream`. Only this step's rows leave rank 0, which has `units`.

    A later stage takes part only while it holds layers that DeepStack adds to.
    """
    levels = model.num_deepstack_levels
    if ranks.stage.rank and model.layers.start >= levels:
        return None
    places = [place for span in spans for place in range(span.start, span.start + span.count)]
    shape = len(places), 1 + levels, stream.shape[1]
    if ranks.control.rank == 0:
        row_bytes = shape[1] * shape[2] * stream.element_size()
        pieces = [units[span.key][span.offset * row_bytes :][: span.count * row_bytes] for span in spans]
        rows = bus.upload(pieces).view(stream.dtype).view(shape)
    else:
        rows = stream.new_empty(shape)

    index = upload(places, np.int64, ranks.device)
    if ranks.stage.rank == 0:
        ranks.tp.broadcast(rows)
        stream[index] = rows[:, 0]
    else:
        ranks.receive(rows)
    if not model.is_last and model.layers.stop < levels:
        ranks.pass_on(rows)

    deepstack = None
    if levels:
        deepstack = stream.new_zeros(len(stream), levels, stream.shape[1])
        deepstack[index] = rows[:, 1:]
    return Spliced(places, rows[:, 0], deepstack)
