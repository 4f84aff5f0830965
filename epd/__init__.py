"""The command line, the one-machine launcher and the client tools."""
