"""Bytes to tensors, and messages to token ids."""

import protocol.released  # noqa: F401  (serves the import paths of earlier releases)
