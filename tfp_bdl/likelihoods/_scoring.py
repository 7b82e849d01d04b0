"""What other rooms may ask of a likelihood. As methods, these would be public API."""

# ruff: noqa: SLF001

import tensorflow as tf

from tfp_bdl._base.types import TensorLike
from tfp_bdl.likelihoods._laws import Law
from tfp_bdl.likelihoods._likelihood import Likelihood


def log_probs(
    likelihood: Likelihood, y: TensorLike, outputs: TensorLike, mask: TensorLike | None = None
) -> tf.Tensor:
    """The log density of each target; zero where masked, NaN where the target is invalid."""
    return likelihood._log_prob(y, outputs, mask)


def read_targets(
    likelihood: Likelihood, y: TensorLike, outputs: TensorLike, mask: TensorLike | None = None
) -> tf.Tensor:
    """The targets, checked, and as the likelihood's distribution takes them."""
    outputs = likelihood._cast(outputs)
    return likelihood._read_targets(y, outputs, likelihood._law(outputs), mask)[0]


def law_of(likelihood: Likelihood, outputs: TensorLike) -> Law:
    return likelihood._law(likelihood._cast(outputs))


def cast_outputs(likelihood: Likelihood, outputs: TensorLike) -> tf.Tensor:
    """In the dtype that the likelihood computes in."""
    return likelihood._cast(outputs)


def check_last_layer(likelihood: Likelihood, *, is_squashed: bool) -> None:
    """Refuses a model that ends in a softmax or sigmoid, if the likelihood takes logits."""
    likelihood._check_last_layer(is_squashed=is_squashed)
