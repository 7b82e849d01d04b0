"""The user's drift and diffusion, checked, as functions of flat states."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf

from tfp_bdl._base import checks
from tfp_bdl._base.types import Nest
from tfp_bdl.sde import _state
from tfp_bdl.sde._diffusion import Diffusion
from tfp_bdl.sde._state import Parts, Structure

# From a scalar time and a state to a nest like the state.
DriftFn: TypeAlias = Callable[[tf.Tensor, Nest], Nest]
# The same, on flat states.
Field: TypeAlias = Callable[[Any, Parts], Parts]


class Equation:
    """dy = drift dt + diffusion dB.

    `totals` are further parts of the state, after the user's: integrals along the path, such as a
    KL, on which nothing depends.

    `integrands(t, parts)`, if given, returns a tensor or None for each part. The solver sums its
    product with dB, always at a step's start: any other point would bias an Ito integral.
    """

    def __init__(
        self,
        drift: Field,
        diffusion: Diffusion,
        initial: Parts,
        *,
        totals: Parts | None = None,
        integrands: Field | None = None,
    ) -> None:
        self.drift, self.diffusion, self._integrands = drift, diffusion, integrands
        self.initial, self.dtype = [*initial, *(totals or [])], initial[0].dtype
        self._size = len(initial)

    def without_totals(self, parts: Parts) -> Parts:
        return parts[: self._size]

    def scales(self, t: Any, parts: Parts) -> Any:
        return self.diffusion.at(t, self.without_totals(parts))

    def ito_term(self, t: tf.Tensor, parts: Parts, changes: Parts) -> tf.Tensor:
        total = tf.zeros([], self.dtype)
        if self._integrands is not None:
            for integrand, change in zip(self._integrands(t, parts), changes, strict=True):
                total += 0 if integrand is None else tf.reduce_sum(integrand * change)
        return total

    def freeze(self) -> None:
        """Traces the functions now, since what they close over can change before a gradient."""
        self.drift = self._traced(self.drift, self.initial)
        if not self.diffusion.is_constant:
            self.diffusion.at = self._traced(self.diffusion.at, self.without_totals(self.initial))

    def parameters(self) -> list[Any]:
        """The real variables and tensors that the functions read, found by tracing them once."""

        def evaluate(t: tf.Tensor, parts: Parts) -> Any:
            scales = [tf.identity(scale) for scale in self.scales(t, parts).values()]
            return self.drift(t, parts), scales, self.ito_term(t, parts, parts)

        traced = self._traced(evaluate, self.initial)
        return [x for x in (*traced.variables, *traced.captured_inputs) if x.dtype.is_floating]

    def _traced(self, function: Callable[[Any, Parts], Any], like: Parts) -> Any:
        specs = tf.TensorSpec([], self.dtype), [tf.TensorSpec(p.shape, self.dtype) for p in like]
        return tf.function(function, autograph=False).get_concrete_function(*specs)


def checked_drift(name: str, function: DriftFn, structure: Structure) -> Field:
    if not callable(function):
        raise TypeError(checks.message(name, "a function of (t, state)", function))
    call = f"{name}(t, state)"

    def drift(t: Any, parts: Parts) -> Parts:
        rates = structure.flatten(call, function(t, structure.pack(parts)))
        return list(map(functools.partial(_like, call), parts, rates))

    return drift


def _like(name: str, part: tf.Tensor, rate: Any) -> tf.Tensor:
    rate = _state.as_type(rate, part.dtype)
    if rate.shape.rank == 0 and part.shape.rank != 0:
        rate = rate + tf.zeros_like(part)
    if not rate.shape.is_compatible_with(part.shape):
        raise ValueError(checks.message(name, f"of the state's shape, {part.shape}", rate.shape))
    return rate if rate.shape == part.shape else tf.ensure_shape(rate, part.shape)
