"""Refusing bounds on the weights, which no method here would respect.

A gradient does not show where a density ends, and a Gaussian posterior has mass everywhere.
"""

import contextlib
import math
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from tfp_bdl._backend import compiling, ops
from tfp_bdl._backend.late import tfd
from tfp_bdl._backend.variables import path_of
from tfp_bdl._base.types import Distribution
from tfp_bdl.priors._families import Hierarchical, Prior, has_formulas

_ADVICE = "To bound a weight, pass it through a function in the model, such as a softplus."
_SIZES = 2.0 ** np.arange(-16, 11)  # Of the weights at which a density is tried.
_NEGLIGIBLE_NATS = 8.0  # Past such a fall, a density that is not finite may only have underflowed.


def require_unconstrained(variables: Iterable[keras.Variable]) -> None:
    if paths := [path_of(v) for v in variables if getattr(v, "constraint", None) is not None]:
        raise ValueError(
            "A weight with a posterior must have no constraint, which the posterior would not "
            f"respect. Remove it, or freeze that layer. {_ADVICE} Received: one on {paths}"
        )


def require_unbounded(prior: Prior, variable: keras.Variable) -> None:
    """A prior that has only a `score` cannot be checked."""
    with compiling.outside_trace(), contextlib.suppress(NotImplementedError):
        if _is_bounded(prior, variable):
            raise ValueError(
                "`prior` must have a density on all the real numbers, or the weights would leave "
                f"its support. {_ADVICE} Received: a {type(prior).__name__} that is bounded or "
                f"discrete, for {path_of(variable)!r}"
            )


def _is_bounded(prior: Prior, variable: keras.Variable) -> bool:
    log_prob = type(prior).log_prob
    if log_prob is Hierarchical.log_prob or (log_prob is Prior.log_prob and has_formulas(prior)):
        return False
    if log_prob is Prior.log_prob:
        # Some of TFP's own distributions fail to declare their support with the last two.
        with contextlib.suppress(NotImplementedError, TypeError, AttributeError):
            return _declares_bounds(prior.distribution(ops.dtype_of(variable)))
    return any(_is_cut_off(prior, variable, sign) for sign in (-1, 1))


def _declares_bounds(distribution: Distribution) -> bool:
    """Its density may not show them: TFP's exponential has a finite one below 0."""
    if hasattr(distribution, "components_distribution"):
        return _declares_bounds(distribution.components_distribution)
    if hasattr(distribution, "components"):
        return any(map(_declares_bounds, distribution.components))
    if isinstance(distribution, tfd.Deterministic):
        return True
    onto: Any = distribution.experimental_default_event_space_bijector()
    if onto is None:  # It is discrete.
        return True

    def levels_off(sign: int) -> bool:
        far, farther = (
            np.asarray(onto.forward(ops.for_tfp(np.array(sign * size, distribution.dtype.name))))
            for size in (1e15, 1e30)
        )
        return bool(np.any(np.isfinite(farther) & np.isclose(far, farther)))

    return levels_off(-1) or levels_off(1)


def _is_cut_off(prior: Prior, variable: keras.Variable, sign: int) -> bool:
    """Whether on that side of 0 the density ends before it has become negligible."""
    pattern, peak = np.random.default_rng(0).uniform(0.5, 1, variable.shape), -math.inf
    for size in _SIZES:
        total = prior.log_prob(ops.on_device((sign * size * pattern).astype(variable.dtype)))
        if not ops.has_value(total):  # JAX is tracing.
            return False
        log_density = float(np.sum(total)) / max(pattern.size, 1)
        if not log_density > -math.inf:
            return True
        if log_density < (peak := max(peak, log_density)) - _NEGLIGIBLE_NATS:
            return False
    return False
