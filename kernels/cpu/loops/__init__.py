"""Kernels for maps, reductions, scatters and transposes."""
