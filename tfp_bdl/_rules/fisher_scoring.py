"""Stochastic gradient Fisher scoring (Ahn, Korattikara & Welling 2012), on flat vectors.

With N examples, batches of n drawn with replacement, I the running covariance of the examples'
gradients, L the prior's curvature and S the batch's estimate of the log posterior's gradient:

    gamma = (N + n) / n,  F = gamma (N I + L)
    displacement = 2 / (1 + alpha^2) F^-1 (S + z),  z ~ Normal(0, alpha^2 F + (gamma - 1) L)

The paper has L = 0, and then F is singular wherever the data say nothing. The prior's gradient has
no batch noise, so the last term of z supplies it. A Gaussian posterior of precision N I + L is then
stationary at every alpha.

Far from the mode, the covariance of the examples' gradients is not the curvature. If it is far
larger, the steps are too short; if it is nearly singular, they are too long. So a warm-up scales
the drift by a gain and damps the matrix. Neither acts after the warm-up.

Leading axes are chains. A matrix is `[..., size, size]` or, if diagonal, `[..., size]`.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfp_bdl._base import DType

_MOST_DIMENSIONS = 2000

# The t-th batch enters I with weight 8 / t. With the paper's 1 / t, a bad start's gradients would
# dominate I for very long.
_FORGETTING = 8.0
# Far from the mode the covariance changes fast, so there a new batch keeps a weight near 1 / 4.
_AGE_WHILE_FAR = 4 * _FORGETTING
_HARMLESS_OVERSHOOT = 0.3
_GAIN_RISE, _GAIN_FALL, _LARGEST_GAIN = 1.2, 0.5, 1e9
_FIRST_DAMPING, _DAMPING_DECAY = 10.0, 40.0


class FisherState(NamedTuple):
    information: tf.Tensor  # I
    prior_curvature: tf.Tensor  # L, always diagonal.
    age: tf.Tensor  # How many batches I rests on.
    gain: tf.Tensor  # Multiplies the drift during the warm-up.
    direction: tf.Tensor  # The previous F^-1 S.
    overshoot: tf.Tensor  # Estimates the share by which the variances are too large.


class Observation(NamedTuple):
    """What a batch shows at the current position."""

    score: tf.Tensor  # S
    covariance: tf.Tensor  # Of its examples' log-likelihood gradients.
    prior_curvature: tf.Tensor
    batch_size: tf.Tensor


def check_dimension(size: int, *, diagonal: bool) -> None:
    if not diagonal and size > _MOST_DIMENSIONS:
        raise ValueError(
            f"The full Fisher matrix is limited to {_MOST_DIMENSIONS} dimensions, since every step "
            f"factorises it. Pass `diagonal=True`. Received: {size} dimensions"
        )


def describe_overshoot(overshoot: np.ndarray) -> str | None:
    """What to tell the user, if the steps are too long."""
    if not np.max(overshoot) > _HARMLESS_OVERSHOOT:
        return None
    return (
        "Fisher scoring's steps overshoot, or it has not reached the mode: the variances look "
        f"{1 + np.max(overshoot):.2g} times too large. Raise `alpha` or `adaptation_steps`; and if "
        "the likelihood's noise is fixed above the real noise, learn it instead."
    )


def initial_state(position: tf.Tensor, *, diagonal: bool) -> FisherState:
    vector, scalar = tf.zeros_like(position), tf.zeros(position.shape[:-1], position.dtype)
    matrix = vector if diagonal else tf.linalg.diag(vector)
    return FisherState(matrix, vector, scalar, scalar, vector, scalar)


def covariance(gradients: tf.Tensor, *, diagonal: bool) -> tf.Tensor:
    """The sample covariance of `[..., examples, size]`; zero for a single example."""
    centred = gradients - tf.reduce_mean(gradients, -2, keepdims=True)
    degrees = tf.cast(tf.maximum(tf.shape(gradients)[-2] - 1, 1), gradients.dtype)
    if diagonal:
        return tf.reduce_sum(tf.square(centred), -2) / degrees
    return tf.matmul(centred, centred, transpose_a=True) / degrees


def prior_terms(
    score_fn: Callable[[tf.Tensor], tf.Tensor], position: tf.Tensor, noise: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """A log prior's gradient, and its curvature along each axis.

    The curvature is |H p / p|, for the Hessian H and a random probe p made from `noise`. That is
    exact if the elements are independent. If not, the probe's random signs keep the terms of a row
    of H from cancelling, and the mean over steps is at least the diagonal.
    """
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(position)
        score = score_fn(position)
    probe = tf.where(noise < 0, noise - 1, noise + 1)
    curvature = tf.abs(tape.gradient(score, position, probe, unconnected_gradients="zero") / probe)
    # A Laplace prior has no curvature away from zero. Its Fisher information, the squared score,
    # stands in.
    return score, tf.where(curvature > 0, curvature, tf.square(score))


def step(
    state: FisherState,
    seen: Observation,
    noise: tuple[tf.Tensor, tf.Tensor],
    *,
    num_data: int,
    alpha: tf.Tensor,
    progress: tf.Tensor,
    epoch_noise: tf.Tensor | None = None,
) -> tuple[tf.Tensor, FisherState]:
    """The displacement and the next state. `progress` through the warm-up is 1 or more after it.

    `noise` is two standard normal draws. `epoch_noise` is a third, held for a whole epoch, for
    batches that are a shuffled pass over the data. Their errors sum to zero, which at alpha = 0
    more than halves the variance; this draw puts back the missing mean, of covariance N I.
    """
    gamma = (num_data + seen.batch_size) / seen.batch_size
    rate = tf.minimum(_FORGETTING / (state.age + 1), 1)
    information = _blend(state.information, seen.covariance, tf.where(seen.batch_size > 1, rate, 0))
    prior_curvature = _blend(state.prior_curvature, seen.prior_curvature, rate)

    is_diagonal = information.shape.rank == seen.score.shape.rank
    precision = num_data * information
    damping = _damping(precision, prior_curvature, seen.batch_size / rate, progress, is_diagonal)
    root = _Root(precision, damping, is_diagonal)
    kick = alpha * tf.sqrt(gamma) * root.times(noise[0]) + tf.sqrt((gamma - 1) * damping) * noise[1]
    if epoch_noise is not None:
        kick += _Root(precision, _jitter(precision, is_diagonal), is_diagonal).times(epoch_noise)
    direction, diffusion = root.solve(seen.score / gamma, kick / gamma)

    gain, is_travelling = _next_gain(
        state.gain, seen.score, direction, state.direction, gamma=gamma, num_data=num_data
    )
    gain = tf.where(progress < 1, gain, 1)
    age = tf.where(is_travelling & (progress < 1), tf.minimum(state.age, _AGE_WHILE_FAR), state.age)
    factor = gain[..., tf.newaxis]
    move = factor * direction + tf.sqrt(tf.minimum(factor, 1)) * diffusion
    # S . F^-1 S averages 1 per dimension unless the curvature is more than F allows for.
    excess = (tf.reduce_mean(seen.score * direction, -1) - 1) / (1 + tf.square(alpha))
    overshoot = _blend(state.overshoot, excess, tf.where(progress >= 1, tf.minimum(rate, 0.01), 0))
    state = FisherState(information, prior_curvature, age + 1, gain, direction, overshoot)
    return 2 / (1 + tf.square(alpha)) * move, state


def warm_up_progress(step: tf.Tensor, length: int, dtype: DType) -> tf.Tensor:
    """The share of the warm-up that lies before `step`."""
    return tf.where(step < length, tf.cast(step, dtype) / max(length, 1), 1)


def _warm_up_damping(progress: tf.Tensor) -> tf.Tensor:
    """The multiple of its own diagonal to add to the matrix.

    Far from the mode the off-diagonal terms mislead: steps along them can shrink a learned noise
    scale until a few rows are outliers whose gradients swamp the rest. A large diagonal that decays
    phases those terms in.
    """
    return tf.where(progress < 1, _FIRST_DAMPING * tf.exp(-_DAMPING_DECAY * progress), 0)


def _next_gain(
    gain: tf.Tensor,
    score: tf.Tensor,
    direction: tf.Tensor,
    previous_direction: tf.Tensor,
    *,
    gamma: tf.Tensor,
    num_data: int,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The gain that multiplies the drift, and whether it is well above its floor.

    The gain rises while successive scores agree by more than they would in equilibrium, which
    shows that the chain is still approaching the mode. Otherwise the gain falls back to a floor,
    which is 1 near the mode. Elsewhere the floor gives the short, safe step that the gradients'
    second moment would give in place of their covariance.
    """
    size = score.shape[-1]
    signal = tf.maximum(tf.reduce_sum(score * direction, -1) - size, 0)
    floor = 1 / (1 + signal * gamma / num_data)
    agrees = tf.reduce_sum(score * previous_direction, -1) > 2 * (size**0.5 + size / gamma)
    gain = tf.where(agrees, gain * _GAIN_RISE, gain * _GAIN_FALL)
    return tf.clip_by_value(gain, floor, _LARGEST_GAIN), gain > 2 * floor


