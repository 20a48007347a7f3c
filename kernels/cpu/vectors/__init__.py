"""Expressions as vector code."""
