"""The kernels of `paged.py`: the writes into the cache are in one module, and attention over it in another."""

from modeling.kernels.triton.paged_attention import (
    expanded_attention,
    latent_attention,
    padded_window_attention,
    paged_attention,
)
from modeling.kernels.triton.paged_store import find_slots, rotate_and_store, rotate_and_store_latent

__all__ = [
    "expanded_attention",
    "find_slots",
    "latent_attention",
    "padded_window_attention",
    "paged_attention",
    "rotate_and_store",
    "rotate_and_store_latent",
]
