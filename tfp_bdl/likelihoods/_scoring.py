"""What other rooms may ask of a likelihood. As methods, these would be public API."""

# ruff: noqa: SLF001

import numpy as np

from tfp_bdl._backend import masks
from tfp_bdl._base.types import Tensor, TensorLike
from tfp_bdl.likelihoods import _padding, _targets, _weighting
from tfp_bdl.likelihoods._laws import Law
from tfp_bdl.likelihoods._likelihood import Likelihood


def log_probs(
    likelihood: Likelihood, y: TensorLike, outputs: TensorLike, weights: TensorLike | None = None
) -> Tensor:
    """Each target's log density times its weight, which may be a padding mask."""
    _refuse_own_call(likelihood)
    _padding.require_mask(masks.lost_in(outputs), weights)
    return likelihood._weighted_log_prob(y, outputs, weights)


def scores_as_draws(
    likelihood: Likelihood, y: TensorLike, outputs: TensorLike, weights: TensorLike | None
) -> bool:
    """Whether these targets count as they would if they were plain draws of its distribution."""
    outputs, is_read = likelihood._cast(outputs), _weighting.is_read(weights)
    try:
        plain = Likelihood._score(likelihood, y, outputs, likelihood._law, is_read)
    except (ValueError, NotImplementedError):
        return False
    plain = _targets.sum_per_example(_weighting.weighted(plain, weights))
    own = _targets.sum_per_example(likelihood._weighted_log_prob(y, outputs, weights))
    return np.allclose(plain, own, rtol=1e-4, atol=1e-5)


def read_targets(
    likelihood: Likelihood, y: TensorLike, outputs: TensorLike, weights: TensorLike | None = None
) -> Tensor:
    """The targets, checked, and as the likelihood's distribution takes them."""
    outputs, is_read = likelihood._cast(outputs), _weighting.is_read(weights)
    return likelihood._read_targets(y, outputs, likelihood._law(outputs), is_read)[0]


def real_targets(
    likelihood: Likelihood, y: TensorLike, outputs: TensorLike, weights: TensorLike | None = None
) -> Tensor:
    """In float64 and the shape of the mean. They need not be ones that the likelihood can give."""
    law = law_of(likelihood, outputs)
    y = likelihood._draws_in(y, "float64", law, _weighting.is_read(weights))
    return _targets.reshape(y, *law.target_shape())


def takes_draws(likelihood: Likelihood) -> bool:
    """Whether its targets are plain draws of its distribution, as censored ones are not."""
    return likelihood._takes_draws()


def law_of(likelihood: Likelihood, outputs: TensorLike) -> Law:
    return likelihood._law(likelihood._cast(outputs))


def cast_outputs(likelihood: Likelihood, outputs: TensorLike) -> Tensor:
    """In the dtype that the likelihood computes in."""
    return likelihood._cast(outputs)


def check_last_layer(likelihood: Likelihood, *, is_squashed: bool) -> None:
    """Refuses a model that ends in a softmax or sigmoid, if the likelihood takes logits."""
    likelihood._check_last_layer(is_squashed=is_squashed)


def _refuse_own_call(likelihood: Likelihood) -> None:
    """Also that of a likelihood inside it, as in `Tempered`."""
    if likelihood._replaces("__call__", Likelihood):
        raise ValueError(
            f"{type(likelihood).__name__} overrides `__call__`, which gives one loss for a whole "
            "batch, so it cannot score an example. Override `log_prob` instead."
        )
    for inner in vars(likelihood).values():
        if isinstance(inner, Likelihood):
            _refuse_own_call(inner)
