"""Instruction sets and their microkernels. Nothing outside this folder asks which architecture it is."""
