"""The kernels of `paged.py`: the writes into the cache are in one module, and attention over it in another."""

from modeling.kernels.paged_attention_triton import latent_attention, paged_attention
from modeling.kernels.paged_store_triton import rotate_and_store, rotate_and_store_latent

__all__ = ["latent_attention", "paged_attention", "rotate_and_store", "rotate_and_store_latent"]
