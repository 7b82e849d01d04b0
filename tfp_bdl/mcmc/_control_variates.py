"""Control variates: the posterior's mode, and the log-likelihood's Taylor expansion about it.

The expansion's sum over all the data needs only the gradient and Hessian at the mode, which are
computed once. A batch then estimates only the remainder, which is very small near the mode.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import linalg, optimize

from tfp_bdl._backend import Layout, noise
from tfp_bdl._backend.on_tensorflow import compiling
from tfp_bdl._base import Nest, TensorLike, checks, configs, warn
from tfp_bdl.mcmc import _parts, _randomness
from tfp_bdl.mcmc._density import CHUNK_ROWS, Target
from tfp_bdl.mcmc._parts import (
    Bijectors,
    ChainState,
    LogLikelihoodFn,
    LogPriorFn,
    NewStateFn,
    Parts,
)

_MAX_HESSIAN_SIZE = 2000
_GRADIENT_CHUNK_ROWS = 2**10
# Rows times dimensions, since the Hessian takes a backward pass for each dimension.
_HESSIAN_CHUNK_ELEMENTS = 2**18
_WARM_START_ROWS = 20_000
# Distances from the mode, in posterior standard deviations.
_CONVERGED_DISTANCE = 0.02
_WARNING_DISTANCE = 1.0

# From a point to the negative log density there, its gradient and, at order 2, its Hessian.
_Energy = Callable[[np.ndarray], list[np.ndarray]]


@dataclasses.dataclass(frozen=True, eq=False)
class Mode:
    """The result of `find_mode`.

    Attributes:
        state: The mode, in the structure of the initial state.
        covariance: The inverse of the negative Hessian there, over all the parts flattened and
            before any bijector. It is None at order 1, or if the matrix is not positive definite.
    """

    state: ChainState
    covariance: np.ndarray | None
    _layout: Layout

    def __repr__(self) -> str:
        return f"Mode(state={configs.show(self.state)}, covariance={configs.show(self.covariance)})"

    def random_walk_fn(self, scale: float | None = None) -> NewStateFn:
        """A random-walk proposal of the posterior's shape.

        Args:
            scale: The steps have the covariance `scale**2 * covariance`. The default,
                `2.38 / sqrt(dimension)`, is the best for a Gaussian posterior.

        Returns:
            A `new_state_fn` for `AusterityMetropolisHastings`.

        Raises:
            ValueError: If `covariance` is None.
        """
        if self.covariance is None:
            raise ValueError(
                "This mode has no `covariance` to shape a random walk with. Use "
                "`tfp.mcmc.random_walk_normal_fn(scale)` instead."
            )
        layout = self._layout
        scale = 2.38 / math.sqrt(layout.size) if scale is None else checks.positive("scale", scale)
        factor = scale * np.linalg.cholesky(self.covariance)

        def random_walk(state_parts: Parts, seed: TensorLike) -> Parts:
            vector = layout.flatten(state_parts)
            draw = noise.normal(vector.shape, _randomness.key_from(seed), dtype=vector.dtype)
            return layout.split(vector + tf.linalg.matvec(tf.cast(factor, vector.dtype), draw))

        return random_walk


@compiling.full_precision("`find_mode`")
def find_mode(
    log_prior_fn: LogPriorFn,
    log_likelihood_fn: LogLikelihoodFn,
    data: Nest,
    initial_state: ChainState,
    *,
    bijector: Bijectors = None,
    order: int = 2,
    max_iterations: int = 1000,
) -> Mode:
    """Finds a mode of the posterior, for control variates and as a chain's start.

    On tall data it optimises first on a subset of the rows, and then on all of them. It warns if it
    stops short of a mode.

    Args:
        log_prior_fn: A function from the parts of the state to their log prior, of shape
            `[*chains]`. For a flat prior it may return a Python number.
        log_likelihood_fn: A function `(*state_parts, batch)` that returns each example's
            log-likelihood, of shape `[*chains, examples]`.
        data: A nest of equally long arrays. `batch` holds some of its rows, in the same structure.
        initial_state: Where to start: the state of one chain, in float32 or float64.
        bijector: A TFP bijector, or one per part, from an unconstrained space to that of the state.
            The result is then the mode of the unconstrained density.
        order: 2 is Newton's method in a trust region, for up to 2,000 dimensions. 1 is L-BFGS,
            which needs no second derivative and gives no covariance.
        max_iterations: The limit on the iterations of each of the two optimisations.

    Returns:
        A `Mode`: the `state`, the `covariance` there, and a `random_walk_fn` of that shape.

    Raises:
        RuntimeError: Inside a `tf.function`.
        ValueError: If the log density or its derivatives are not finite at `initial_state`.
    """
    if not tf.executing_eagerly():
        raise RuntimeError("`find_mode` must be called outside `tf.function`.")
    target = Target(log_prior_fn, log_likelihood_fn, data, bijector)
    size = target.require_data().size
    start = target.unconstrain(_parts.from_state(initial_state, "initial_state"))
    _parts.require_real(start)
    chains = target.find_chains(start)
    if chains.num_elements() != 1:
        raise ValueError(f"`initial_state` must be one chain's. Received: chains of shape {chains}")
    layout = Layout(start, chains.rank)
    order = _check_order("order", order, layout.size)
    max_iterations = checks.integer("max_iterations", max_iterations)
    vector = layout.flatten(start)
    energy_on = _energies(target, layout, vector, order)

    point = vector.numpy().astype(np.float64).ravel()
    strides = [size // _WARM_START_ROWS, 1] if size >= 4 * _WARM_START_ROWS else [1]
    for stride in strides:
        energy = energy_on(stride)
        if not np.isfinite(energy(point)[0]):
            raise ValueError(
                "The log density and its derivatives must be finite at `initial_state`."
            )
        result = _minimize(energy, point, order, max_iterations)
        point = result.x

    covariance = None if order == 1 else _inverse(energy(point)[2])
    is_near = (
        _newton_distance(energy, point) < _WARNING_DISTANCE
        if order == 2
        else result.nit < max_iterations
    )
    if not is_near:
        warn(
            f"`find_mode` did not reach a smooth maximum in {result.nit} iterations "
            f"({result.message}). Control variates help less, the farther off they are centred."
        )
    parts = target.constrain(layout.split(tf.constant(point, vector.dtype, vector.shape)))
    return Mode(tf.nest.pack_sequence_as(initial_state, parts), covariance, layout)


class Expansion:
    """The expansion about `state`, which is one point for all chains, or one for each."""

    def __init__(self, target: Target, state: ChainState, order: Any) -> None:
        target.require_data()
        self._target = target
        self._centre = target.unconstrain(_parts.from_state(state, "control_variate_state"))
        _parts.require_real(self._centre)
        self._chains = target.find_chains(self._centre)
        self._layout = Layout(self._centre, self._chains.rank)
        self._order = _check_order("control_variate_order", order, self._layout.size)
        totals = tf.function(
            lambda point: _sum_over_data(target, self._layout, point, self._order), autograph=False
        )(self._layout.flatten(self._centre))
        if tf.executing_eagerly() and not _parts.are_finite(totals, tf.TensorShape([])):
            raise ValueError(
                "The log-likelihood and its derivatives must be finite at `control_variate_state`. "
                f"Received: a log-likelihood of {totals[0].numpy()}"
            )
        self._gradient, self._hessian = totals[1], totals[-1]

    def check_fits(self, position: Parts, chains: tf.TensorShape) -> None:
        shared_axes = checks.broadcasts_to(self._chains, chains)
        dtypes = [[part.dtype.name for part in parts] for parts in (self._centre, position)]
        same_parts = Layout(position, chains.rank).shapes == self._layout.shapes
        if not (shared_axes and same_parts and dtypes[0] == dtypes[1]):
            raise ValueError(
                "`control_variate_state` must be like the state of one chain, or of all. Received: "
                f"{_parts.shapes(self._centre)} in {dtypes[0]}, for a state of "
                f"{_parts.shapes(position)} in {dtypes[1]}"
            )

    def total_change(self, current: Parts, proposed: Parts) -> tf.Tensor:
        """How much the expansion of all the data rises from `current` to `proposed`."""
        step, middle = (
            tf.cast(self._layout.flatten(parts), tf.float64)
            for parts in self._step_and_middle(current, proposed)
        )
        slope = self._gradient
        if self._order == 2:
            slope += tf.reduce_sum(self._hessian * middle[..., tf.newaxis, :], -1)
        return tf.reduce_sum(slope * step, -1)

    def changes(
        self, current: Parts, proposed: Parts, batch: Nest, chains: tf.TensorShape
    ) -> tf.Tensor:
        """How much each example's expansion rises: `gradient . step + step . hessian . middle`.

        Give each example's log-likelihood a weight of 1. The batch's change is linear in those
        weights, so its gradient with respect to them is each example's change. Thus no example's
        gradient or Hessian is ever formed.
        """
        step, middle = self._step_and_middle(current, proposed)
        centre = [tf.broadcast_to(a, b.shape) for a, b in zip(self._centre, current, strict=True)]
        centre = [tf.identity(part) for part in centre]
        weights = tf.ones([*chains, tf.nest.flatten(batch)[0].shape[0]], centre[0].dtype)

        def change(weights: Parts) -> tf.Tensor:
            def log_likelihood(position: Parts) -> tf.Tensor:
                values = self._target.log_likelihood(position, batch, chains)
                return tf.cast(values, weights[0].dtype) * weights[0]

            if self._order == 1:
                return _dot(_parts.gradient(log_likelihood, centre), step)
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(centre)
                slope = _dot(_parts.gradient(log_likelihood, centre), step)
            return slope + _dot(tape.gradient(slope, centre, unconnected_gradients="zero"), middle)

        return _parts.gradient(change, [weights])[0]

    def gradient_error(self, batch: Nest) -> Parts:
        """By how much the batch overstates the gradient of all the data, at the centre."""
        estimate = _parts.gradient(
            lambda position: self._target.scaled_log_likelihood(position, batch, self._chains),
            self._centre,
        )
        exact = self._layout.split(tf.cast(self._gradient, estimate[0].dtype))
        return [a - b for a, b in zip(estimate, exact, strict=True)]

    def _step_and_middle(self, current: Parts, proposed: Parts) -> tuple[Parts, Parts]:
        triples = list(zip(current, proposed, self._centre, strict=True))
        return [b - a for a, b, _ in triples], [((a - c) + (b - c)) / 2 for a, b, c in triples]


def _check_order(name: str, order: Any, dimension: int) -> int:
    if checks.integer(name, order) > 2:
        raise ValueError(checks.message(name, "1 or 2", order))
    if order == 2 and dimension > _MAX_HESSIAN_SIZE:
        rule = f"1 for {dimension} dimensions: a Hessian is limited to {_MAX_HESSIAN_SIZE}"
        raise ValueError(checks.message(name, rule, order))
    return int(order)


def _derivatives(function: Callable[[tf.Tensor], tf.Tensor], point: tf.Tensor, order: int) -> Parts:
    """The value at `point` `[*chains, size]`, the gradient and, at order 2, the Hessian."""
    with tf.GradientTape(persistent=order == 2, watch_accessed_variables=False) as outer:
        outer.watch(point)
        with tf.GradientTape(watch_accessed_variables=False) as inner:
            inner.watch(point)
            value = function(point)
        slope = inner.gradient(value, point, unconnected_gradients="zero")
        slope_of_all_chains = tf.reduce_sum(slope, list(range(point.shape.rank - 1)))
    if order == 1:
        return _parts.to_float64([value, slope])
    jacobian = functools.partial(outer.jacobian, slope_of_all_chains, point, "zero")
    try:
        rows = jacobian()
    except ValueError:  # The gradient of a recurrent layer's loop cannot be vectorised.
        rows = jacobian(experimental_use_pfor=False)
    rows = tf.broadcast_to(rows, [point.shape[-1], *point.shape])
    return _parts.to_float64([value, slope, tf.experimental.numpy.moveaxis(rows, 0, -2)])


def _sum_over_data(
    target: Target, layout: Layout, point: tf.Tensor, order: int, stride: Any = 1
) -> Parts:
    """`_derivatives` of the summed log-likelihood of every `stride`-th row."""
    chains = point.shape[:-1]

    def of_chunk(rows: tf.Tensor, is_real: tf.Tensor) -> Parts:
        batch = target.table.take(rows)

        def log_likelihood(vector: tf.Tensor) -> tf.Tensor:
            values = target.log_likelihood(layout.split(vector), batch, chains)
            return tf.reduce_sum(tf.cast(values, tf.float64) * tf.cast(is_real, tf.float64), -1)

        return _derivatives(log_likelihood, point, order)

    chunk_rows = _GRADIENT_CHUNK_ROWS
    if order == 2:
        chunk_rows = min(CHUNK_ROWS, _HESSIAN_CHUNK_ELEMENTS // layout.size)
    zeros = [tf.zeros([*chains, *[layout.size] * rank], tf.float64) for rank in range(order + 1)]
    return target.table.sum_in_chunks(of_chunk, zeros, chunk_rows=chunk_rows, stride=stride)


def _dot(first: Parts, second: Parts) -> tf.Tensor:
    pairs = zip(first, second, strict=True)
    return tf.add_n([tf.reduce_sum(tf.convert_to_tensor(a) * b) for a, b in pairs])


def _energies(
    target: Target, layout: Layout, like: tf.Tensor, order: int
) -> Callable[[int], _Energy]:
    """A function from a stride to the energy that is estimated from every `stride`-th row."""

    @functools.partial(tf.function, autograph=False)
    def differentiate(point: tf.Tensor, stride: tf.Tensor) -> Parts:
        prior = _derivatives(
            lambda vector: target.log_prior(layout.split(vector), like.shape[:-1]), point, order
        )
        sums = _sum_over_data(target, layout, point, order, stride)
        return [-a - b * tf.cast(stride, tf.float64) for a, b in zip(prior, sums, strict=True)]

    @functools.lru_cache(maxsize=3)  # SciPy asks for each derivative separately.
    def evaluate(raw_point: bytes, stride: int) -> list[np.ndarray]:
        point = tf.constant(np.frombuffer(raw_point), like.dtype, like.shape)
        terms = differentiate(point, tf.constant(stride))
        arrays = [t.numpy().reshape([layout.size] * rank) for rank, t in enumerate(terms)]
        if all(np.isfinite(array).all() for array in arrays):
            return arrays
        # SciPy steps back from an infinite value, but stops at a derivative that is not finite.
        return [np.array(np.inf), *(np.ones_like(array) for array in arrays[1:])]

    return lambda stride: lambda point: evaluate(point.tobytes(), stride)


def _minimize(energy: _Energy, start: np.ndarray, order: int, max_iterations: int) -> Any:
    def stop_when_close(intermediate_result: Any) -> None:
        if _newton_distance(energy, intermediate_result.x) < _CONVERGED_DISTANCE:
            raise StopIteration

    options = {"maxiter": max_iterations, "gtol": 1e-12}
    if order == 1:
        settings: dict[str, Any] = {"method": "L-BFGS-B", "options": options | {"ftol": 1e-13}}
    else:
        settings = {
            "method": "trust-exact",
            "hess": lambda point: energy(point)[2],
            "callback": stop_when_close,
            "options": options | {"max_trust_radius": 1e12},
        }
    return optimize.minimize(
        lambda point: float(energy(point)[0]), start, jac=lambda p: energy(p)[1], **settings
    )


def _newton_distance(energy: _Energy, point: np.ndarray) -> float:
    """The length of the next Newton step, in posterior standard deviations."""
    _, slope, hessian = energy(point)
    covariance = _inverse(hessian)
    return math.inf if covariance is None else math.sqrt(abs(slope @ covariance @ slope))


def _inverse(hessian: np.ndarray) -> np.ndarray | None:
    try:
        factor = linalg.cho_factor((hessian + hessian.T) / 2)
    except linalg.LinAlgError:
        return None
    return linalg.cho_solve(factor, np.eye(len(hessian)))
