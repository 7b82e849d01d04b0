"""Keeping float32 products in float32. GPUs round their factors to TF32, and TPUs to bfloat16."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def full(feature: str) -> Iterator[None]:
    """Each product keeps the precision that it was traced with, so there is nothing to warn of."""
    with jax.default_matmul_precision("highest"):
        yield
