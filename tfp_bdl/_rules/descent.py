"""The optimising stage of `AutoSGHMC`: Muon for convolutions and attention, and Adam elsewhere.

Muon (Jordan et al. 2024) replaces Adam's direction for a kernel by the nearest orthogonal matrix,
so that every direction learns at the same speed. Four things are added, so that nothing needs
tuning:

- The learning rate is relative to the size of a variable's weights. So it suits any loss, and
  layers whose scale a normalisation cancels.
- The prior acts as a decoupled weight decay, just strong enough to keep the weights at its scale.
- The gradient gets the noise of Langevin dynamics at part of the chain's temperature. That keeps
  the stage from fitting the data's noise, as early stopping would.
- A cold chain has little of that noise, and hardly feels a prior that is not tempered. A further
  decay then takes their place. It also removes the random initial weights wherever the data says
  nothing, as in the embeddings of rare words.
"""

import math
from collections.abc import Sequence

from tfp_bdl._backend import ops
from tfp_bdl._base import Tensor
from tfp_bdl._rules.rule import Step

_MOMENTUM = 0.9
_LONGEST_WARM_UP = 100
# At the peak rate, a random walk as long as the stage would have this many times the weights'
# variance. So a longer stage takes smaller steps, and any stage can forget its start.
_TURNOVER = 12.0
_LARGEST_RELATIVE_RATE = 0.2
_SIZE_OF_A_VECTOR = 0.1  # A bias starts at 0 and a gain at 1, which says nothing of their steps.
_SMALLEST_MATRIX = 0.01
_SHARE_OF_DISTANCE = 0.25
_DECAY = 0.75  # Independent steps would need 0.5, but successive gradients agree, and go further.
_SHARE_OF_TEMPERATURE = 0.2  # At the whole temperature, a chain is slow to find a close fit.
_COLDEST_FOR_DECAY = 1e-6
_MOST_DECAY = 0.25  # Of the relative rate. With more, a short stage shrinks the network to nothing.

# The polynomial of Jordan et al. Five rounds of it bring the singular values near 1.
_NEWTON_SCHULZ, _ROUNDS = (3.4445, -4.775, 2.0315), 5
_SHORTEST_SIDE = 16
_TINY = 1e-30


def peak_rate(weights: Tensor, origin: Tensor, step: Step, length: Tensor) -> Tensor:
    """Each variable's largest learning rate, in a stage of `length` steps."""
    is_matrix = _is_matrix(weights, step)
    initial = ops.maximum(_root_mean_square(origin, step), _SMALLEST_MATRIX)
    size = ops.minimum(is_matrix * initial + (1 - is_matrix) * _SIZE_OF_A_VECTOR, step.prior_scale)
    # A variable that has far to go speeds up as it goes.
    size = ops.maximum(size, _SHARE_OF_DISTANCE * _root_mean_square(weights - origin, step))
    return size * _relative_rate(length)


def share_of_peak(age: Tensor, length: Tensor) -> Tensor:
    """A short warm-up, and then a straight line down. It is above 0 throughout the stage."""
    warmth = ops.minimum((age + 1) / ops.minimum(length / 10, _LONGEST_WARM_UP), 1)
    return warmth * (1 - age / length)


def cold_decay(
    weights: Tensor, temperature: Tensor, share: Tensor, length: Tensor, step: Step
) -> Tensor:
    """What one step takes off a kernel, so that the stage shrinks it by the factor `temperature`.

    That is on the user's scale, and `share` is `share_of_peak`. The decay falls faster than the
    learning rate does, so the stage still ends at a mode. At 0, a chain is a plain optimizer.
    """
    in_all = ops.where(temperature > 0, -ops.log(ops.clip(temperature, _COLDEST_FOR_DECAY, 1)), 0)
    peak = ops.minimum(3 * in_all / length, _MOST_DECAY * _relative_rate(length))
    return peak * ops.square(share) * step.may_shrink * _is_matrix(weights, step) * weights


def descend(
    direction: Tensor, gradient: Tensor, variance: Tensor, noise: Tensor, rate: Tensor, step: Step
) -> tuple[Tensor, Tensor]:
    """The displacement, and the next `direction`, which is the running mean of minus the gradient.

    `variance` is that of the gradient's minibatch noise.
    """
    # Langevin dynamics with the step size rate / deviation needs a gradient whose noise has the
    # variance 2 temperature deviation / rate. This solves for the deviation of both noises.
    heat = _SHARE_OF_TEMPERATURE * step.temperature / rate
    deviation = heat + ops.sqrt(ops.square(heat) + variance + _TINY)
    pull = ops.sqrt(2 * heat * deviation) * noise - gradient
    direction = _MOMENTUM * direction + (1 - _MOMENTUM) * pull
    ahead = _MOMENTUM * direction + (1 - _MOMENTUM) * pull  # Nesterov's momentum.
    move = step.by_variable(_orthogonalised, ops.clip(ahead / deviation, -1, 1))
    # The gradient has the prior's pull against the added noise. This is that against the batches'.
    decay = _DECAY * rate * (1 - 2 * heat / deviation) * step.prior_offset / step.prior_scale**2
    return rate * (move - ops.clip(decay, -1, 1)), direction


def _orthogonalised(values: Tensor, shape: Sequence[int]) -> Tensor:
    """The values with their norm spread evenly over their directions, if that is worth its cost."""
    sides = [math.prod(shape[:-1]), *shape[-1:]]
    # It would take longer than a dense kernel's gradient, which is no sum over positions.
    if len(shape) < 3 or min(sides) < _SHORTEST_SIDE:
        return values
    linear, cubic, quintic = _NEWTON_SCHULZ

    def one_round(count: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
        is_tall = sides[0] >= sides[1]
        transposed = ops.swapaxes(matrix, 1, 2)
        gram = transposed @ matrix if is_tall else matrix @ transposed
        terms = cubic * gram + quintic * gram @ gram
        return count + 1, linear * matrix + (matrix @ terms if is_tall else terms @ matrix)

    matrix = ops.reshape(values, [-1, *sides])  # The first axis is for separate chains.
    norm = _norm(matrix)
    start = ops.cast(0, "int32"), matrix / norm
    _, matrix = ops.while_loop(lambda count, _: count < _ROUNDS, one_round, start)
    return ops.reshape(matrix * (norm / _norm(matrix)), values.shape)


def _relative_rate(length: Tensor) -> Tensor:
    return ops.minimum(ops.sqrt(_TURNOVER / length), _LARGEST_RELATIVE_RATE)


def _is_matrix(values: Tensor, step: Step) -> Tensor:
    return step.by_shape(lambda shape: len(shape) > 1, values)


def _norm(matrices: Tensor) -> Tensor:
    return ops.sqrt(ops.sum(ops.square(matrices), [1, 2], keepdims=True) + _TINY)


def _root_mean_square(values: Tensor, step: Step) -> Tensor:
    return ops.sqrt(step.mean(ops.square(values)))
