"""A variational copy of a stock model."""

import functools
import math
import random
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import keras
import numpy as np

from tfp_bdl import priors
from tfp_bdl._backend import keras_internals
from tfp_bdl._base import checks
from tfp_bdl._base.warning import warn
from tfp_bdl._model.copying import copy_model, is_graph, leaves
from tfp_bdl.layers._mean_field import conv, estimators, wrapper
from tfp_bdl.layers._mean_field.dense import MeanFieldDense
from tfp_bdl.layers._mean_field.factorised import check_prior
from tfp_bdl.layers._variational import variational_layers

_COUNTERPARTS: dict[Any, Any] = {
    keras.layers.Dense: MeanFieldDense,
    keras.layers.Conv1D: conv.MeanFieldConv1D,
    keras.layers.Conv2D: conv.MeanFieldConv2D,
    keras.layers.Conv3D: conv.MeanFieldConv3D,
}
_KEPT = ("name", "activation", "use_bias", "kernel_constraint", "bias_constraint")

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
    """A copy of `model` whose Dense and Conv layers are mean-field, their means at its weights.

    With `layers="all"` every other layer with trainable weights is too, inside a
    `layers.MeanField`. By default those stay deterministic, and a warning gives their share of the
    weights. Frozen layers stay frozen.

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
        layers: Which to convert: `"all"`; a layer of any kind, a nested model or a name, or a list
            of them; or a function from a layer to a bool. A nested model or a function chooses
            among the Dense and Conv layers, as the default does, which takes all that are
            trainable.
        prior: One for all, `Normal(1.0)` by default; or a dict of patterns, matched against the
            paths of the model's variables. It replaces their regularizers.
        initial_scale: Every weight's standard deviation at the start.
        kl_weight: What multiplies each layer's KL; 1 is the Bayesian posterior.
        estimator: What a training step samples: `"local"`, `"flipout"` or `"sampling"`.
            `layers.MeanFieldDense` compares them. A `MeanField` always samples its weights.
        use_mean: Whether the new layers use their means instead of sampling. Do not train with it.
        seed: Each layer gets its own seed from this one.
        **kwargs: Any other keyword that all the new layers take, such as `dtype`, `trainable` or
            `kernel_constraint`. It replaces the value that would be copied from the stock layer. Of
            these a `MeanField` takes only `trainable`.

    Returns:
        An uncompiled model that shares nothing with `model`.

    Raises:
        ValueError: If the model is subclassed or unbuilt, there is no layer to convert, or a chosen
            one uses LoRA or quantisation.
    """
    if not is_graph(model) or not model.built:
        raise ValueError(
            "`model` must be a built Sequential or functional model. In a subclassed one, write "
            f"the mean-field layers yourself. Received: model={model!r}"
        )
    chosen = _choose(model, layers)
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
            wrappers[layer] = functools.partial(wrapper.MeanField, name=layer.name, **own)
    checks.one_of("estimator", estimator, estimators.BY_NAME)
    if not counterparts and (unused := sorted(kwargs.keys() - {"trainable"})):
        raise TypeError(f"No Dense or Conv layer is converted, to take the keywords {unused}.")
    copy = copy_model(model, counterparts, wrappers)
    for layer, counterpart in counterparts.items():
        for name, mean in _means(layer).items():
            getattr(counterpart, name).assign(np.array(mean))  # JAX would share the memory.
    return copy


def _choose(model: keras.Model, layers: LayerChoice) -> list[keras.Layer]:
    linear = [layer for layer in leaves(model) if type(layer) in _COUNTERPARTS]
    names = [layer.name for layer in keras_internals.all_layers(model)]
    if isinstance(layers, str) and layers == "all" and "all" not in names:
        chosen = [each for each in leaves(model) if each.trainable_weights and _can_convert(each)]
        _warn_of_the_rest(model, chosen, "They are in layers that are partly variational.")
    elif layers is None:
        chosen = [layer for layer in linear if layer.trainable]
        _warn_of_the_rest(model, chosen, 'To convert those too, pass `layers="all"`.')
    elif callable(layers) and not isinstance(layers, keras.Layer):
        chosen = [layer for layer in linear if layers(layer)]
    else:
        entries = layers if isinstance(layers, list | tuple | set) else [layers]
        named = {leaf for entry in entries for leaf in _named(model, entry, linear)}
        chosen = [layer for layer in leaves(model) if layer in named]
    if not chosen:
        rule = (
            "a choice of at least one of the model's (by default, trainable) Dense or Conv layers, "
            'or "all" for layers of any kind'
        )
        raise ValueError(checks.message("layers", rule, layers))
    return chosen


