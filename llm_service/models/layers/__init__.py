"""Layers that the decoders are built from."""
