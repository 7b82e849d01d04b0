"""Data that stays far from unit scale."""

from typing import NamedTuple

# Past these sizes, a prior and initial weights near 1 cannot fit the data.
LARGEST, SMALLEST = 30.0, 0.01
CURE = (
    "Standardise them: subtract the training mean, and divide by the deviation. Or give a `prior` "
    "that suits them."
)


class Problem(NamedTuple):
    """It `is_by_choice` if the user gave the prior or the weights, and so chose the scale."""

    text: str
    is_by_choice: bool


def too_far(subject: str, size: float, obstacle: str, is_by_choice: bool) -> Problem:
    """`obstacle` says why the data was not standardised, if that was not by choice."""
    text = (
        f"{subject} are far from unit scale, at a root mean square of {size:.3g}, so a prior and "
        "initial weights near 1 do not suit them."
    )
    return Problem(text if is_by_choice else f"{text} {obstacle}", is_by_choice)
