"""Converting a stock Keras model into a copy with mean-field layers."""

import collections
import functools
import random
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import keras
import numpy as np

from tfp_bdl import priors
from tfp_bdl._base import checks
from tfp_bdl._keras import keras_internals
from tfp_bdl._model import copy_model, is_graph, leaf_layers, prepend_preprocessor
from tfp_bdl.layers import _gaussian, _mean_field_linear
from tfp_bdl.layers._learned import LearnedOutputs, LearnedScale
from tfp_bdl.layers._mean_field import check_prior
from tfp_bdl.layers._mean_field_wrapper import (
    MeanField,
    can_be_wrapped,
    refuse_constraints_and_regularizers,
    require_plain_weights,
    weights_to_sample,
)
from tfp_bdl.layers._variational import variational_layers

_COUNTERPARTS: dict[Any, Any] = {
    keras.layers.Dense: _mean_field_linear.MeanFieldDense,
    keras.layers.Conv1D: _mean_field_linear.MeanFieldConv1D,
    keras.layers.Conv2D: _mean_field_linear.MeanFieldConv2D,
    keras.layers.Conv3D: _mean_field_linear.MeanFieldConv3D,
}
_KEPT_ARGUMENTS = ("name", "activation", "use_bias", "activity_regularizer")
# By default these are not converted: they scale activations, or hold a likelihood's parameters.
_POINT_ESTIMATES = (keras.layers.BatchNormalization, LearnedScale, LearnedOutputs)

# Layers or nested models, given as themselves or by name; or a test of each layer.
LayerChoice: TypeAlias = (
    keras.Layer | str | Collection[keras.Layer | str] | Callable[[keras.Layer], bool] | None
)


def to_mean_field(
    model: keras.Model,
    *,
    num_data: int,
    layers: LayerChoice = None,
    prior: priors.PriorSpec = priors.DEFAULT,
    initial_scale: float = 0.01,
    kl_weight: float = 1.0,
    estimator: str = "local",
    use_mean: bool = False,
    seed: int | None = None,
    **kwargs: Any,
) -> keras.Model:
    """Returns a copy of `model` with mean-field layers, whose means start at the model's weights.

    Dense and Conv layers become `layers.MeanFieldDense` and the like, and every other trainable
    layer is wrapped in a `layers.MeanField`. Only BatchNormalization, `layers.LearnedScale` and
    `layers.LearnedOutputs` stay point estimates, unless `layers="all"`. Frozen layers stay frozen.

    >>> import keras
    >>> import numpy as np
    >>> import tfp_bdl as bdl
    >>> layers = [keras.Input((2,)), keras.layers.Dense(8, "relu"), keras.layers.Dense(3)]
    >>> model = keras.Sequential(layers)
    >>> bayesian = bdl.to_mean_field(model, num_data=1000, layers=model.layers[-1])
    >>> [type(layer).__name__ for layer in bayesian.layers]
    ['Dense', 'MeanFieldDense']
    >>> x = np.ones((4, 2))
    >>> with bdl.layers.posterior_mean(bayesian):
    ...     np.allclose(bayesian(x), model(x), atol=1e-6)
    True

    Args:
        model: A built Sequential or functional model, which may nest others.
        num_data: The number of training examples.
        layers: The layers to convert. Give `"all"`; a layer of any kind, a nested model, a name or
            a list of these; or a function from a layer to a bool. A nested model or a function
            selects only Dense and Conv layers.
        prior: A prior for every weight, `Normal(1.0)` by default, or a dict from patterns of the
            weights' paths to priors. It replaces the weights' regularizers, and must be given if
            they have any.
        initial_scale: Every weight's standard deviation at the start.
        kl_weight: The factor on each layer's KL; 1 gives the Bayesian posterior.
        estimator: What a training step samples: `"local"`, `"flipout"` or `"sampling"`.
            `layers.MeanFieldDense` compares them. A `MeanField` always samples its weights.
        use_mean: Whether the new layers use their means instead of sampling, which `fit` refuses.
        seed: The seed from which each layer's own seed is derived.
        **kwargs: Any other keyword that all the new layers take, such as `dtype` or `trainable`. It
            replaces the value that would be copied from the stock layer. A `MeanField` gets
            only `trainable` from these keywords.

    Returns:
        An uncompiled model that shares nothing with `model`.

    Raises:
        ValueError: If the model is subclassed or unbuilt, there is no layer to convert, or a chosen
            one uses LoRA or quantisation, has a constraint, or shares weights with another layer.
    """
    if not is_graph(model) or not model.built:
        raise ValueError(
            "`model` must be a built Sequential or functional model. In a subclassed one, write "
            f"the mean-field layers yourself. Received: model={model!r}"
        )
    chosen = _choose(model, layers)
    _require_unshared(model, chosen)
    prior_of = _priors_by_layer(check_prior(prior), chosen)
    seeds = random.Random(checks.seed(seed))
    options = {"num_data": num_data, "initial_scale": initial_scale, "kl_weight": kl_weight}
    options |= kwargs | {"use_mean": use_mean}
    counterparts, wrappers = {}, {}
    for layer in chosen:
        own: dict[str, Any] = options | {"prior": prior_of[layer], "seed": seeds.getrandbits(31)}
        if type(layer) in _COUNTERPARTS:
            counterparts[layer] = _counterpart(layer, estimator=estimator, **own)
        else:
            own = {k: v for k, v in own.items() if k not in kwargs or k == "trainable"}
            wrappers[layer] = functools.partial(MeanField, name=layer.name, **own)
    checks.one_of("estimator", estimator, _gaussian.ESTIMATORS)
    if not counterparts and (unused := sorted(kwargs.keys() - {"trainable"})):
        raise TypeError(f"No Dense or Conv layer is converted, to take the keywords {unused}.")
    copy = copy_model(model, counterparts, wrappers)
    for layer, counterpart in counterparts.items():
        for name, mean in zip(("kernel", "bias"), _means(layer), strict=False):
            getattr(counterpart, name).assign(np.array(mean))  # JAX would share the buffer.
    return prepend_preprocessor(model, copy)


