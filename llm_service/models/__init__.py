"""One file a decoder, and the layers they share."""
