"""The likelihood and the targets of each of a model's heads, as given or from its compiled loss.

A head is one of the model's outputs. They are counted in the order of `keras.tree.flatten`.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import keras

from tfp_bdl import likelihoods
from tfp_bdl._base import Nest, Shape, checks
from tfp_bdl._data import arrays
from tfp_bdl._keras import keras_internals
from tfp_bdl.likelihoods import Likelihood, Likelihoods

# A result for each head, nested as the model's outputs are. With one head, the result itself.
PerHead: TypeAlias = Nest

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


def check_likelihood(likelihood: Likelihoods) -> Likelihoods:
    """Refuses anything but None, a likelihood, or a list or dict with one per head."""
    if not all(isinstance(leaf, Likelihood | None) for leaf in keras.tree.flatten(likelihood)):
        rule = "a `tfp_bdl.likelihoods.Likelihood`, or a list or dict with one per head"
        raise TypeError(checks.message("likelihood", rule, likelihood))
    return likelihood


def head_names(model: keras.Model, outputs: Nest) -> list[str]:
    paths = [path for path, _ in keras.tree.flatten_with_path(outputs)]
    own_names = getattr(model, "output_names", None) or []
    if not isinstance(outputs, Mapping) and len(set(own_names)) == len(paths):
        return list(own_names)
    return ["/".join(map(str, path)) or "output" for path in paths]


def check_same_order(models: Iterable[keras.Model]) -> None:
    """Refuses models whose heads have the same names in another order."""
    orders = {tuple(getattr(model, "output_names", None) or ()) for model in models}
    if len({frozenset(order) for order in orders}) < len(orders):
        raise ValueError(
            f"Merged models must return their outputs in one order. Received: {sorted(orders)}"
        )


def per_head(likelihood: Any, names: list[str]) -> list[Any]:
    """One entry per head; a single one serves them all."""
    if not keras.tree.is_nested(likelihood):
        return [likelihood] * len(names)
    return _arrange("likelihood", likelihood, names)


def head_targets(y: Nest, names: list[str], is_scored: list[bool]) -> list[Any]:
    """One entry per head, which must not be None where the head is scored."""
    arranged = _arrange("y", y, names)
    for name, target, scored in zip(names, arranged, is_scored, strict=True):
        if scored and target is None:
            raise ValueError(
                "`y` must be given, or the dataset `x` must yield `(x, y)`. "
                f"Received: no targets for the output {name!r}"
            )
    return arranged


def head_weights(sample_weight: Nest, names: list[str]) -> list[Any]:
    """One entry per head, or None; a single array serves them all."""
    if isinstance(sample_weight, Mapping) or arrays.holds_several(sample_weight):
        return _arrange("sample_weight", sample_weight, names)
    return [sample_weight] * len(names)


def scored_heads(
    model: keras.Model, likelihood: Likelihoods, outputs: Any, y: Any, sample_weight: Nest = None
) -> list[tuple[Likelihood, Any, Any, Any]]:
    """The likelihood, targets, outputs and sample weights of each head that has a likelihood."""
    names = head_names(model, outputs)
    likelihoods = per_head(likelihood, names)
    targets = head_targets(y, names, [each is not None for each in likelihoods])
    weights = head_weights(sample_weight, names)
    heads = zip(likelihoods, targets, keras.tree.flatten(outputs), weights, strict=True)
    return [head for head in heads if head[0] is not None]


def _arrange(argument: str, values: Any, names: list[str]) -> list[Any]:
    if values is None:
        return [None] * len(names)
    if isinstance(values, Mapping):
        by_name = {"/".join(map(str, p)): v for p, v in keras.tree.flatten_with_path(values)}
        if not by_name.keys() <= set(names):
            raise ValueError(
                f"The keys of `{argument}` must name the model's outputs, {names}. "
                f"Received: {list(by_name)}"
            )
        return [by_name.get(name) for name in names]
    flat = keras.tree.flatten(values)
    if len(flat) != len(names):
        raise ValueError(
            f"`{argument}` must have an entry for each of the model's outputs, {names}. "
            f"Received: {len(flat)} entries"
        )
    return flat


class Objection(NamedTuple):
    """Why a compiled loss is not a likelihood, as the two parts of an error message."""

    problem: str
    received: str


def read_compiled_loss(model: keras.Model) -> Likelihoods:
    """The likelihood of each compiled loss, in their structure; None where it is not one."""
    return keras.tree.map_structure(likelihood_of, getattr(model, "loss", None))


def require_compiled_likelihood(model: keras.Model, outputs: Nest = None) -> None:
    """Raises `objection_to_loss`, if there is one, for a caller that also takes a `likelihood`."""
    if found := objection_to_loss(model, outputs):
        raise ValueError(
            f"{found.problem} Or, if the loss is scaled as you mean it, give the `likelihood` to "
            f"predict with. Received: {found.received}"
        )


def objection_to_loss(
    model: keras.Model, outputs: Nest = None, *, trusts_own: bool = False
) -> Objection | None:
    """Why the compiled loss is not the batch mean of a negative log-likelihood, if it is not.

    `outputs` are the model's, or their specs. With them, a stock cross-entropy is also refused
    where it would average over several labels. `trusts_own` accepts a loss that the user wrote,
    which may be scaled correctly, and a model without a compiled loss.
    """
    losses = [loss for loss in keras.tree.flatten(getattr(model, "loss", None)) if loss is not None]
    if trusts_own and not (losses := [loss for loss in losses if not _is_the_users(loss)]):
        return None
    if not losses:
        return Objection("Compile the model with a loss from `tfp_bdl.likelihoods`.", "None")
    for loss in losses:
        if likelihood_of(loss) is None or not _is_plain(loss_as_object(loss)):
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
    loss = loss_as_object(loss)
    return loss is keras.losses.mean_squared_error or type(loss) is keras.losses.MeanSquaredError


def loss_as_object(loss: Any) -> Any:
    if isinstance(loss, str):
        if loss.lower() in ("crossentropy", "ce"):
            return loss  # Keras picks its meaning from the shapes.
        loss = keras.losses.get(loss)
    name = getattr(loss, "__name__", "")
    if name in _FUNCTIONS and loss is getattr(keras.losses, name):
        return getattr(keras.losses, _FUNCTIONS[name])()
    return loss


def likelihood_of(loss: Any) -> likelihoods.Likelihood | None:
    loss = loss_as_object(loss)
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
    loss_object = loss_as_object(loss)
    full_name = getattr(loss_object, "__name__", type(loss_object).__name__)
    replacement = next(
        (new for word, new in _REPLACEMENTS.items() if word in full_name.lower()), "Normal(scale)"
    )
    hint = " To learn the scale, leave it out and end the model in `tfp_bdl.layers.LearnedScale()`."
    return Objection(
        f"The compiled `loss` must be a likelihood, but {full_name} {reason}, so the posterior "
        f"would be wrong. Compile with `tfp_bdl.likelihoods.{replacement}`."
        + (hint if "scale" in replacement else ""),
        f"loss={loss!r}",
    )