def _choose(model: keras.Model, layers: LayerChoice) -> list[keras.Layer]:
    """The layers to convert, in the model's order."""
    linear = [layer for layer in leaf_layers(model) if type(layer) in _COUNTERPARTS]
    names = [layer.name for layer in keras_internals.all_layers(model)]
    if isinstance(layers, str) and layers == "all" and "all" not in names:
        chosen = _all_trainable(model)
    elif layers is None:
        chosen = [each for each in _all_trainable(model) if not isinstance(each, _POINT_ESTIMATES)]
    elif callable(layers) and not isinstance(layers, keras.Layer):
        chosen = [layer for layer in linear if layers(layer)]
    else:
        entries = layers if isinstance(layers, list | tuple | set) else [layers]
        named = {leaf for entry in entries for leaf in _named(model, entry, linear)}
        chosen = [layer for layer in leaf_layers(model) if layer in named]
    if not chosen:
        rule = "a choice of at least one of the model's (by default, trainable) layers"
        raise ValueError(checks.message("layers", rule, layers))
    return chosen


def _all_trainable(model: keras.Model) -> list[keras.Layer]:
    variational = {id(v) for layer in variational_layers(model) for v in layer.weights}
    found = [
        layer
        for layer in leaf_layers(model)
        if any(id(weight) not in variational for weight in layer.trainable_weights)
    ]
    if mixed := [layer.name for layer in found if not _can_convert(layer)]:
        raise ValueError(
            f"The layers {mixed} are partly variational, so the rest of their weights cannot be "
            "converted. Make those mean-field yourself, or name the other layers in `layers`."
        )
    return found


def _can_convert(layer: keras.Layer) -> bool:
    return bool(weights_to_sample(layer)) and can_be_wrapped(layer)


def _named(model: keras.Model, entry: Any, linear: list[keras.Layer]) -> list[keras.Layer]:
    """The layers that one entry of the `layers` argument stands for."""
    matches = [one for one in keras_internals.all_layers(model) if entry in (one, one.name)]
    candidates = [layer for layer in leaf_layers(model) if _can_convert(layer)]
    found = [leaf for match in matches for leaf in leaf_layers(match) if leaf in linear]
    if not (found := found or [match for match in matches if match in candidates]):
        raise ValueError(
            f"`layers` must be among the model's layers, {[each.name for each in candidates]}, or "
            f'nested models with Dense or Conv layers; or "all". Received: {entry!r}'
        )
    return found


def _require_unshared(model: keras.Model, chosen: list[keras.Layer]) -> None:
    """A converted layer samples its own weights, and a layer that shared them would not."""
    users = collections.defaultdict(list)
    for layer in leaf_layers(model):
        for variable in weights_to_sample(layer):
            users[id(variable)].append(layer)
    for layers in users.values():
        if len(layers) > 1 and not set(chosen).isdisjoint(layers):
            raise ValueError(
                f"The layers {[layer.name for layer in layers]} share weights, which converting "
                "would untie. Put all their uses inside one layer, or leave them out of `layers`."
            )


def _means(layer: keras.Layer) -> list[keras.Variable]:
    """The stock layer's weights that become means: of a linear one, the kernel and any bias."""
    if type(layer) not in _COUNTERPARTS:
        return weights_to_sample(layer)
    return [layer.kernel, layer.bias] if layer.use_bias else [layer.kernel]


def _priors_by_layer(prior: priors.PriorSpec, layers: list[keras.Layer]) -> dict[Any, Any]:
    """Each layer's `prior` argument. Patterns are matched here, where the paths are the model's."""
    for layer in layers:
        require_plain_weights(layer)
    all_means = [mean for layer in layers for mean in _means(layer)]
    refuse_constraints_and_regularizers(all_means, prior)
    if not isinstance(prior, Mapping):
        return dict.fromkeys(layers, prior)
    resolved = iter(priors.resolve(prior, all_means))
    found: dict[Any, Any] = {}
    for layer in layers:
        own = [next(resolved) for _ in _means(layer)]
        if type(layer) in _COUNTERPARTS:
            found[layer] = dict(zip(("kernel$", "bias$"), own, strict=False))
        else:
            found[layer] = priors.by_path(_means(layer), own)
    return found


def _counterpart(layer: keras.Layer, **options: Any) -> keras.Layer:
    shape = ("units",) if isinstance(layer, keras.layers.Dense) else _mean_field_linear.GEOMETRY
    kept = {name: getattr(layer, name) for name in (*shape, *_KEPT_ARGUMENTS)}
    kept |= {"dtype": layer.dtype_policy, "trainable": layer.trainable}
    return _COUNTERPARTS[type(layer)](**kept | options)
