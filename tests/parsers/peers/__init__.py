"""Comparisons with the real tools, which are large; docs/parsers.md gives the command."""
