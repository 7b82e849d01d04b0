"""Finding the posterior's mode, about which control variates expand."""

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
from tfp_bdl._base import Nest, TensorLike, checks, warn
from tfp_bdl.mcmc import _expansion, _parts, _randomness
from tfp_bdl.mcmc._density import Target
from tfp_bdl.mcmc._parts import (
    Bijectors,
    ChainState,
    LogLikelihoodFn,
    LogPriorFn,
    NewStateFn,
    Parts,
)

_WARM_START_ROWS = 20_000
_CLOSE_ENOUGH = 0.02  # Posterior standard deviations.
_TOO_FAR = 1.0

Energy = Callable[[np.ndarray], list[np.ndarray]]


@dataclasses.dataclass(frozen=True, eq=False)
class Mode:
    """The result of `find_mode`.

    Attributes:
        state: The mode, in the structure of the initial state.
        covariance: The inverse of the negative Hessian there, over all the parts flattened and
            before any bijector. None at order 1, or if that matrix is not positive definite.
    """

    state: ChainState
    covariance: np.ndarray | None
    _layout: Layout = dataclasses.field(repr=False)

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
        log_prior_fn: `(*state_parts) -> [*chains]`, or a Python number for a flat prior.
        log_likelihood_fn: `(*state_parts, batch) -> [*chains, examples]`.
        data: A nest of equally long arrays. `batch` is some of its rows, in its structure.
        initial_state: Where to start: the state of one chain, in float32 or float64.
        bijector: From an unconstrained space to the state's; one, or one per part. The mode is then
            that of the unconstrained density.
        order: 2 is Newton's method in a trust region, for up to 2,000 dimensions. 1 is L-BFGS,
            which needs no second derivative and gives no covariance.
        max_iterations: The most for each of the two optimisations.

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
    order = _expansion.check_order("order", order, layout.size)
    max_iterations = checks.integer("max_iterations", max_iterations)
    vector = layout.flatten(start)
    energy_on = _energies(target, layout, vector, order)

    point = vector.numpy().astype(np.float64).ravel()
    for stride in [size // _WARM_START_ROWS] * (size >= 4 * _WARM_START_ROWS) + [1]:
        energy = energy_on(stride)
        if not np.isfinite(energy(point)[0]):
            raise ValueError(
                "The log density and its derivatives must be finite at `initial_state`."
            )
        result = _minimize(energy, point, order, max_iterations)
        point = result.x

    covariance = None if order == 1 else _inverse(energy(point)[2])
    is_near = _distance(energy, point) < _TOO_FAR if order == 2 else result.nit < max_iterations
    if not is_near:
        warn(
            f"`find_mode` did not reach a smooth maximum in {result.nit} iterations "
            f"({result.message}). Control variates help less, the farther off they are centred."
        )
    parts = target.constrain(layout.split(tf.constant(point, vector.dtype, vector.shape)))
    return Mode(tf.nest.pack_sequence_as(initial_state, parts), covariance, layout)


def _energies(target: Target, layout: Layout, like: tf.Tensor, order: int) -> Any:
    """Per stride, the negative log density and its derivatives as SciPy takes them."""

    @functools.partial(tf.function, autograph=False)
    def differentiate(point: tf.Tensor, stride: tf.Tensor) -> Parts:
        prior = _expansion.derivatives(
            lambda vector: target.log_prior(layout.split(vector), like.shape[:-1]), point, order
        )
        sums = _expansion.sum_over_data(target, layout, point, order, stride)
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


def _minimize(energy: Energy, start: np.ndarray, order: int, max_iterations: int) -> Any:
    def stop_when_close(intermediate_result: Any) -> None:
        if _distance(energy, intermediate_result.x) < _CLOSE_ENOUGH:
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


def _distance(energy: Energy, point: np.ndarray) -> float:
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
