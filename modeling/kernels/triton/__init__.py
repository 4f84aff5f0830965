"""Triton kernels. Each module has the names of its torch twin, one folder up."""
