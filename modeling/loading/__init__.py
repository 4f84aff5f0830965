"""Reads checkpoints: files, tensors and quantised formats."""
