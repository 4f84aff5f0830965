"""What towers and decoders share."""
