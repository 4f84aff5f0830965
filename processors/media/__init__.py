"""Bytes to pixels and samples. Nothing here names a model."""
