"""Messages, framing, authentication and sockets between stages."""
