"""Bytes to tensors, and messages to token ids."""
