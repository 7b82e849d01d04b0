"""Seeding the construction of a model, and leaving the user's own generators as they were."""

# ruff: noqa: NPY002

import contextlib
import random
from collections.abc import Iterator

import numpy as np


def derive(seed: int, index: int) -> int:
    """A seed that is independent of those from other seeds and other indices."""
    return int(np.random.SeedSequence([seed, index]).generate_state(1)[0])


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Keras's initializers take their default seeds from `random`. A user's code may use NumPy."""
    before = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
