"""The language service: OpenAI routes in front of a tensor-parallel engine."""

import protocol.released  # noqa: F401  (serves the import paths of earlier releases)
