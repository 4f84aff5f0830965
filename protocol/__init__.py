"""Messages, framing, authentication and sockets between stages."""

import protocol.released  # noqa: F401  (serves the import paths of earlier releases)
