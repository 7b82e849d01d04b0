"""The KL between two SDEs that differ in their drift alone, by Girsanov's theorem."""

from typing import Any

import numpy as np

from tfp_bdl._backend import compiling, ops
from tfp_bdl._base import Nest, Tensor, checks
from tfp_bdl.sde import _solve
from tfp_bdl.sde._backend import primitives
from tfp_bdl.sde._equation import Diffusion, DiffusionLike, DriftFn, Equation, Scales, checked_drift
from tfp_bdl.sde._results import Results
from tfp_bdl.sde._state import Parts, Structure, row_lengths

_RESIDUAL_TOLERANCE = 1e-4  # Relative to the difference of the drifts.


@compiling.without_autograph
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
) -> tuple[Results, Tensor]:
    """Solves as `solve` does, and sums the KL from a prior with another drift along the path.

    With u such that diffusion u = drift - prior drift, the KL is the mean over paths of the
    integral of |u|^2 / 2 dt, in either calculus. It is the penalty in the ELBO of a latent SDE:
    Li, Wong, Chen & Duvenaud 2020, [Scalable Gradients for Stochastic Differential
    Equations](https://arxiv.org/abs/2001.01328).

    Drifts that differ by 1, under a diffusion of 0.5, are 2 nats apart in each unit of time:

    >>> import numpy as np, tfp_bdl as bdl
    >>> posterior, prior = (lambda t, y: 1 - y), (lambda t, y: -y)
    >>> results, kl = bdl.sde.solve_with_kl(
    ...     posterior, prior, 0.5, np.zeros(3, "float32"), batch_ndims=1, step_size=0.1, seed=0
    ... )
    >>> np.round(kl, 3).tolist()
    [[2.0, 2.0, 2.0]]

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

    no_kl = _per_path(ops.zeros_like(structure.initial[0]), int(batch_ndims))
    equation = Equation(with_kl, shared, structure.initial, totals=[no_kl])
    results = _solve.solve_equation(equation, **options)
    *states, kl = results.states
    return results._replace(states=structure.pack(states)), kl


class _DriftGap:
    """The difference of two drifts, and how much of it may be their rounding."""

    def __init__(self, drift: Tensor, prior: Tensor) -> None:
        self.value = drift - prior
        self.rounding = 8 * float(np.finfo(ops.dtype_of(drift)).eps) * (abs(drift) + abs(prior))


def _diagonal_rate(gaps: list[_DriftGap], scales: Scales, batch_ndims: int) -> Tensor:
    total = 0
    for position, gap in enumerate(gaps):
        scale = scales.get(position, ops.zeros([], gap.value.dtype))
        is_noiseless = ops.equal(scale, 0)
        control = ops.where(is_noiseless, ops.zeros_like(gap.value), gap.value)
        control /= ops.where(is_noiseless, ops.ones_like(scale), scale)
        is_unreachable = is_noiseless & ~(abs(gap.value) <= gap.rounding)
        total += _per_path(
            ops.square(control) / 2 + _infinite_if(is_unreachable, control), batch_ndims
        )
    return total


def _general_rate(gaps: list[_DriftGap], scales: Scales, batch_ndims: int) -> Tensor:
    noiseless = [gap for position, gap in enumerate(gaps) if position not in scales]
    total = _diagonal_rate(noiseless, {}, batch_ndims)
    if not scales:
        return total
    rows = [g + ops.zeros_like(gaps[i].value)[..., None] for i, g in scales.items()]
    value = ops.concatenate([gaps[position].value for position in scales], -1)
    rounding = ops.concatenate([gaps[position].rounding for position in scales], -1)
    rate = _least_norm_rate(
        *(ops.cast(x, "float64") for x in (ops.concatenate(rows, -2), value, rounding))
    )
    return total + _per_path(ops.cast(rate, value.dtype), batch_ndims)


def _least_norm_rate(matrix: Tensor, gap: Tensor, rounding: Tensor) -> Tensor:
    """|u|^2 / 2 of the shortest u with `matrix` u = `gap`; infinite if there is none."""
    lengths = ops.stop_gradient(row_lengths(matrix))  # So that the rows' units do not matter.
    is_noiseless = ops.equal(lengths, 0)
    is_unreachable = is_noiseless & ~(abs(gap) <= rounding)
    weights = ops.where(is_noiseless, 0.0, 1 / lengths)
    matrix, gap, rounding = matrix * weights[..., None], gap * weights, rounding * weights
    control = primitives.shortest_solution(matrix, gap)
    miss = row_lengths(ops.sum(matrix * control[..., None, :], -1) - gap)
    allowed = _RESIDUAL_TOLERANCE * row_lengths(gap) + row_lengths(rounding)
    is_unreachable = ops.any(is_unreachable, -1) | (miss > allowed)
    return ops.sum(ops.square(control), -1) / 2 + _infinite_if(is_unreachable, control)


def _infinite_if(condition: Tensor, like: Tensor) -> Tensor:
    return ops.cast(ops.where(condition, np.inf, 0.0), like.dtype)


def _per_path(values: Tensor, batch_ndims: int) -> Tensor:
    return ops.sum(values, list(range(batch_ndims, values.ndim)))


def _check_batch_axes(batch_ndims: Any, parts: Parts, is_general: bool) -> None:
    count = checks.integer("batch_ndims", batch_ndims, minimum=0)
    shapes = [ops.static_shape(part) for part in parts]
    is_shared = all(
        len(shape) >= count and checks.can_be_equal(shape[:count], shapes[0][:count])
        for shape in shapes
    )
    if not is_shared or (is_general and count == max(map(len, shapes))):
        rule = f"a number of leading axes that count the paths of every part, of shapes {shapes}"
        raise ValueError(checks.message("batch_ndims", rule, batch_ndims))
