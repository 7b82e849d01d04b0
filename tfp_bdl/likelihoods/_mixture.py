"""The summaries of a mixture with a component per draw, for `Prediction` and `as_model`."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np
from scipy import special

from tfp_bdl._backend import compiling, ops
from tfp_bdl._base import Nest, Tensor, TensorLike
from tfp_bdl.likelihoods._laws import Law
from tfp_bdl.likelihoods._likelihood import Likelihood, law_at
from tfp_bdl.likelihoods._special import tiny

# MERGED _quantiles:
# Inverting a mixture's CDF, in operations that can be exported and differentiated.


_MOST_STEPS = 200
# The next step of Newton's method squares these errors.
_CLOSE = {"float32": 2e-3, "float64": 1e-5}
# Between draws that lie far apart, the CDF can be flat at the very level sought: with 20 draws, at
# 0.05. So a level counts as reached this much sooner, and rounding does not pick the answer.
_LEEWAY = 1e-9
_LEAST_DENSITY = 1e-30
_ROUNDING = {"float32": 1e-5, "float64": 1e-12}


class Levels(NamedTuple):
    """Probabilities, `[levels, 1]`, as `whole + rest`; and their quantiles of N(0, 1)."""

    whole: Tensor
    rest: Tensor
    normal: Tensor

    @classmethod
    def of(cls, probabilities: Sequence[float], dtype: str) -> Self:
        column = np.reshape(probabilities, (-1, 1))
        parts = column > 0.5, column - (column > 0.5), special.ndtri(column)
        return cls(*(ops.convert(part.astype(dtype)) for part in parts))


class _Miss(NamedTuple):
    """`excess` is the mixture's CDF less the level; `tails` is what to measure that against."""

    excess: Tensor
    tails: Tensor
    density: Tensor


_Measure = Callable[[Tensor], _Miss]


def solve(law: Law, weights: Tensor, levels: Levels, centre: Tensor, width: Tensor) -> Tensor:
    """The least values where the CDF reaches the levels, `[levels, targets]`.

    `law` is `[draws, targets]`, and `centre` and `width` are the mixture's mean and deviation.
    """
    mass = ops.abs(levels.rest)

    def miss(value: Tensor) -> _Miss:
        def average(per_draw: Tensor) -> Tensor:
            return ops.sum(weights * per_draw, -2)

        cdf = law.cdf(ops.expand_dims(value, 1))
        steps = average(cdf.whole - ops.expand_dims(levels.whole, 1)) - levels.rest
        steps *= ops.cast(ops.abs(steps) > _ROUNDING[mass.dtype.name] * mass, mass.dtype)
        density = None if cdf.density is None else average(cdf.density) + _LEAST_DENSITY
        return _Miss(
            steps + average(cdf.rest) + _LEEWAY * mass, average(ops.abs(cdf.rest)), density
        )

    centre, width = ops.stop_gradient(centre), ops.stop_gradient(width)
    if law.has_moments:
        reach = width / ops.sqrt(mass)  # By Chebyshev's inequality.
    else:
        centre = ops.where(ops.isfinite(centre), centre, 0.0)
        width = ops.where(ops.isfinite(width) & (width > 0), width, 1.0)
        reach = _widened(miss, centre, width + 0 * mass)
    low, high = centre - reach, centre + reach
    if law.is_discrete or law.has_atoms:
        whole = _bisected(miss, ops.floor(low) - 1, ops.floor(high) + 1)
        if law.is_discrete:
            return whole
        # Most atoms are whole numbers, which Newton's method would only creep up on.
        is_found = miss(law.just_below(whole)).excess < 0
        low = ops.where(is_found, whole, ops.maximum(low, whole - 1))
        high = ops.where(is_found, whole, ops.minimum(high, whole))
    guess = ops.clip(centre + levels.normal * width, low, high)
    root = ops.stop_gradient(_newton(miss, guess, low, high))
    excess, tails, density = miss(root)
    is_smooth = (low < high) & (density > 2 * _LEAST_DENSITY) & ~ops.isnan(excess)
    if law.has_atoms:
        # Any other atom is known only to rounding. An interval must not stop short of it.
        is_smooth &= ops.abs(excess) <= _CLOSE[root.dtype.name] * tails
        outward = (2 * levels.whole - 1) * 2 * (root - law.just_below(root))
        root += ops.where(is_smooth | (low == high), 0.0, outward)
    # This adds nothing to the value, and the gradient of the implicit function theorem.
    slope = ops.stop_gradient(ops.where(is_smooth, density, 1.0))
    return root - ops.where(is_smooth, excess - ops.stop_gradient(excess), 0.0) / slope


