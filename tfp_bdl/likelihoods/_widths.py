"""How many outputs a likelihood needs for some targets."""

import numpy as np

from tfp_bdl._base import TensorLike, silenced
from tfp_bdl.likelihoods import _families
from tfp_bdl.likelihoods._likelihood import Likelihood, distribution_at, log_probs
from tfp_bdl.likelihoods._multivariate import MultivariateNormal
from tfp_bdl.likelihoods._normal_mixture import NormalMixture
from tfp_bdl.likelihoods._ordinal import Ordinal
from tfp_bdl.likelihoods._tempered import Tempered
from tfp_bdl.likelihoods._wrappers import Censored, ZeroInflated

_WIDEST = 64  # The search for a user's likelihood goes this far beyond twice the targets' width.
_ROWS_TRIED = 8


def num_outputs(likelihood: Likelihood, y: TensorLike) -> int:
    """The width of the last layer that gives the likelihood's outputs for the targets `y`.

    `y` is `[examples]` or `[examples, ..., targets]`, and a classifier's labels count from 0. The
    width for a likelihood of the user's is found by trial; a `ValueError` says that it cannot be.
    """
    y, kind = np.asarray(y), type(likelihood)
    size = y.shape[-1] if y.ndim > 1 else 1
    if isinstance(likelihood, Censored | Tempered | ZeroInflated) and _is_built_in(kind):
        inner = num_outputs(likelihood.likelihood, _values(y) if kind is Censored else y)
        return inner + (kind is ZeroInflated)
    if not _is_built_in(kind):
        return _found_by_trial(likelihood, y, size)
    if isinstance(likelihood, Ordinal) and likelihood.cutpoints is not None:
        return 1
    if isinstance(likelihood, _families.OneOfClasses):
        return _count_classes(y, size)
    if isinstance(likelihood, MultivariateNormal):
        return size if likelihood.covariance is not None else size * (size + 3) // 2
    if isinstance(likelihood, NormalMixture):
        return 3 * likelihood.components * size
    return 2 * size if _families.learns_spread(likelihood) else size


def _is_built_in(kind: type) -> bool:
    """A subclass may read its outputs in another way."""
    return kind is not Likelihood and kind.__module__.startswith(f"{__package__}.")


def _values(censored: np.ndarray) -> np.ndarray:
    if censored.ndim < 2 or censored.shape[-1] != 2:
        raise ValueError(
            "Censored targets `y` must have a last axis of `(value, is_observed)`. "
            f"Received: y.shape={censored.shape}"
        )
    return censored[..., 0]


def _count_classes(y: np.ndarray, size: int) -> int:
    is_one_hot = size > 1 and np.isin(y, (0, 1)).all() and (y.sum(-1) == 1).all()
    return size if is_one_hot else max(int(np.nanmax(y)) + 1, 2)


def _found_by_trial(likelihood: Likelihood, y: np.ndarray, size: int) -> int:
    is_known = np.isfinite(y).reshape(len(y), -1).all(axis=1)
    known = y[is_known]
    # Rows from the whole range, since an output may matter only to zeros, or to the last class.
    ranks = np.linspace(0, len(known) - 1, min(_ROWS_TRIED, len(known))).astype(int)
    few = known[np.argsort(known.reshape(len(known), -1).sum(axis=1))[ranks]]
    widest, fitting, fault = 2 * size + _WIDEST, [], None
    for width in range(1, widest + 1):
        try:
            if _reads_every_output(likelihood, few, width):
                fitting.append(width)
        except ImportError:
            raise
        except Exception as error:  # A user's code may refuse a width in any way.
            fault = error
    if fitting and fitting[-1] <= widest // 2:
        return fitting[-1]  # A smaller one fits only because one of its slices is broadcast.
    if fitting and _has_a_logit_per_class(likelihood, fitting[-1]):
        return _count_classes(y, size)
    if len(fitting) == 1:
        return fitting[0]
    found = f"it takes any of {fitting[:3]} and more" if fitting else f"none up to {widest} fits"
    raise ValueError(
        f"The number of outputs that {likelihood!r} needs for these targets cannot be told: "
        f"{found}. Give a model of your own, or have the likelihood refuse other widths."
    ) from (None if fitting else fault)


def _reads_every_output(likelihood: Likelihood, y: np.ndarray, width: int) -> bool:
    """Outputs between 0 and 1 suit a scale or a probability, as well as a mean or a logit."""
    start = np.random.default_rng(0).uniform(0.2, 0.6, (len(y), width))
    nudges = 0.2 * np.eye(width + 1, width, -1)[:, np.newaxis]
    outputs = (start + nudges).reshape(-1, width).astype(likelihood.dtype)
    with silenced():
        terms = log_probs(likelihood, np.concatenate([y] * (width + 1)), outputs)
    plain, *nudged = np.reshape(terms, (width + 1, -1))
    is_read = ~np.isclose(nudged, plain, 1e-6, 1e-6, equal_nan=True).all(axis=1)
    return bool(is_read.all())


def _has_a_logit_per_class(likelihood: Likelihood, width: int) -> bool:
    try:
        distribution = distribution_at(likelihood, np.zeros((1, width)))
    except NotImplementedError:
        return False
    return distribution.task == "categorical" and distribution.mean().shape[-1] == width
