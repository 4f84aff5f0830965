"""Each operation in plain torch (`NAME.py`) beside its Triton twin (`NAME_triton.py`)."""
