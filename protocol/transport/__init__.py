"""How a large payload travels: through shared memory, a socket of its own, or ZMQ in parts. ZMQ carries all control."""
