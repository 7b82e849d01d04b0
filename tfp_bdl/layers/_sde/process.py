"""An SDE-BNN as one SDE, over the weights, their KL and the activations."""

from typing import Any, NamedTuple

import tensorflow as tf

from tfp_bdl._base import checks
from tfp_bdl._numerics import flattening
from tfp_bdl.layers._sde.vector_field import VectorField
from tfp_bdl.sde import _integrate, _results
from tfp_bdl.sde._diffusion import Diffusion
from tfp_bdl.sde._equation import Equation, checked_drift
from tfp_bdl.sde._options import Options
from tfp_bdl.sde._state import Structure
from tfp_bdl.sde._times import Times

ESTIMATORS = ("standard", "full", "stl")


class Solution(NamedTuple):
    times: tf.Tensor
    weights: tf.Tensor  # [times, number of weights]
    activations: tf.Tensor | None  # [times, examples, ...]
    kl: tf.Tensor  # Up to the last of the times.


def solver_options(
    num_steps: Any, method: Any, gradient: Any, rtol: Any, atol: Any, max_steps: Any
) -> Options:
    step_size = 1 / checks.integer("num_steps", num_steps)
    if (rtol, atol) != (None, None):
        limits = {"rtol": rtol, "atol": atol, "max_steps": max_steps}
        return Options.checked(method, gradient, is_guarded=False, **limits)
    if method is None and gradient != "reversible":
        method = "euler"
    return Options.checked(method, gradient, step_size=step_size, is_guarded=False)


class Process:
    """The state is `[weights, KL per weight, activations]`; without inputs, the first two.

    If it is `standardized`, the state holds the weights less their prior mean, w(0) exp(-t).
    """

    def __init__(
        self, dynamics: VectorField, drift: VectorField, dtype: str, standardized: bool
    ) -> None:
        self.dynamics, self.drift, self.dtype = dynamics, drift, tf.as_dtype(dtype)
        self.layout, self._standardized = flattening.Layout(dynamics.variables), standardized

    def solve(
        self, inputs: Any, sigma: float, estimator: str, options: Options, times: Times, seed: Any
    ) -> Solution:
        is_plain = sigma == 0 or options.step_size is None
        start = self.layout.flatten([tf.cast(part, self.dtype) for part in self.dynamics.read()])
        equation = self._equation(start, inputs, sigma, "standard" if is_plain else estimator)
        path = _integrate.new_path(options, times, seed)
        results, ito_sum = _integrate.integrate(equation, options, path, times)
        weights, kl_per_weight, *activations = results.states
        kl = self.layout.size * kl_per_weight[-1] + ito_sum
        is_solved = tf.equal(results.status, int(_results.Status.SUCCESS))
        with tf.control_dependencies(_results.checks(results.status)):
            kl, *activations = (_results.nan_unless(is_solved, x) for x in (kl, *activations))
        weights = self._weights(start, results.times[:, tf.newaxis], weights)
        return Solution(results.times, weights, next(iter(activations), None), kl)

    def _weights(self, start: tf.Tensor, t: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
        return state + start * tf.exp(-t) if self._standardized else state

    def _equation(self, start: tf.Tensor, inputs: Any, sigma: float, estimator: str) -> Equation:
        dynamics, network, phi = self.dynamics.bind(), self.drift.bind(), self.drift.read()
        # phi is the drift network's parameters. Sticking the landing stops their gradient in the
        # Ito integral only, and there it still flows through the network's input, w(t).
        ito_phi = [tf.stop_gradient(part) for part in phi] if estimator == "stl" else phi
        data = [] if inputs is None else [inputs]

        def learned_drift(parameters: Any, t: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
            if not (self._standardized and sigma):
                return tf.reshape(network(parameters, t, weights[tf.newaxis]), [-1])
            return sigma * tf.reshape(network(parameters, t, weights[tf.newaxis] / sigma), [-1])

        def drift_fn(t: tf.Tensor, state: list[tf.Tensor]) -> list[Any]:
            weights, _, *activations = state
            learned = learned_drift(phi, t, weights)
            kl_rate = tf.reduce_mean(tf.square(learned)) / (2 * sigma**2) if sigma else 0.0
            pieces = self.layout.split(self._weights(start, t, weights))
            flow = [dynamics(pieces, t, h) for h in activations]
            return [learned - weights, kl_rate, *flow]

        def ito_fn(t: tf.Tensor, state: list[tf.Tensor]) -> list[Any]:
            return [learned_drift(ito_phi, t, state[0]) / sigma, None, *[None] * len(data)]

        first = tf.zeros_like(start) if self._standardized else start
        structure = Structure([first, tf.zeros([], self.dtype), *data])
        return Equation(
            checked_drift("dynamics", drift_fn, structure),
            Diffusion([sigma, None, *[None] * len(data)], structure),
            structure.initial,
            integrands=None if estimator == "standard" else ito_fn,
        )
