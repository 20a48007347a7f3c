"""Loads a model in LiteRT to answer questions on it: what is claimed, whether it is right, and how fast."""
