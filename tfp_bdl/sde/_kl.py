"""The KL between two SDEs that differ in their drift alone, by Girsanov's theorem."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfp_bdl._base import Nest, checks
from tfp_bdl.sde import _solve
from tfp_bdl.sde._equation import Diffusion, DiffusionLike, DriftFn, Equation, Scales, checked_drift
from tfp_bdl.sde._results import Results
from tfp_bdl.sde._state import Parts, Structure

# A matrix counts as singular in directions 1e-5 times as strong as its strongest, or less.
_RIDGE = 1e-14
_RESIDUAL_TOLERANCE = 1e-4  # Relative to the difference of the drifts.


@tf.autograph.experimental.do_not_convert
def solve_with_kl(
    drift_fn: DriftFn,
    prior_drift_fn: DriftFn,
    diffusion: DiffusionLike,
    initial_state: Nest,
    *,
    batch_ndims: int = 0,
    noise: str = "additive",
    calculus: str = "ito",
    **options: Any,
) -> tuple[Results, tf.Tensor]:
    """Solves as `solve` does, and sums the KL from a prior with another drift along the path.

    With u such that diffusion u = drift - prior drift, the KL is the mean over paths of the
    integral of |u|^2 / 2 dt, in either calculus. It is the penalty in the ELBO of a latent SDE:
    Li, Wong, Chen & Duvenaud 2020, [Scalable Gradients for Stochastic Differential
    Equations](https://arxiv.org/abs/2001.01328).

    Drifts that differ by 1, under a diffusion of 0.5, are 2 nats apart in each unit of time:

    >>> import tensorflow as tf, tfp_bdl as bdl
    >>> posterior, prior = (lambda t, y: 1 - y), (lambda t, y: -y)
    >>> results, kl = bdl.sde.solve_with_kl(
    ...     posterior, prior, 0.5, tf.zeros([3]), batch_ndims=1, step_size=0.1, seed=0
    ... )
    >>> kl.numpy().round(3)
    array([[2., 2., 2.]], dtype=float32)

    Args:
        drift_fn: The drift that the paths follow.
        prior_drift_fn: The other drift, in the same form.
        diffusion: The diffusion of both SDEs, as for `solve`. Where it is zero the drifts must
            agree. Otherwise the KL is infinite, and the solve fails with `Status.NON_FINITE`.
        initial_state: The initial state of both SDEs. If the two start from different
            distributions, add the KL between those yourself.
        batch_ndims: How many leading axes of the state count separate paths. The KL is summed over
            the other axes, and over the parts.
        noise: `"additive"`, `"diagonal"` or `"general"`.
        calculus: `"ito"` or `"stratonovich"`.
        **options: The other keywords of `solve`.

    Returns:
        The `Results`, and the KL in nats from `initial_time` to each of their times:
            `[num_times, *batch axes]`.
    """
    structure = Structure(initial_state)
    drift = checked_drift("drift_fn", drift_fn, structure)
    prior_drift = checked_drift("prior_drift_fn", prior_drift_fn, structure)
    shared = Diffusion(diffusion, structure, noise, calculus)
    _check_batch_axes(batch_ndims, structure.initial, shared.is_general)
    rate_of = _general_rate if shared.is_general else _diagonal_rate

    def with_kl(t: Any, parts: Parts) -> Parts:
        state = parts[:-1]
        rates = drift(t, state)
        gaps = list(map(_DriftGap, rates, prior_drift(t, state)))
        return [*rates, rate_of(gaps, shared.at(t, state), int(batch_ndims))]

    no_kl = _per_path(tf.zeros_like(structure.initial[0]), int(batch_ndims))
    equation = Equation(with_kl, shared, structure.initial, totals=[no_kl])
    results = _solve.solve_equation(equation, **options)
    *states, kl = results.states
    return results._replace(states=structure.pack(states)), kl


class _DriftGap:
    """The difference of two drifts, and how much of it may be their rounding."""

    def __init__(self, drift: tf.Tensor, prior: tf.Tensor) -> None:
        self.value = drift - prior
        self.rounding = 8 * np.finfo(drift.dtype.as_numpy_dtype).eps * (abs(drift) + abs(prior))


def _diagonal_rate(gaps: list[_DriftGap], scales: Scales, batch_ndims: int) -> tf.Tensor:
    total = 0
    for position, gap in enumerate(gaps):
        scale = scales.get(position, tf.zeros([], gap.value.dtype))
        is_noiseless = tf.equal(scale, 0)
        control = tf.where(is_noiseless, tf.zeros_like(gap.value), gap.value)
        control /= tf.where(is_noiseless, tf.ones_like(scale), scale)
        is_unreachable = is_noiseless & ~(abs(gap.value) <= gap.rounding)
        total += _per_path(
            tf.square(control) / 2 + _infinite_if(is_unreachable, control), batch_ndims
        )
    return total


def _general_rate(gaps: list[_DriftGap], scales: Scales, batch_ndims: int) -> tf.Tensor:
    noiseless = [gap for position, gap in enumerate(gaps) if position not in scales]
    total = _diagonal_rate(noiseless, {}, batch_ndims)
    if not scales:
        return total
    rows = [g + tf.zeros_like(gaps[i].value)[..., tf.newaxis] for i, g in scales.items()]
    value = tf.concat([gaps[position].value for position in scales], -1)
    rounding = tf.concat([gaps[position].rounding for position in scales], -1)
    rate = _least_norm_rate(
        *(tf.cast(x, tf.float64) for x in (tf.concat(rows, -2), value, rounding))
    )
    return total + _per_path(tf.cast(rate, value.dtype), batch_ndims)


def _least_norm_rate(matrix: tf.Tensor, gap: tf.Tensor, rounding: tf.Tensor) -> tf.Tensor:
    """|u|^2 / 2 of the shortest u with `matrix` u = `gap`; infinite if there is none.

    A pseudo-inverse would do, but its gradient is not finite where two singular values are equal.
    """
    lengths = tf.stop_gradient(tf.norm(matrix, axis=-1))  # So that the rows' units do not matter.
    is_noiseless = tf.equal(lengths, 0)
    is_unreachable = is_noiseless & ~(abs(gap) <= rounding)
    weights = tf.math.reciprocal_no_nan(lengths)
    matrix, gap, rounding = matrix * weights[..., tf.newaxis], gap * weights, rounding * weights
    gram = tf.matmul(matrix, matrix, transpose_a=True)
    ridge = _RIDGE * tf.cast(tf.shape(matrix)[-2], tf.float64)
    root = tf.linalg.cholesky(tf.linalg.set_diag(gram, tf.linalg.diag_part(gram) + ridge))
    target = tf.linalg.matvec(matrix, gap, transpose_a=True)[..., tf.newaxis]
    control = tf.linalg.cholesky_solve(root, target)[..., 0]
    miss = tf.norm(tf.linalg.matvec(matrix, control) - gap, axis=-1)
    allowed = _RESIDUAL_TOLERANCE * tf.norm(gap, axis=-1) + tf.norm(rounding, axis=-1)
    is_unreachable = tf.reduce_any(is_unreachable, -1) | (miss > allowed)
    return tf.reduce_sum(tf.square(control), -1) / 2 + _infinite_if(is_unreachable, control)


def _infinite_if(condition: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.where(condition, np.inf, 0.0), like.dtype)


def _per_path(values: tf.Tensor, batch_ndims: int) -> tf.Tensor:
    return tf.reduce_sum(values, list(range(batch_ndims, values.shape.rank)))


def _check_batch_axes(batch_ndims: Any, parts: Parts, is_general: bool) -> None:
    count = checks.integer("batch_ndims", batch_ndims, minimum=0)
    shapes = [part.shape for part in parts]
    is_shared = all(
        shape.rank >= count and shape[:count].is_compatible_with(shapes[0][:count])
        for shape in shapes
    )
    if not is_shared or (is_general and count == max(shape.rank for shape in shapes)):
        rule = f"a number of leading axes that count the paths of every part, of shapes {shapes}"
        raise ValueError(checks.message("batch_ndims", rule, batch_ndims))
