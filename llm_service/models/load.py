"""Builds one rank's share of a checkpoint's decoder."""

from dataclasses import replace

import torch

from llm_service.models.decoder import Decoder
from llm_service.parallel.group import Group
from llm_service.parallel.layout import ParallelLayout
from llm_service.parallel.ranks import Ranks
from llm_service.parallel.shard import Shard, Sizes
from modeling.loading.checkpoint import Checkpoint
from modeling.loading.quantised import Scheme
from modeling.loading.weights import open_weights
from protocol.errors import SetupError


def check_layout(checkpoint: Checkpoint, layout: ParallelLayout) -> Sizes:
    """Refuses, from the config alone, a layout that cannot work."""
    try:
        sizes: Sizes = checkpoint.family.decoder_class().read_sizes(checkpoint.config)
    except KeyError as error:
        raise _lacks(checkpoint, error) from None
    sizes.check(layout, Scheme.of(checkpoint.config))
    return sizes


def load_decoder(checkpoint: Checkpoint, ranks: Ranks, dtype: torch.dtype, *, int8: bool = False) -> Decoder:
    if int8 and ranks.device.type != "cpu":
        raise SetupError("--quantization int8 is for a CPU. Leave it out, or add --device cpu.")
    layout = replace(ranks.layout, tp=ranks.tp.size, pp=ranks.stage.size, ep=ranks.ep, dp_attention=ranks.dp_attention)
    check_layout(checkpoint, layout)
    attention, lanes = (Group(), ranks.tp) if ranks.dp_attention else (ranks.tp, None)
    shard = Shard(
        attention,
        Scheme.of(checkpoint.config),
        lanes,
        ranks.ep,
        ranks.stage,
        all_to_all=layout.is_all_to_all,
        num_redundant_experts=layout.eplb.num_redundant_experts if layout.eplb else None,
    )
    decoder: type[Decoder] = checkpoint.family.decoder_class()
    with open_weights(checkpoint, ranks.device, dtype, owns=decoder.owns) as weights:
        try:
            return decoder(replace(weights, int8=int8), checkpoint.config, shard)
        except KeyError as error:
            raise _lacks(checkpoint, error) from None


def _lacks(checkpoint: Checkpoint, error: KeyError) -> SetupError:
    return SetupError(f"The config.json of {checkpoint.name} lacks {error}.")
