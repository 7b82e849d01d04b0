"""A function that is prepared for a loop has the same gradient, in XLA's fast form."""

import re

import keras
import numpy as np
import pytest

from tests.backends import only_jax
from tfp_bdl._backend import compiling

jax = pytest.importorskip("jax")


@only_jax
@pytest.mark.parametrize(
    ("convolve", "shapes", "options"),
    [
        (keras.ops.conv, [(2, 6, 5, 3), (3, 2, 3, 4)], {"strides": 2, "padding": "same"}),
        (keras.ops.conv, [(2, 3, 7), (2, 3, 4)], {"data_format": "channels_first"}),
        (keras.ops.conv_transpose, [(2, 3, 4, 3), (3, 2, 4, 3)], {"strides": 2}),
        (keras.ops.depthwise_conv, [(2, 6, 5, 3), (3, 2, 3, 2)], {"dilation_rate": 2}),
    ],
)
def test_the_gradient_is_the_same_and_has_channels_last(convolve, shapes, options):
    def loss(operands):
        return jax.numpy.sin(convolve(*operands, **options)).sum()

    operands = [np.random.default_rng(0).standard_normal(shape, "float32") for shape in shapes]
    plain, prepared = (jax.jit(jax.grad(each)) for each in (loss, compiling.for_loops(loss)))
    for found, expected in zip(prepared(operands), plain(operands), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-4)
    forms = re.findall(r"dim_numbers = (\S.*?\]->\[.*?\])", prepared.lower(operands).as_text())
    assert {re.sub(r"\d, ", "", form) for form in forms} == {"[b, f]x[i, o]->[b, f]"}
