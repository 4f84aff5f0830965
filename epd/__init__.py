"""The command line, the one-machine launcher and the client tools."""

import protocol.released  # noqa: F401  (serves the import paths of earlier releases)

__version__ = "0.1.0"
