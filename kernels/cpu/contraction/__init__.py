"""Kernels for Contract: dense, depthwise and Winograd, and the packing of their weights."""
