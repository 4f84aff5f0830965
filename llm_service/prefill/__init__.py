"""The prefill worker: an engine behind a ZMQ socket."""
