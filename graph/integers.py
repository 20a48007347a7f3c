"""Integer arithmetic that every layer needs."""


def ceil_divide(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_divide(value, multiple) * multiple


def pieces(extent: int, size: int) -> list[tuple[int, int]]:
    """Cut `extent` into pieces of `size`: (length, how many) of the whole ones, and of the remainder."""
    whole, rest = divmod(extent, size)
    return [(length, count) for length, count in ((size, whole), (rest, 1)) if length and count]
