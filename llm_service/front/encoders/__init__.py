"""Gets units encoded: by the encoder fleet, else locally."""
