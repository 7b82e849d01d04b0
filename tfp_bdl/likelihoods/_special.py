"""Special functions, from operations that LiteRT and ONNX have too.

Neither has erfc or the incomplete gamma and beta functions. Each tail here keeps its relative
precision however small it is.
"""

import functools
import math

import numpy as np
import tensorflow as tf
from keras import ops
from scipy import special, stats

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)

_SQUEEZE = 0.3  # The polynomial's variable is 1 / (1 + _SQUEEZE * z).
_DEGREE = {"float32": 9, "float64": 24}
_NODES = {"float32": 20, "float64": 40}
_NATS = {"float32": 16.0, "float64": 30.0}  # How far an integrand falls before it is cut off.
_TABULATED = 16


def tiny(like: tf.Tensor) -> float:
    """A floor just above where its dtype underflows."""
    return 1e-300 if like.dtype == "float64" else 1e-37


def softplus(raw: tf.Tensor) -> tf.Tensor:
    """LiteRT computes log(1 + exp(raw)) as it is written, which overflows or gives zero."""
    return ops.maximum(ops.softplus(ops.minimum(raw, 40.0)), ops.maximum(raw, tiny(raw)))


def student_constant(df: float) -> float:
    """The log of the standard density at zero. With infinite `df` it is the normal's."""
    return float(stats.t.logpdf(0, df))


def student_tail(z: tf.Tensor, df: float) -> tuple[tf.Tensor, tf.Tensor]:
    """P(T > z) and the density, for z >= 0. With infinite `df` they are the normal's.

    The tail is a known decay times a smooth ratio, which is interpolated from SciPy's values.
    """
    squeezed = 1 / (1 + _SQUEEZE * z)
    centred, (ratio, *coefficients) = squeezed - 0.5, _ratio_polynomial(df, _precision(z))
    for coefficient in coefficients:
        ratio = ratio * centred + coefficient
    if math.isinf(df):
        decay = shape = ops.exp(-0.5 * ops.square(z))
    else:
        spread = ops.square(ops.minimum(z, 1e18)) / df
        decay = ops.exp((1 - df) / 2 * _log1p(spread))
        shape = decay / (1 + spread)
    return decay * squeezed * ratio, math.exp(student_constant(df)) * shape


def log_factorial(count: tf.Tensor) -> tf.Tensor:
    a = count + 1
    return (a - 0.5) * ops.log(a) - a + HALF_LOG_TWO_PI + _stirling_error(a)


def gamma_tail(a: tf.Tensor, log_x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Whether x > a, and the mass of Gamma(a) beyond x, on the side away from a. `a` is whole.

    The variable's logarithm has a log-concave density, which Gauss-Legendre integrates well.
    """
    start, nats = log_x - ops.log(a), _NATS[_precision(a)] / a
    is_above = start > 0
    from_mode = nats + ops.sqrt(2 * nats)
    by_slope = nats / (ops.abs(ops.exp(start) - 1) + 1e-20)
    length = ops.minimum(by_slope, ops.where(is_above, ops.log(1 + from_mode), from_mode))
    nodes, weights = (
        ops.convert_to_tensor(each, _precision(a))
        for each in special.roots_sh_legendre(_NODES[_precision(a)])
    )
    start, span, exponent = (
        ops.expand_dims(each, -1) for each in (start, ops.where(is_above, length, -length), -a)
    )
    mean_height = ops.sum(weights * ops.exp(exponent * _exp_excess(start + span * nodes)), -1)
    peak = ops.sqrt(a) * ops.exp(-HALF_LOG_TWO_PI - _stirling_error(a))
    return is_above, peak * length * mean_height


def _log1p(x: tf.Tensor) -> tf.Tensor:
    rounded = 1 + x
    return ops.log(rounded) + (x - (rounded - 1)) / rounded


def _exp_excess(v: tf.Tensor) -> tf.Tensor:
    """exp(v) - 1 - v, without its cancellation near zero."""
    series = 1 / math.factorial(8)
    for order in range(7, 1, -1):
        series = series * v + 1 / math.factorial(order)
    return ops.where(ops.abs(v) < 0.125, series * v * v, ops.exp(v) - 1 - v)


def _stirling_error(a: tf.Tensor) -> tf.Tensor:
    """log Gamma(a) less Stirling's formula, for whole a >= 1."""
    first = np.arange(1.0, _TABULATED + 1)
    exact = special.gammaln(first) - (first - 0.5) * np.log(first) + first - HALF_LOG_TWO_PI
    index = ops.cast(ops.minimum(a, float(_TABULATED)), "int32") - 1
    known = tf.gather(tf.cast(exact, a.dtype), index)
    r = 1 / (a * a)
    return ops.where(
        a > _TABULATED, (1 / 12 - r * (1 / 360 - r * (1 / 1260 - r / 1680))) / a, known
    )


@functools.lru_cache
def _ratio_polynomial(df: float, precision: str) -> list[float]:
    """Highest power first."""

    def ratio(centred: np.ndarray) -> np.ndarray:
        z = (1 / (centred + 0.5) - 1) / _SQUEEZE
        log_decay = -0.5 * z**2 if math.isinf(df) else (1 - df) / 2 * np.log1p(z**2 / df)
        return np.exp(np.log(stats.t.sf(z, df)) - log_decay) / (centred + 0.5)

    farthest = 37.0 if df > 1e4 else math.sqrt(df * math.expm1(1200 / df))  # Then it underflows.
    domain = 1 / (1 + _SQUEEZE * farthest) - 0.5, 0.5
    fitted = np.polynomial.Chebyshev.interpolate(ratio, _DEGREE[precision], domain)
    return fitted.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist()


def _precision(tensor: tf.Tensor) -> str:
    return "float64" if tensor.dtype == "float64" else "float32"