def _can_convert(layer: keras.Layer) -> bool:
    return bool(wrapper.weights_to_sample(layer)) and wrapper.can_be_wrapped(layer)


def _named(model: keras.Model, entry: Any, linear: list[keras.Layer]) -> list[keras.Layer]:
    matches = [one for one in keras_internals.all_layers(model) if entry in (one, one.name)]
    candidates = [layer for layer in leaves(model) if _can_convert(layer)]
    found = [leaf for match in matches for leaf in leaves(match) if leaf in linear]
    if not (found := found or [match for match in matches if match in candidates]):
        raise ValueError(
            f"`layers` must be among the model's layers, {[each.name for each in candidates]}, or "
            f'nested models with Dense or Conv layers; or "all". Received: {entry!r}'
        )
    return found


def _warn_of_the_rest(model: keras.Model, chosen: list[keras.Layer], advice: str) -> None:
    """A normalisation's or a noise's few scales are worth no warning by themselves."""
    converted = {id(v) for layer in chosen for v in layer.weights}
    variational = {id(v) for layer in variational_layers(model) for v in layer.weights}
    weights = [v for v in model.trainable_weights if id(v) not in variational]
    left = {id(v): v for v in weights if id(v) not in converted}
    if chosen and any(variable.ndim > 1 for variable in left.values()):
        inner: list[keras.Layer] = [
            e for e in keras_internals.all_layers(model) if isinstance(e, (*_COUNTERPARTS,))
        ]
        layers = dict.fromkeys([*leaves(model), *inner])
        names = [e.name for e in layers if not left.keys().isdisjoint(map(id, e.weights))]
        count, total = (sum(math.prod(v.shape) for v in each) for each in (left.values(), weights))
        warn(
            f"{count:,} of the {total:,} trainable weights ({count / total:.1%}) stay "
            f"deterministic, so the posterior is too sure of itself: those of {names}. {advice}"
        )


def _means(layer: keras.Layer) -> dict[str, Any]:
    if type(layer) not in _COUNTERPARTS:
        return {str(i): mean for i, mean in enumerate(wrapper.weights_to_sample(layer))}
    return (
        {"kernel": layer.kernel, "bias": layer.bias} if layer.use_bias else {"kernel": layer.kernel}
    )


def _priors_by_layer(prior: priors.PriorSpec, layers: list[keras.Layer]) -> dict[Any, Any]:
    linear = [layer for layer in layers if type(layer) in _COUNTERPARTS]
    for layer in layers:
        wrapper.require_plain_weights(layer)
    found = [mean.path for layer in linear for mean in _means(layer).values() if mean.regularizer]
    if prior is priors.DEFAULT and found:  # A `MeanField` warns for itself.
        warn(
            f"In the copy, the prior {prior} takes the place of the regularizers of {found}. "
            "Pass a `prior` to choose it."
        )
    if not isinstance(prior, Mapping):
        return dict.fromkeys(layers, prior)
    resolved = iter(priors.resolve(prior, [v for layer in layers for v in _means(layer).values()]))

    def next_of(layer: keras.Layer) -> priors.PriorSpec:
        own = {f"{name}$": next(resolved) for name in _means(layer)}
        means = list(_means(layer).values())
        return own if layer in linear else priors.by_path(means, list(own.values()))

    return {layer: next_of(layer) for layer in layers}


def _counterpart(layer: keras.Layer, **options: Any) -> keras.Layer:
    shape = ("units",) if isinstance(layer, keras.layers.Dense) else conv.GEOMETRY
    kept = {name: getattr(layer, name) for name in (*shape, *_KEPT, "activity_regularizer")}
    kept |= {"dtype": layer.dtype_policy, "trainable": layer.trainable}
    return _COUNTERPARTS[type(layer)](**kept | options)
