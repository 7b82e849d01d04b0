"""Seeding the construction of a model, and leaving the user's own generators as they were."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np


def derive(seed: int, index: int) -> int:
    """A seed that is independent of those from other seeds and other indices."""
    return int(np.random.SeedSequence([seed, index]).generate_state(1)[0])


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Keras's initializers and random layers take their default seeds from `random`."""
    before = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(before)
