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

from tfp_bdl._backend import ops
from tfp_bdl._base import DType, Tensor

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
    information: Tensor  # I
    prior_curvature: Tensor  # L, always diagonal.
    age: Tensor  # How many batches I rests on.
    gain: Tensor  # Multiplies the drift during the warm-up.
    direction: Tensor  # The previous F^-1 S.
    overshoot: Tensor  # Estimates the share by which the variances are too large.


class Observation(NamedTuple):
    """What a batch shows at the current position."""

    score: Tensor  # S
    covariance: Tensor  # Of its examples' log-likelihood gradients.
    prior_curvature: Tensor
    batch_size: Tensor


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


def initial_state(position: Tensor, *, diagonal: bool) -> FisherState:
    vector, scalar = ops.zeros_like(position), ops.zeros_like(position[..., 0])
    matrix = vector if diagonal else ops.diag(vector)
    return FisherState(matrix, vector, scalar, scalar, vector, scalar)


def scatter(centred: Tensor, *, diagonal: bool) -> Tensor:
    """The sum of the outer products of the rows of `[..., examples, size]`."""
    return ops.sum(ops.square(centred), -2) if diagonal else ops.inner_products(centred, centred)


def covariance(gradients: Tensor, *, diagonal: bool) -> Tensor:
    """The sample covariance of `[..., examples, size]`; zero for a single example."""
    centred = gradients - ops.mean(gradients, -2, keepdims=True)
    degrees = ops.maximum(ops.dynamic_shape(gradients)[-2] - 1, 1)
    return scatter(centred, diagonal=diagonal) / ops.cast(degrees, ops.dtype_of(gradients))


def prior_terms(
    score_fn: Callable[[Tensor], Tensor],
    position: Tensor,
    noise: Tensor,
    gradient_with_aux: Callable[..., tuple[Tensor, Tensor]],
) -> tuple[Tensor, Tensor]:
    """A log prior's gradient, and its curvature along each axis.

    The curvature is |H p / p|, for the Hessian H and a random probe p made from `noise`. That is
    exact if the elements are independent. If not, the probe's random signs keep the terms of a row
    of H from cancelling, and the mean over steps is at least the diagonal.

    `gradient_with_aux` is that of the tensors' library, which for a kernel need not be Keras's.
    """
    probe = ops.where(noise < 0, noise - 1, noise + 1)
    product, score = gradient_with_aux(lambda at: (score_fn(at),) * 2, position, probe)
    curvature = ops.abs(product / probe)
    # A Laplace prior has no curvature away from zero. Its Fisher information, the squared score,
    # stands in.
    return score, ops.where(curvature > 0, curvature, ops.square(score))


def step(
    state: FisherState,
    seen: Observation,
    noise: tuple[Tensor, Tensor],
    *,
    num_data: int,
    alpha: Tensor,
    progress: Tensor,
    epoch_noise: Tensor | None = None,
) -> tuple[Tensor, FisherState]:
    """The displacement and the next state. `progress` through the warm-up is 1 or more after it.

    `noise` is two standard normal draws. `epoch_noise` is a third, held for a whole epoch, for
    batches that are a shuffled pass over the data. Their errors sum to zero, which at alpha = 0
    more than halves the variance; this draw puts back the missing mean, of covariance N I.
    """
    gamma = (num_data + seen.batch_size) / seen.batch_size
    rate = ops.minimum(_FORGETTING / (state.age + 1), 1)
    information = _blend(
        state.information, seen.covariance, ops.where(seen.batch_size > 1, rate, 0)
    )
    prior_curvature = _blend(state.prior_curvature, seen.prior_curvature, rate)

    is_diagonal = len(information.shape) == len(seen.score.shape)
    precision = num_data * information
    damping = _damping(precision, prior_curvature, seen.batch_size / rate, progress, is_diagonal)
    root = _Root(precision, damping, is_diagonal)
    kick = alpha * ops.sqrt(gamma) * root.times(noise[0])
    kick += ops.sqrt((gamma - 1) * damping) * noise[1]
    if epoch_noise is not None:
        kick += _Root(precision, _jitter(precision, is_diagonal), is_diagonal).times(epoch_noise)
    direction, diffusion = root.solve(seen.score / gamma, kick / gamma)

    gain, is_travelling = _next_gain(
        state.gain, seen.score, direction, state.direction, gamma=gamma, num_data=num_data
    )
    gain = ops.where(progress < 1, gain, 1)
    age = ops.where(
        is_travelling & (progress < 1), ops.minimum(state.age, _AGE_WHILE_FAR), state.age
    )
    factor = gain[..., None]
    move = factor * direction + ops.sqrt(ops.minimum(factor, 1)) * diffusion
    # S . F^-1 S averages 1 per dimension unless the curvature is more than F allows for.
    excess = (ops.mean(seen.score * direction, -1) - 1) / (1 + ops.square(alpha))
    overshoot = _blend(
        state.overshoot, excess, ops.where(progress >= 1, ops.minimum(rate, 0.01), 0)
    )
    state = FisherState(information, prior_curvature, age + 1, gain, direction, overshoot)
    return 2 / (1 + ops.square(alpha)) * move, state


