"""An encoder behind a ZMQ socket."""
