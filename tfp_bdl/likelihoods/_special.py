"""Special functions, from operations that LiteRT and ONNX have too.

Neither has erfc or the incomplete gamma and beta functions. Each tail here keeps its relative
precision however small it is.
"""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np
from scipy import special, stats

from tfp_bdl._backend import ops
from tfp_bdl._base import DType, Tensor

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)

_SQUEEZE = 0.3  # The polynomial's variable is 1 / (1 + _SQUEEZE * z).
_DEGREE = {"float32": 9, "float64": 24}
_NODES = {"float32": 20, "float64": 40}
_NATS = {"float32": 16.0, "float64": 30.0}  # How far an integrand falls before it is cut off.
_TABULATED = 16
_SHIFT = 8  # From here up, Stirling's series is exact to 13 digits.


def tiny(like: Tensor) -> float:
    """A positive number just above the point where the dtype of `like` underflows."""
    return 1e-300 if like.dtype == "float64" else 1e-37


def just_below(value: Tensor, dtype: DType) -> Tensor:
    """A value lower by more than TFP's tolerance in that dtype, but by less than 1."""
    step = float(np.finfo(dtype.name).eps) * ops.abs(value)
    return value - ops.maximum(ops.minimum(32 * step, 0.5), step + 1e-30)


def softplus(raw: Tensor) -> Tensor:
    """A softplus that stays positive and finite in LiteRT, which uses the naive formula."""
    return ops.maximum(ops.softplus(ops.minimum(raw, 40.0)), ops.maximum(raw, tiny(raw)))


def inverse_softplus(positive: Tensor) -> Tensor:
    return positive + ops.log(-expm1(-positive))


def log1p(x: Tensor) -> Tensor:
    rounded = ops.maximum(1 + x, tiny(x))  # A compiler would also cancel (1 + x) - 1.
    return ops.log(rounded) + (x - (rounded - 1)) / rounded


def expm1(x: Tensor) -> Tensor:
    return ops.tanh(0.5 * x) * (ops.exp(x) + 1)


def log1p_exp(x: Tensor) -> Tensor:
    """The softplus, with full relative precision for very negative `x`."""
    is_positive = x > 0
    return ops.where(is_positive, x, 0.0) + log1p(ops.exp(ops.where(is_positive, -x, x)))


def log_sum_exp(terms: Tensor) -> Tensor:
    """Along the first axis."""
    largest = ops.stop_gradient(ops.maximum(ops.amax(terms, 0), -1 / tiny(terms)))
    return largest + ops.log(ops.sum(ops.exp(terms - largest), 0))


def log_complement(log_p: Tensor) -> Tensor:
    """log(1 - p), for a p that is not near 1."""
    return log1p(-ops.exp(log_p))


@functools.lru_cache
def student_constant(df: float) -> float:
    """The log of the standard density at zero. Infinite `df` gives the normal's."""
    return float(stats.t.logpdf(0, df))


def student_tail(z: Tensor, df: float) -> tuple[Tensor, Tensor]:
    """P(T > z) and the density, for z >= 0. Infinite `df` gives the normal's."""
    log_decay, ratio = _student_factors(z, df)
    decay = ops.exp(log_decay)
    shape = decay if math.isinf(df) else decay / (1 + ops.square(ops.minimum(z, 1e18)) / df)
    return decay * ratio, math.exp(student_constant(df)) * shape


def student_log_tail(z: Tensor, df: float) -> Tensor:
    log_decay, ratio = _student_factors(z, df)
    return log_decay + ops.log(ratio)


def poisson_log_prob(count: Tensor, log_mean: Tensor) -> Tensor:
    """Uses the saddle-point form (Loader 2000), which avoids cancellation of large terms."""
    y = ops.maximum(count, 1.0)
    log_y = ops.log(y)
    log_peak = -0.5 * log_y - HALF_LOG_TWO_PI - _whole_stirling_error(y)
    return ops.where(count > 0, log_peak - y * _exp_excess(log_mean - log_y), -ops.exp(log_mean))


