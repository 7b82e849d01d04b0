"""Reading the likelihood off a model's compiled loss."""

import math
from typing import Any, NamedTuple

import keras

from tfp_bdl import likelihoods
from tfp_bdl._backend import keras_internals
from tfp_bdl._base.types import Nest, Shape
from tfp_bdl._model.heads import head_names, per_head
from tfp_bdl.likelihoods._likelihood import Likelihoods

_CROSS_ENTROPIES = {
    "SparseCategoricalCrossentropy": likelihoods.Categorical,
    "CategoricalCrossentropy": likelihoods.Categorical,
    "BinaryCrossentropy": likelihoods.Bernoulli,
}
_FUNCTIONS = {
    "sparse_categorical_crossentropy": "SparseCategoricalCrossentropy",
    "categorical_crossentropy": "CategoricalCrossentropy",
    "binary_crossentropy": "BinaryCrossentropy",
}
_PLAIN_OPTIONS = {"label_smoothing": (0,), "ignore_class": (None,), "axis": (-1,)}
_MEAN_REDUCTIONS = ("sum_over_batch_size", "mean", "mean_with_sample_weight")
_REPLACEMENTS = {
    "binary": "Bernoulli()",
    "categorical": "Categorical()",
    "poisson": "Poisson()",
    "absolute": "Laplace(scale)",
    "huber": "Laplace(scale)",
}


class Objection(NamedTuple):
    problem: str
    received: str


def read(model: keras.Model) -> Likelihoods:
    """The likelihood of each compiled loss, in their structure; None where it is not one."""
    return keras.tree.map_structure(likelihood_of, getattr(model, "loss", None))


def require_likelihood(model: keras.Model, outputs: Nest = None) -> None:
    """Raises the `objection`, if there is one, for a caller that also takes a `likelihood`."""
    if found := objection(model, outputs):
        raise ValueError(
            f"{found.problem} Or, if the loss is scaled as you mean it, give the `likelihood` to "
            f"predict with. Received: {found.received}"
        )


def objection(
    model: keras.Model, outputs: Nest = None, *, trusts_own: bool = False
) -> Objection | None:
    """Why the compiled loss is not the batch mean of a negative log-likelihood, if it is not.

    `outputs` are the model's, or their specs. With them, a stock cross-entropy is also faulted
    where it would average over several labels. `trusts_own` passes a loss that the user wrote,
    which may be scaled rightly, and a model whose loss is not compiled.
    """
    losses = [loss for loss in keras.tree.flatten(getattr(model, "loss", None)) if loss is not None]
    if trusts_own and not (losses := [loss for loss in losses if not _is_the_users(loss)]):
        return None
    if not losses:
        return Objection("Compile the model with a loss from `tfp_bdl.likelihoods`.", "None")
    for loss in losses:
        if likelihood_of(loss) is None or not _is_plain(as_object(loss)):
            return _object_to(loss, "is not the batch mean of a negative log-likelihood")
    weights = keras_internals.loss_weights(model)
    if any(weight not in (None, 1) for weight in keras.tree.flatten(weights)):
        problem = "`loss_weights` must be 1, or they change the posterior."
        return Objection(problem, f"loss_weights={weights!r}")
    if outputs is None or not has_stock_loss(model):
        return None
    losses = per_head(model.loss, head_names(model, outputs))
    for loss, output in zip(losses, keras.tree.flatten(outputs), strict=True):
        if _averages_labels(loss, shape := tuple(output.shape)):
            reason = f"averages over the labels of outputs shaped {shape}, instead of summing"
            return _object_to(loss, reason)
    return None


def has_stock_loss(model: keras.Model) -> bool:
    losses = keras.tree.flatten(model.loss)
    return not all(isinstance(loss, likelihoods.Likelihood | None) for loss in losses)


def is_squared_error(loss: Any) -> bool:
    loss = as_object(loss)
    return loss is keras.losses.mean_squared_error or type(loss) is keras.losses.MeanSquaredError


def as_object(loss: Any) -> Any:
    if isinstance(loss, str):
        if loss.lower() in ("crossentropy", "ce"):
            return loss  # Keras picks its meaning from the shapes.
        loss = keras.losses.get(loss)
    name = getattr(loss, "__name__", "")
    if name in _FUNCTIONS and loss is getattr(keras.losses, name):
        return getattr(keras.losses, _FUNCTIONS[name])()
    return loss


def likelihood_of(loss: Any) -> likelihoods.Likelihood | None:
    loss = as_object(loss)
    if isinstance(loss, likelihoods.Likelihood):
        return loss
    for name, likelihood in _CROSS_ENTROPIES.items():
        if type(loss) is getattr(keras.losses, name) and loss.get_config().get("axis", -1) == -1:
            return likelihood(from_logits=loss.get_config()["from_logits"])
    return None


def _is_the_users(loss: Any) -> bool:
    is_of_keras = isinstance(loss, str) or getattr(loss, "__module__", "").startswith("keras.")
    return not is_of_keras and not isinstance(loss, likelihoods.Likelihood)


def _is_plain(loss: keras.Loss) -> bool:
    if isinstance(loss, likelihoods.Likelihood):
        return True
    config = loss.get_config()
    return loss.reduction in _MEAN_REDUCTIONS and all(
        config.get(option, plain[0]) in plain for option, plain in _PLAIN_OPTIONS.items()
    )


def _averages_labels(loss: Any, shape: Shape) -> bool:
    if isinstance(loss, likelihoods.Likelihood | None) or _is_the_users(loss):
        return False
    label_axes = (
        shape[1:] if isinstance(likelihood_of(loss), likelihoods.Bernoulli) else shape[1:-1]
    )
    return math.prod(size or 2 for size in label_axes) > 1


def _object_to(loss: Any, reason: str) -> Objection:
    loss_object = as_object(loss)
    full_name = getattr(loss_object, "__name__", type(loss_object).__name__)
    replacement = next(
        (new for word, new in _REPLACEMENTS.items() if word in full_name.lower()), "Normal(scale)"
    )
    return Objection(
        f"The compiled `loss` must be a likelihood, but {full_name} {reason}, so the posterior "
        f"would be wrong. Compile with `tfp_bdl.likelihoods.{replacement}`.",
        f"loss={loss!r}",
    )