def interval_covers(at_most: np.ndarray, below: np.ndarray, level: float) -> np.ndarray:
    """Whether y lies between the ends that `solve` finds, from P(Y <= y) and P(Y < y)."""
    mass = (1 - level) / 2
    return (at_most >= mass * (1 - _LEEWAY)) & (below < 1 - mass * (1 + _LEEWAY))


def _widened(miss: _Measure, centre: Tensor, reach: Tensor) -> Tensor:
    """`reach`, doubled until the quantile lies within it."""

    def is_short(reach: Tensor) -> Tensor:
        return (miss(centre - reach).excess >= 0) | (miss(centre + reach).excess < 0)

    def step(reach: Tensor, short: Tensor) -> tuple[Tensor, Tensor]:
        reach = ops.where(short, 2 * reach, reach)
        return reach, is_short(reach)

    return _while_any(step, reach, is_short(reach))[0]


def _bisected(miss: _Measure, low: Tensor, high: Tensor) -> Tensor:
    def middle_of(low: Tensor, high: Tensor) -> Tensor:
        return ops.floor(0.5 * (low + high))

    def step(low: Tensor, high: Tensor, _: Tensor) -> tuple[Tensor, ...]:
        middle = middle_of(low, high)
        is_below = miss(middle).excess < 0
        low, high = ops.where(is_below, middle, low), ops.where(is_below, high, middle)
        return low, high, _is_between(low, middle_of(low, high), high)

    return ops.stop_gradient(_while_any(step, low, high, low < high)[1])


