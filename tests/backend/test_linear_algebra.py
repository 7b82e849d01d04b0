"""Cholesky's factor and its solve, on Keras's backend and in NumPy."""

import contextlib

import numpy as np
import pytest

from tfp_bdl._backend import ops


@pytest.mark.parametrize("in_numpy", [False, True])
def test_a_batch_of_positive_definite_systems_is_solved(in_numpy):
    roots, right = np.random.default_rng(0).normal(size=(2, 2, 3, 3)).astype("float32")
    matrices = roots @ roots.swapaxes(1, 2) + np.eye(3, dtype="float32")
    with ops.in_numpy() if in_numpy else contextlib.nullcontext():
        given = matrices if in_numpy else ops.on_device(matrices)
        factor = ops.cholesky(given)
        product = ops.matmul(given, ops.cholesky_solve(factor, right[..., :2]))
    np.testing.assert_allclose(factor, np.linalg.cholesky(matrices), atol=1e-5)
    np.testing.assert_allclose(product, right[..., :2], atol=1e-5)
