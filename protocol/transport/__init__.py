"""How a large payload travels: through shared memory, a socket of its own, NIXL, or ZMQ. ZMQ carries all control."""