def _newton(miss: _Measure, guess: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """It bisects where a step would leave the bracket, or is not half of the one before."""

    def step(
        value: Tensor, low: Tensor, high: Tensor, last: Tensor, _: Tensor
    ) -> tuple[Tensor, ...]:
        excess, tails, density = miss(value)
        is_below = excess < 0
        low, high = ops.where(is_below, value, low), ops.where(is_below, high, value)
        change, middle = excess / density, 0.5 * (low + high)
        proposal, size = value - change, ops.abs(change)
        is_close = ops.abs(excess) <= _CLOSE[value.dtype.name] * tails
        is_taken = (low <= proposal) & (proposal <= high) & (is_close | (size < 0.5 * last))
        has_room = _is_between(low, middle, high)
        value = ops.where(is_taken, proposal, ops.where(has_room, middle, high))
        size = ops.where(is_taken, size, high - low)
        return value, low, high, size, has_room & ~(is_close & is_taken)

    return _while_any(step, guess, low, high, high - low, low < high)[0]


def _is_between(low: Tensor, value: Tensor, high: Tensor) -> Tensor:
    return (low < value) & (value < high)


def _while_any(step: Callable[..., tuple[Tensor, ...]], *state: Tensor) -> Sequence[Tensor]:
    """The last part of the state says which elements need another step."""

    def keeping_shapes(*old: Tensor) -> tuple[Tensor, ...]:
        pairs = zip(step(*old), old, strict=True)
        return tuple(ops.ensure_shape(new, each.shape) for new, each in pairs)

    return ops.while_loop(lambda *s: ops.any(s[-1]), keeping_shapes, state, _MOST_STEPS)


# MERGED _mixture


class Mixture:
    """Each summary has a row per example. `Prediction`'s methods of the same names define them.

    Args:
        law: Of one draw's examples after another's, so that a likelihood has seen outputs of the
            rank that it trained with.
        weights: The draws' shares, in the dtype to compute in.
    """

    def __init__(self, law: Law, weights: Tensor) -> None:
        self._law, self._weights = law, ops.expand_dims(weights, -1)
        self._dtype, self._num_draws = weights.dtype.name, ops.shape(weights)[0]
        self.is_regression = law.task == "regression"

    def mean(self) -> Tensor:
        return self._by_example(self._mean)

    def draw_means(self) -> Tensor:
        """`[examples, draws, ...]`."""
        means = ops.reshape(self._means, (self._num_draws, -1, *self._shape))
        return ops.swapaxes(means, 0, 1)

    def stddev(self) -> Tensor:
        return self._by_example(self._stddev)

    def epistemic(self) -> Tensor:
        if self.is_regression:
            return self._by_example(self._variance_of_means)
        return ops.maximum(self._per_label(self._entropy(self._mean) - self._noise), 0.0)

    def aleatoric(self) -> Tensor:
        return (self._by_example if self.is_regression else self._per_label)(self._noise)

    def tail_probabilities(self, y: Tensor) -> Tensor:
        """P(Y <= y) and P(Y < y), `[examples, 2, ...]`."""
        y = ops.reshape(ops.cast(y, self._dtype), (1, 1, -1))
        has_jumps = self._law.is_discrete or self._law.has_atoms
        cdf = self._columns.cdf(
            ops.concatenate([y, self._columns.just_below(y)]) if has_jumps else y
        )
        tails = self._average(cdf.whole + cdf.rest)
        tails = tails if has_jumps else ops.tile(tails, (2, 1))
        return self._each_by_example(self._vetted(tails, y[0], tails[:1], tails[1:]))

    def quantiles(self, levels: Levels) -> Tensor:
        """A regression's, `[examples, levels, ...]`."""
        law, warp = self._law.unwarped()
        if warp is not None:
            return warp(Mixture(law, self._weights[:, 0]).quantiles(levels))
        try:
            centre, width = self._mean, self._stddev
        except NotImplementedError:
            centre = width = ops.zeros([ops.prod(self._law.target_shape()[1]) // self._num_draws])
        centre, width = ops.cast(centre, self._dtype), ops.cast(width, self._dtype)
        found = solve(self._columns, self._weights, levels, centre, width)
        level = levels.whole + levels.rest
        return self._each_by_example(self._vetted(found, found, level, level))

    # From here on every target has a column: tensors are `[draws, targets]` or `[targets]`.

    @functools.cached_property
    def _columns(self) -> Law:
        return self._law.arranged(self._dtype, (self._num_draws, -1))

    @functools.cached_property
    def _probabilities(self) -> Tensor:
        return self._law.arranged(self._dtype).mean()

    @functools.cached_property
    def _shape(self) -> tuple[int, ...]:
        """Of one example's mean."""
        if not self.is_regression:
            return tuple(ops.shape(self._probabilities))[1:]
        known, shape = self._law.target_shape()
        return tuple(size or shape[axis] for axis, size in enumerate(known))[1:]

    @functools.cached_property
    def _means(self) -> Tensor:
        if self.is_regression:
            return self._columns.mean()
        return ops.reshape(self._probabilities, (self._num_draws, -1))

    @functools.cached_property
    def _mean(self) -> Tensor:
        return self._average(self._means)

    @functools.cached_property
    def _variance_of_means(self) -> Tensor:
        return self._average(ops.square(self._means - self._mean))

    @functools.cached_property
    def _noise(self) -> Tensor:
        is_real = self.is_regression
        return self._average(self._columns.variance() if is_real else self._entropy(self._means))

    @functools.cached_property
    def _stddev(self) -> Tensor:
        variance = self._variance_of_means + (self._noise if self.is_regression else 0)
        return ops.sqrt(variance + tiny(variance))  # At zero the gradient would be NaN.

    def _vetted(self, result: Tensor, values: Tensor, at_most: Tensor, below: Tensor) -> Tensor:
        """Refuses it if samples deny that P(Y <= value) >= `at_most` or P(Y < value) <= `below`.

        A traced function cannot refuse, so there it is NaN for those targets.
        """
        if self._law.has_exact_cdf:
            return result
        from tfp_bdl.likelihoods._foreign_cdf import is_contradicted  # It imports TFP.

        distribution = self._law.distribution()
        is_wrong = is_contradicted(distribution, self._weights, values, at_most, below)
        if ops.has_value(is_wrong) and ops.any(is_wrong):
            raise NotImplementedError(
                f"The CDF of the likelihood's distribution, {type(distribution).__name__}, "
                "disagrees with its samples for these outputs, so its intervals would be wrong. "
                "Take the quantiles of `Prediction.sample`, or have `distribution` return a "
                "subclass that defines `_cdf`."
            )
        return ops.where(is_wrong, float("nan"), result)

    def _average(self, per_draw: Tensor) -> Tensor:
        return ops.sum(self._weights * per_draw, -2)

    def _entropy(self, probabilities: Tensor) -> Tensor:
        """Each class's term of it, or the whole of a binary label's."""
        sides = (
            [probabilities, 1 - probabilities] if self._law.task == "binary" else [probabilities]
        )
        return -sum(each * ops.log(ops.maximum(each, tiny(each))) for each in sides)

    def _per_label(self, terms: Tensor) -> Tensor:
        terms = self._by_example(terms)
        return terms if self._law.task == "binary" else ops.sum(terms, -1)

    def _by_example(self, columns: Tensor) -> Tensor:
        return ops.reshape(columns, (-1, *self._shape))

    def _each_by_example(self, rows: Tensor) -> Tensor:
        return ops.swapaxes(ops.reshape(rows, (ops.shape(rows)[0], -1, *self._shape)), 0, 1)


# MERGED _summarising:
# Running a summary of a `Mixture` on arrays, in float64.

# ruff: noqa: SLF001


_MOST_TRACES = 256
_traces: dict[Any, Callable[..., Tensor]] = {}
_tracing = threading.Lock()


def mixture_of(likelihood: Likelihood, outputs: TensorLike, weights: Tensor) -> Mixture:
    """`outputs` hold one draw's examples after another's."""
    if outputs.ndim == 1:  # A likelihood that reads a last axis refuses one of length 1.
        law_at(likelihood, ops.reshape(outputs[0], [1]))
    return Mixture(law_at(likelihood, outputs), weights)


def summarise(
    summary: Callable[..., Tensor],
    likelihood: Likelihood,
    outputs: np.ndarray,
    weights: np.ndarray,
    *arguments: Nest,
) -> np.ndarray:
    """`summary(mixture, *arguments)`, of `outputs` that are `[draws, examples, ...]`.

    On TensorFlow our own formulas are traced, once for all equal likelihoods: for a few examples,
    its eager operations would take a hundred times as long as the arithmetic.
    """
    outputs = outputs.reshape(-1, *outputs.shape[2:])
    tensors = ops.convert(outputs), ops.convert(weights), *arguments
    settings = likelihood._settings_of_formulas()

    def run(*tensors: Nest) -> Tensor:
        with np.errstate(all="ignore"):  # Of the branch that a `where` leaves out.
            return summary(mixture_of(likelihood, *tensors[:2]), *tensors[2:])

    if settings is None:
        return np.array(run(*tensors))
    likelihood._check_outputs(outputs)
    flat = keras.tree.flatten(tensors)
    key = settings, summary, outputs.shape[1:][-1:], *((t.ndim, t.dtype) for t in flat)
    with _tracing:
        if key not in _traces:
            nest = keras.tree.map_structure(lambda _: 0, tensors)
            _traces[key] = compiling.for_any_length(
                lambda *flat: run(*keras.tree.pack_sequence_as(nest, flat)), *flat
            )
            if len(_traces) > _MOST_TRACES:
                del _traces[next(iter(_traces))]
        trace = _traces[key]
    return np.array(trace(*flat))
