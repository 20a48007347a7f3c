"""The intermediate representation: expressions, primitives, their builder and their meaning in NumPy."""
