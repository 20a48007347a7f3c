"""Primitives, the passes over them, and the back ends that run them on a CPU."""