def gamma_log_tail(a: Tensor, log_x: Tensor) -> tuple[Tensor, Tensor]:
    """Whether x > a, and the log mass of Gamma(a) beyond x, on the side away from a. `a` is whole.

    The variable's logarithm has a log-concave density, which Gauss-Legendre integrates well.
    """
    start, nats = ops.minimum(log_x - ops.log(a), 50.0), _NATS[_precision(a)] / a
    is_above, growth, slope = start > 0, ops.exp(start), expm1(start)
    from_mode = nats + ops.sqrt(2 * nats)
    by_slope = nats / (ops.abs(slope) + 1e-20)
    length = ops.minimum(by_slope, ops.where(is_above, ops.log(1 + from_mode), from_mode))
    curved, straight = ops.expand_dims(a * growth, -1), ops.expand_dims(a * slope, -1)
    area = _area(
        lambda v: curved * _exp_excess(v) + straight * v, ops.where(is_above, length, -length)
    )
    log_peak = 0.5 * ops.log(a) - HALF_LOG_TWO_PI - _whole_stirling_error(a)
    return is_above, log_peak - a * _exp_excess(start) + ops.log(area)


def negative_binomial_log_prob(count: Tensor, log_mean: Tensor, log_dispersion: Tensor) -> Tensor:
    """Uses the saddle-point form (Loader 2000), which avoids cancellation of log-gammas."""
    size, y = ops.exp(-log_dispersion), ops.maximum(count, 1.0)
    seen, expected = ops.log(y) + log_dispersion, log_mean + log_dispersion
    deviance = size * _exp_excess(log1p_exp(seen) - log1p_exp(expected))
    deviance += y * _exp_excess(log1p_exp(-seen) - log1p_exp(-expected))
    correction = _stirling_error(y + size) - _stirling_error(size) - _whole_stirling_error(y)
    log_peak = correction - 0.5 * (ops.log(y) + log1p_exp(seen)) - HALF_LOG_TWO_PI
    return ops.where(count > 0, log_peak - deviance, -size * log1p_exp(expected))


def negative_binomial_log_tail(
    count: Tensor, log_mean: Tensor, log_dispersion: Tensor
) -> tuple[Tensor, Tensor]:
    """Whether the tail is P(Y <= count) and not P(Y > count), and its logarithm.

    P(Y > k) is the mass of Beta(k + 1, size) below q = mean / (mean + size). Above q the density
    can have a pole, so one is added to the size there, by the beta function's recurrence.
    """
    size, successes, logit = ops.exp(-log_dispersion), count + 1, log_mean + log_dispersion
    is_lower = logit > ops.log(successes) - ops.log(size + 1)
    area = _beta_area(successes, size + ops.cast(is_lower, size.dtype), logit, is_lower)
    log_height = negative_binomial_log_prob(count, log_mean, log_dispersion)
    log_height += ops.log(count + size) - log1p_exp(-logit)
    recurred = log_dispersion + log1p(ops.sigmoid(-logit) * (size + successes) * area)
    return is_lower, log_height + ops.where(is_lower, recurred, ops.log(area))


def _student_factors(z: Tensor, df: float) -> tuple[Tensor, Tensor]:
    """The log of a known decay, and the tail's ratio to it, interpolated from SciPy's values."""
    squeezed = 1 / (1 + _SQUEEZE * z)
    centred, (ratio, *coefficients) = squeezed - 0.5, _ratio_polynomial(df, _precision(z))
    for coefficient in coefficients:
        ratio *= centred  # NumPy then works in place.
        ratio += coefficient
    if math.isinf(df):
        return -0.5 * ops.square(z), squeezed * ratio
    return (1 - df) / 2 * log1p(ops.square(ops.minimum(z, 1e18)) / df), squeezed * ratio


