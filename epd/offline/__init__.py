"""A model with no server: `epd run-batch`, and `LLM` for Python programs."""
