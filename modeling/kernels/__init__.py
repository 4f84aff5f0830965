"""Each operation in plain torch (`NAME.py`): the twin of its kernels in `triton/` and `cpu/`."""