class _Root:
    """The Cholesky factor of `matrix + diag(extra)`."""

    def __init__(self, matrix: tf.Tensor, extra: tf.Tensor, is_diagonal: bool) -> None:
        self._is_diagonal = is_diagonal
        if is_diagonal:
            self._factor = tf.sqrt(matrix + extra)
        else:
            self._factor = tf.linalg.cholesky(matrix + tf.linalg.diag(extra))

    def times(self, vector: tf.Tensor) -> tf.Tensor:
        if self._is_diagonal:
            return self._factor * vector
        return tf.linalg.matvec(self._factor, vector)

    def solve(self, *vectors: tf.Tensor) -> list[tf.Tensor]:
        """The whole matrix's inverse times each vector."""
        if self._is_diagonal:
            return [vector / tf.square(self._factor) for vector in vectors]
        return tf.unstack(tf.linalg.cholesky_solve(self._factor, tf.stack(vectors, -1)), axis=-1)


def _blend(old: tf.Tensor, new: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
    rate = tf.reshape(rate, [*rate.shape, *[1] * (old.shape.rank - rate.shape.rank)])
    return (1 - rate) * old + rate * new


def _damping(
    precision: tf.Tensor,
    prior_curvature: tf.Tensor,
    examples: tf.Tensor,
    progress: tf.Tensor,
    is_diagonal: bool,
) -> tf.Tensor:
    """What is added to the diagonal: L, and enough more that F can be inverted."""
    diagonal = precision if is_diagonal else tf.linalg.diag_part(precision)
    damping = prior_curvature + _jitter(precision, is_diagonal)
    if not is_diagonal:
        # I is singular while it rests on fewer examples than it has dimensions.
        singularity = tf.exp(-examples / diagonal.shape[-1])
        damping += (singularity + _warm_up_damping(progress))[..., tf.newaxis] * diagonal
    return tf.where(diagonal + prior_curvature > 0, damping, 1)


def _jitter(precision: tf.Tensor, is_diagonal: bool) -> tf.Tensor:
    """What keeps rounding from breaking a Cholesky factorisation."""
    limits = np.finfo(precision.dtype.as_numpy_dtype)
    if is_diagonal:
        return tf.zeros_like(precision)
    diagonal = tf.linalg.diag_part(precision)
    return float(4 * limits.eps * diagonal.shape[-1] ** 0.5) * diagonal + float(limits.tiny**0.5)
