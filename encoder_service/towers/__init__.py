"""One file a tower."""
