"""Builds one rank's share of a checkpoint's decoder."""

import torch

from llm_service.models.decoder import Decoder
from llm_service.parallel.ranks import Ranks
from llm_service.parallel.shard import Shard, Sizes
from modeling.checkpoint import Checkpoint
from modeling.quantised import Scheme
from modeling.weights import open_weights
from protocol.errors import SetupError


def check_layout(checkpoint: Checkpoint, tp: int) -> Sizes:
    """Refuses, from the config alone, a layout that cannot work."""
    try:
        sizes: Sizes = checkpoint.family.decoder_class().read_sizes(checkpoint.config)
    except KeyError as error:
        raise _lacks(checkpoint, error) from None
    sizes.check_tp(tp, Scheme.of(checkpoint.config))
    return sizes


def load_decoder(checkpoint: Checkpoint, ranks: Ranks, dtype: torch.dtype) -> Decoder:
    check_layout(checkpoint, ranks.tp.size)
    decoder: type[Decoder] = checkpoint.family.decoder_class()
    with open_weights(checkpoint, ranks.device, dtype, owns=decoder.owns) as weights:
        try:
            return decoder(weights, checkpoint.config, Shard(ranks.tp, Scheme.of(checkpoint.config)))
        except KeyError as error:
            raise _lacks(checkpoint, error) from None


def _lacks(checkpoint: Checkpoint, error: KeyError) -> SetupError:
    return SetupError(f"The config.json of {checkpoint.name} lacks {error}.")
