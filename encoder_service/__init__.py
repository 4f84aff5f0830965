"""The encoder service: media in, embeddings out."""

import protocol.released  # noqa: F401  (serves the import paths of earlier releases)
