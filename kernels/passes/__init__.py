"""Passes from primitives to primitives, shared by every back end that compiles."""
