"""Refusing a served model that would not fit."""

import math

from tfp_bdl._base import memory


def refuse_beyond_memory(needed: int) -> None:
    """Building the model holds its weights three times over."""
    if needed > (most := memory.total() / 4):
        raise MemoryError(
            f"As one model, these draws take {needed / 1e9:.1f} GB, more than a quarter of the "
            f"memory. Thin them: `posterior[::{math.ceil(needed / most)}].as_model()`."
        )
