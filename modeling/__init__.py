"""What towers and decoders share."""

import protocol.released  # noqa: F401  (serves the import paths of earlier releases)