def _beta_area(a: Tensor, b: Tensor, logit: Tensor, is_up: Tensor) -> Tensor:
    """The mass of Beta(a, b)'s logit on one side of `logit`, over its density there."""
    is_mirrored, total = logit > 0, a + b  # So that `share` is the small one, which is exact.
    share = ops.sigmoid(ops.where(is_mirrored, -logit, logit))
    own, nats = ops.where(is_mirrored, b, a), _NATS[_precision(logit)]
    sign = 2 * ops.cast(ops.not_equal(is_up, is_mirrored), logit.dtype) - 1

    def drop(v: Tensor, total: Tensor, share: Tensor, own: Tensor) -> Tensor:
        return total * log1p(share * expm1(v)) - own * v

    # The drop is convex, so Newton's method does not fall short of where it reaches `nats`.
    slope, curvature = ops.abs(total * share - own), total * share * (1 - share)
    span = sign * 2 * nats / (slope + ops.sqrt(slope * slope + 2 * nats * curvature))
    for _ in range(4):
        slope = total * share * ops.exp(span) / (1 + share * expm1(span)) - own
        span = ops.clip(span - (drop(span, total, share, own) - nats) / slope, -60.0, 60.0)
    by_node = [ops.expand_dims(each, -1) for each in (total, share, own)]
    return _area(lambda v: drop(v, *by_node), span)


def _area(drop: Callable[[Tensor], Tensor], span: Tensor) -> Tensor:
    """The area under exp(-drop) between 0 and `span`, by Gauss-Legendre quadrature."""
    nodes, weights = (ops.cast(each, span.dtype) for each in _quadrature(_precision(span)))
    span = ops.stop_gradient(span)
    return ops.abs(span) * ops.sum(weights * ops.exp(-drop(ops.expand_dims(span, -1) * nodes)), -1)


@functools.cache
def _quadrature(precision: str) -> tuple[np.ndarray, np.ndarray]:
    return special.roots_sh_legendre(_NODES[precision])


def _exp_excess(v: Tensor) -> Tensor:
    """exp(v) - 1 - v, without its cancellation near zero."""
    is_small = ops.abs(v) < 0.125
    small = ops.where(is_small, v, 0.0)  # An overflow in the series would reach the gradient.
    series = 1 / math.factorial(8)
    for order in range(7, 1, -1):
        series = series * small + 1 / math.factorial(order)
    return ops.where(is_small, series * small * small, ops.exp(v) - 1 - v)


def _stirling_error(a: Tensor) -> Tensor:
    """log Gamma(a) less Stirling's formula."""
    small = ops.minimum(a, float(_SHIFT))
    rising = functools.reduce(operator.mul, (small + step for step in range(1, _SHIFT)))
    shift = (small + (_SHIFT - 0.5)) * ops.log(small + _SHIFT) - (small + 0.5) * ops.log(small)
    is_small = a < _SHIFT
    series = _stirling_series(ops.where(is_small, a + _SHIFT, a))
    return series + ops.where(is_small, shift - _SHIFT - ops.log(rising), 0.0)


def _whole_stirling_error(a: Tensor) -> Tensor:
    """A faster `_stirling_error` for integers a >= 1."""
    first = np.arange(1.0, _TABULATED + 1)
    exact = special.gammaln(first) - (first - 0.5) * np.log(first) + first - HALF_LOG_TWO_PI
    index = ops.cast(ops.minimum(a, float(_TABULATED)), "int32") - 1
    known = ops.take(ops.cast(exact, a.dtype), index)
    return ops.where(a > _TABULATED, _stirling_series(a), known)


def _stirling_series(a: Tensor) -> Tensor:
    r = ops.square(1 / a)
    return (1 / 12 - r * (1 / 360 - r * (1 / 1260 - r * (1 / 1680 - r / 1188)))) / a


@functools.lru_cache
def _ratio_polynomial(df: float, precision: str) -> list[float]:
    """The coefficients of the ratio in `_student_factors`, with the highest power first."""

    def ratio(centred: np.ndarray) -> np.ndarray:
        z = (1 / (centred + 0.5) - 1) / _SQUEEZE
        log_decay = -0.5 * z**2 if math.isinf(df) else (1 - df) / 2 * np.log1p(z**2 / df)
        return np.exp(np.log(stats.t.sf(z, df)) - log_decay) / (centred + 0.5)

    farthest = 37.0 if df > 1e4 else math.sqrt(df * math.expm1(1200 / df))  # Then it underflows.
    domain = 1 / (1 + _SQUEEZE * farthest) - 0.5, 0.5
    fitted = np.polynomial.Chebyshev.interpolate(ratio, _DEGREE[precision], domain)
    return fitted.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist()


def _precision(tensor: Tensor) -> str:
    return "float64" if tensor.dtype == "float64" else "float32"
