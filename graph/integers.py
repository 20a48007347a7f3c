"""Integer arithmetic that every layer needs."""


def ceil_divide(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_divide(value, multiple) * multiple
