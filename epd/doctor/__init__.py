"""`epd doctor`: whether this machine can serve a model with the given flags, found out before the download."""
