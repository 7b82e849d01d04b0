"""Data that stays far from unit scale."""

from typing import NamedTuple

import numpy as np

from tfp_bdl._data.batching import keeps_float64

# Past these sizes, a prior and initial weights near 1 cannot fit the data.
LARGEST, SMALLEST = 30.0, 0.01
_COARSEST_SPACING = 0.01  # Of float32 at a column's values, as a share of their deviation.
_CURE = (
    "Standardise them: subtract the training mean, and divide by the deviation. Or give a `prior` "
    "that suits them."
)


class Problem(NamedTuple):
    """It `is_by_choice` if the user gave the prior or the weights, and so chose the scale."""

    text: str
    is_by_choice: bool
    cure: str = _CURE


def too_far(subject: str, size: float, obstacle: str, is_by_choice: bool) -> Problem:
    """`obstacle` says why the data was not standardised, if that was not by choice."""
    text = (
        f"{subject} are far from unit scale, at a size of about {size:.3g}, so a prior and "
        "initial weights near 1 do not suit them."
    )
    return Problem(text if is_by_choice else f"{text} {obstacle}", is_by_choice)


def is_too_fine(shift: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """For each column, whether float32 would round away much of how it varies."""
    spacing = np.spacing(np.abs(shift).astype(np.float32))
    return (spacing > _COARSEST_SPACING * scale) & (not keeps_float64())


def too_fine(subject: str) -> Problem:
    text = f"{subject} vary too little, for their size, to be told apart in float32."
    return Problem(text, False, "Subtract their training mean, or any round number near it.")
