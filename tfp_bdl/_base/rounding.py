"""Detecting a chain whose steps are about as small as the gaps between floating-point numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

# Rounding adds the variance gap^2 / 12 to a step, which is 2% of that of a step of two gaps. And
# a posterior is some tens of steps wide.
FEWEST_GAPS_IN_A_STEP, FEWEST_GAPS_IN_A_SPREAD = 2, 30


def problem(values: Sequence[Any], moves: Sequence[Any], fewest_gaps: float) -> str | None:
    """The text of a warning if some element moves by fewer than `fewest_gaps` gaps, or None.

    `moves` has the typical size of a change in each element of `values`, or 0 if that is unknown.
    """
    for value, move in zip(map(np.abs, values), map(np.abs, moves), strict=True):
        if value.dtype.kind != "f":
            continue
        if (is_coarse := (move > 0) & (move < fewest_gaps * np.spacing(value))).any():
            largest = value[is_coarse].max()
            return (
                f"The state holds {value.dtype} values near {largest:.3g}, which lie "
                f"{np.spacing(largest):.1g} apart. That rivals the chain's steps, so rounding "
                "distorts the posterior. Use float64, or sample the offset from a value nearby."
            )
    return None


def problem_in_draws(states: Sequence[Any]) -> str | None:
    """As `problem`, for the spread of draws. Each of `states` is `[draws, ...]`."""
    parts = [
        part
        for part in map(np.asarray, states)
        if part.dtype.kind == "f" and len(part) >= FEWEST_GAPS_IN_A_SPREAD
    ]
    spreads = [(part - part[-1]).std(axis=0) for part in parts]
    return problem([part[-1] for part in parts], spreads, FEWEST_GAPS_IN_A_SPREAD)
