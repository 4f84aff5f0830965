"""Several fronts on one port (--api-server-count). Their parent, the hub, holds the engine and the encoder pool."""
