"""Prefill apart from decode: the worker, and a language service's pool of them."""
