"""Kernels that numba compiles for a CPU's decode step."""
