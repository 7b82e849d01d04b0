"""Matching likelihoods and targets to a model's heads.

A head is one of the model's outputs. They are counted in the order of `keras.tree.flatten`.
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import keras

from tfp_bdl._base import checks
from tfp_bdl._base.types import Nest
from tfp_bdl._data import arrays
from tfp_bdl.likelihoods import Likelihood
from tfp_bdl.likelihoods._likelihood import Likelihoods

# A result for each head, nested as the model's outputs are. With one head, the result itself.
PerHead: TypeAlias = Nest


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
