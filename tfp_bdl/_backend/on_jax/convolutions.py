"""Convolutions that stay fast in a loop on a CPU.

XLA's CPU kernel takes only channels-last convolutions. XLA transposes the others into that form,
but not inside a loop or a branch, where they run 30 times more slowly. The gradient of any
convolution is in another form, so it is transposed here.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from tfp_bdl._base import Nest, Tensor

_CONVOLUTION = core.primitives.conv_general_dilated_p


class _Replacement(core.Primitive):
    """Stands for the convolution in a jaxpr, and calls a function in its place."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__("replacement")
        self.bind = function


def with_channels_last(function: Callable[..., Nest]) -> Callable[..., Nest]:
    """The same function, for a loop's body. That covers the gradients which it takes itself."""
    return _replacing_convolutions(function, _channels_last)


def with_channels_last_gradient(function: Callable[..., Nest]) -> Callable[..., Nest]:
    """Covers the function's own gradient too. A convolution then has no forward-mode derivative."""
    return _replacing_convolutions(function, _differentiable)


def _replacing_convolutions(
    function: Callable[..., Nest], convolve: Callable[..., Tensor]
) -> Callable[..., Nest]:
    if jax.default_backend() != "cpu":
        return function

    def run(*arguments: Nest) -> Nest:
        traced, like = jax.make_jaxpr(function, return_shape=True)(*arguments)
        equations = [
            each.replace(primitive=_Replacement(convolve))
            if each.primitive is _CONVOLUTION
            else each
            for each in traced.jaxpr.eqns
        ]
        jaxpr = traced.jaxpr.replace(eqns=equations)
        results = jax.core.eval_jaxpr(jaxpr, traced.consts, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(like), results)

    return run


def _differentiable(inputs: Tensor, kernel: Tensor, **settings: Any) -> Tensor:
    def pull_back(operands: tuple[Tensor, Tensor], cotangent: Tensor) -> tuple[Tensor, Tensor]:
        return jax.vjp(functools.partial(_CONVOLUTION.bind, **settings), *operands)[1](cotangent)

    convolve = jax.custom_vjp(lambda *operands: _channels_last(*operands, **settings))
    convolve.defvjp(
        lambda *operands: (convolve(*operands), operands), with_channels_last(pull_back)
    )
    return convolve(inputs, kernel)


def _channels_last(
    inputs: Tensor, kernel: Tensor, *, dimension_numbers: Any, **rest: Any
) -> Tensor:
    """A spec lists the axis of the batch or of the filters, that of the channels, and the rest."""
    rank = inputs.ndim
    of_images = (0, rank - 1, *range(1, rank - 1))
    of_kernel = (rank - 1, rank - 2, *range(rank - 2))

    def moved(tensor: Tensor, spec: Any, wanted: Any) -> Tensor:
        return tensor.transpose(np.take(spec, np.argsort(wanted)))

    outputs = _CONVOLUTION.bind(
        moved(inputs, dimension_numbers.lhs_spec, of_images),
        moved(kernel, dimension_numbers.rhs_spec, of_kernel),
        dimension_numbers=jax.lax.ConvDimensionNumbers(of_images, of_kernel, of_images),
        **rest,
    )
    return moved(outputs, of_images, dimension_numbers.out_spec)
