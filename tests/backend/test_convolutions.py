"""A gradient in a loop has its usual value, and XLA's fast form of convolution."""

import re

import keras
import numpy as np
import pytest

from tests.backends import only_jax
from tfp_bdl._backend import compiling, ops

jax = pytest.importorskip("jax")


def through_a_prepared_function(loss):
    return jax.grad(compiling.for_loops(loss))


def inside_a_loop(loss):
    def step(count, at):
        return count + 1, jax.grad(loss)(at)

    return lambda operands: ops.while_loop(lambda count, _: count < 1, step, (0, operands))[1]


@only_jax
@pytest.mark.parametrize("gradient_of", [through_a_prepared_function, inside_a_loop])
@pytest.mark.parametrize(
    ("convolve", "shapes", "options"),
    [
        (keras.ops.conv, [(2, 6, 5, 3), (3, 2, 3, 4)], {"strides": 2, "padding": "same"}),
        (keras.ops.conv, [(2, 3, 7), (2, 3, 4)], {"data_format": "channels_first"}),
        (keras.ops.conv_transpose, [(2, 3, 4, 3), (3, 2, 4, 3)], {"strides": 2}),
        (keras.ops.depthwise_conv, [(2, 6, 5, 3), (3, 2, 3, 2)], {"dilation_rate": 2}),
    ],
)
def test_the_gradient_is_the_same_and_has_channels_last(gradient_of, convolve, shapes, options):
    def loss(operands):
        return jax.numpy.sin(convolve(*operands, **options)).sum()

    operands = [np.random.default_rng(0).standard_normal(shape, "float32") for shape in shapes]
    plain, prepared = jax.grad(loss), jax.jit(gradient_of(loss))
    for found, expected in zip(prepared(operands), plain(operands), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    forms = re.findall(r"dim_numbers = (\S.*?\]->\[.*?\])", prepared.lower(operands).as_text())
    assert {re.sub(r"\d, ", "", form) for form in forms} == {"[b, f]x[i, o]->[b, f]"}