def warm_up_progress(step: Tensor, length: int, dtype: DType) -> Tensor:
    """The share of the warm-up that lies before `step`."""
    return ops.where(step < length, ops.cast(step, dtype) / max(length, 1), 1)


def _warm_up_damping(progress: Tensor) -> Tensor:
    """The multiple of its own diagonal to add to the matrix.

    Far from the mode the off-diagonal terms mislead: steps along them can shrink a learned noise
    scale until a few rows are outliers whose gradients swamp the rest. A large diagonal that decays
    phases those terms in.
    """
    return ops.where(progress < 1, _FIRST_DAMPING * ops.exp(-_DAMPING_DECAY * progress), 0)


def _next_gain(
    gain: Tensor,
    score: Tensor,
    direction: Tensor,
    previous_direction: Tensor,
    *,
    gamma: Tensor,
    num_data: int,
) -> tuple[Tensor, Tensor]:
    """The gain that multiplies the drift, and whether it is well above its floor.

    The gain rises while successive scores agree by more than they would in equilibrium, which
    shows that the chain is still approaching the mode. Otherwise the gain falls back to a floor,
    which is 1 near the mode. Elsewhere the floor gives the short, safe step that the gradients'
    second moment would give in place of their covariance.
    """
    size = score.shape[-1]
    signal = ops.maximum(ops.sum(score * direction, -1) - size, 0)
    floor = 1 / (1 + signal * gamma / num_data)
    agrees = ops.sum(score * previous_direction, -1) > 2 * (size**0.5 + size / gamma)
    gain = ops.where(agrees, gain * _GAIN_RISE, gain * _GAIN_FALL)
    return ops.clip(gain, floor, _LARGEST_GAIN), gain > 2 * floor


class _Root:
    """The Cholesky factor of `matrix + diag(extra)`."""

    def __init__(self, matrix: Tensor, extra: Tensor, is_diagonal: bool) -> None:
        self._is_diagonal = is_diagonal
        if is_diagonal:
            self._factor = ops.sqrt(matrix + extra)
        else:
            self._factor = ops.cholesky(matrix + ops.diag(extra))

    def times(self, vector: Tensor) -> Tensor:
        if self._is_diagonal:
            return self._factor * vector
        return ops.matmul(self._factor, vector[..., None])[..., 0]

    def solve(self, *vectors: Tensor) -> list[Tensor]:
        """The whole matrix's inverse times each vector."""
        if self._is_diagonal:
            return [vector / ops.square(self._factor) for vector in vectors]
        return ops.unstack(ops.cholesky_solve(self._factor, ops.stack(vectors, -1)), axis=-1)


def _blend(old: Tensor, new: Tensor, rate: Tensor) -> Tensor:
    rate = ops.reshape(rate, [*rate.shape, *[1] * (len(old.shape) - len(rate.shape))])
    return (1 - rate) * old + rate * new


def _damping(
    precision: Tensor,
    prior_curvature: Tensor,
    examples: Tensor,
    progress: Tensor,
    is_diagonal: bool,
) -> Tensor:
    """What is added to the diagonal: L, and enough more that F can be inverted."""
    diagonal = precision if is_diagonal else ops.diagonal(precision)
    damping = prior_curvature + _jitter(precision, is_diagonal)
    if not is_diagonal:
        # I is singular while it rests on fewer examples than it has dimensions.
        singularity = ops.exp(-examples / diagonal.shape[-1])
        damping += (singularity + _warm_up_damping(progress))[..., None] * diagonal
    return ops.where(diagonal + prior_curvature > 0, damping, 1)


def _jitter(precision: Tensor, is_diagonal: bool) -> Tensor:
    """What keeps rounding from breaking a Cholesky factorisation."""
    limits = np.finfo(ops.dtype_of(precision))
    if is_diagonal:
        return ops.zeros_like(precision)
    diagonal = ops.diagonal(precision)
    return float(4 * limits.eps * diagonal.shape[-1] ** 0.5) * diagonal + float(limits.tiny**0.5)
