"""Rounding the sizes of arrays to a few values, since XLA compiles for each size anew."""

import math

FINEST_STEPS = 8  # Padding to so many sizes for each doubling adds at most an eighth.


def rounded_up(size: int, steps: int = FINEST_STEPS) -> int:
    """The next size on a scale that has so many steps for each doubling."""
    step = max(rounded_down(size) // steps, 1)
    return math.ceil(size / step) * step


def rounded_down(size: float) -> int:
    """The largest power of two up to `size`, or else 1."""
    return 1 << max(int(size).bit_length() - 1, 0)


def within(most: int, free_bytes: int | None) -> int:
    """The bytes for one working array: `most`, or less on a device that has little memory free."""
    return most if free_bytes is None else min(most, rounded_down(free_bytes / 16))
