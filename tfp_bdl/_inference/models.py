"""The model of each chain of `sample`, made and checked before any work."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import keras
import numpy as np

from tfp_bdl._backend import compiling, ops, positions_of
from tfp_bdl._base import Tensor, checks, warn
from tfp_bdl._data import Rows, arrays, as_batch, streams
from tfp_bdl._keras import datasets
from tfp_bdl._model import (
    BatchNormRefresher,
    ModelFunction,
    batch_norm_layers,
    check_likelihood,
    global_seeds,
    has_preprocessor,
    preprocess_call,
    preprocessor_of,
    preprocessor_seeds,
    read_compiled_loss,
    require_compiled_likelihood,
    scored_heads,
    training_pass,
)
from tfp_bdl._posterior import Posterior, log_likelihoods
from tfp_bdl._store import Chain, Record, in_memory
from tfp_bdl._units import Floors, Units, choose_units, floors_for, real_heads, units_of
from tfp_bdl.likelihoods import Likelihoods
from tfp_bdl.optimizers import check_can_sample
from tfp_bdl.priors import Prior

# MERGED _models


ModelSource: TypeAlias = keras.Model | Callable[[], keras.Model]
PriorsOf: TypeAlias = Callable[[keras.Model], list[Prior | None]]

_UNTRACEABLE: tuple[type[Exception], ...] = (
    *compiling.UNTRACEABLE,
    NotImplementedError,
    AttributeError,
)
_RULE = "a Keras model, or a function without arguments that returns one"


class Member(NamedTuple):
    """Where a chain starts. Chains of one architecture share its function, and so its traces."""

    model: keras.Model
    function: ModelFunction
    values: list[Tensor]  # Of `model.variables`.
    priors: list[Prior | None]  # For each of `model.trainable_weights`.
    seed: int
    refresher: BatchNormRefresher | None  # For a model with BatchNorm.


def make(source: ModelSource, batch: Rows, seed: int) -> keras.Model:
    """A function's model is built on `batch`, if need be."""
    if isinstance(source, keras.Model):
        if not source.built:
            rule = "built, so that chains can start from its weights: begin it with `keras.Input`"
            raise ValueError(checks.message("model", rule, source))
        return _checked(source)
    if isinstance(source, keras.Layer) or not callable(source):
        raise TypeError(checks.message("model", _RULE, source))
    with global_seeds(seed):
        model = source()
        if not isinstance(model, keras.Model):
            raise TypeError(f"`model` must be {_RULE}. Received: one that returned {model!r}")
        if not model.built:
            [example] = preprocess_call(model, [streams.first_examples(batch, 1)])
            model(arrays.as_tensors(example.x))
    return _checked(model)


def as_member(model: keras.Model, priors_of: PriorsOf, seed: int) -> Member:
    refresher = BatchNormRefresher(model) if batch_norm_layers(model) else None
    return Member(model, ModelFunction(model), _values_of(model), priors_of(model), seed, refresher)


def with_others(
    first: Member,
    models: Sequence[keras.Model],
    seeds: Sequence[int],
    priors_of: PriorsOf,
    likelihood: Likelihoods,
    batch: Rows,
) -> list[Member]:
    """A model that acts on `batch` as the first one does, shares its function."""
    members = [first]
    for model, seed in zip(models, seeds, strict=True):
        if _are_alike(first.model, model, likelihood, batch):
            values = _values_of(model)
            members.append(first._replace(values=values, seed=seed))
        else:
            members.append(as_member(model, priors_of, seed))
    return members


def hash_given_weights(model: keras.Model, *, is_borrowed: bool) -> str:
    """Of those that the seed does not set: all of a built model's, and a function's frozen ones."""
    return arrays.digest(model.get_weights()) if is_borrowed else _hash_frozen(model)


def training_loss(
    model: keras.Model, likelihood: Likelihoods, values: Sequence[Tensor], batch: Rows
) -> tuple[Tensor, list[Tensor]]:
    """The loss of Keras's `train_step`, and the next `values` of `model.variables`."""
    outputs, penalties, values = training_pass(model, values, batch.x)
    heads = scored_heads(model, likelihood, outputs, batch.y, batch.sample_weight)
    terms = [of_head(*arguments) for of_head, *arguments in heads]
    terms += map(ops.sum, penalties)
    return sum(ops.cast(term, terms[0].dtype) for term in terms), values


def likelihood_of(model: keras.Model, given: Likelihoods) -> Likelihoods:
    if any(head is not None for head in keras.tree.flatten(check_likelihood(given))):
        return given
    if getattr(model, "loss", None) is None:
        rule = "given, as `likelihoods.Normal()` or `Categorical()`, if the model is not compiled"
        raise ValueError(checks.message("likelihood", rule, given))
    require_compiled_likelihood(model)
    return read_compiled_loss(model)


def score_start(member: Member, likelihood: Likelihoods, data: Rows) -> float:
    """The loss of the initial weights. Reading it checks the data, the model and the likelihood."""
    chain = Chain(member.function, dict(enumerate(member.model.get_weights())))
    start = Posterior([in_memory(chain, Record(), {})], likelihood)
    try:
        with datasets.unmoved(data.x):
            [total], count = log_likelihoods(start, *data)
    except _UNTRACEABLE as error:
        raise ValueError(
            "`model` could not be compiled to a graph. Write its layers with `keras.ops`, or "
            f"compile it with `run_eagerly=True`. Received: a model that raised: {error}"
        ) from error
    return -float(total) / count


def _are_alike(
    first: keras.Model, second: keras.Model, likelihood: Likelihoods, batch: Rows
) -> bool:
    """Whether the first computes what the second does, given the same weights."""
    if first is second:
        return True
    kinds = [
        [type(model), *((v.shape, v.dtype, v.trainable) for v in model.variables)]
        for model in (first, second)
    ]
    if units_of(first) != units_of(second):
        return False
    # Some layers, such as `Normalization`, bake their frozen weights into a traced step.
    if kinds[0] != kinds[1] or _hash_frozen(first) != _hash_frozen(second):
        return False
    rng, values = np.random.default_rng(0), list(map(ops.convert, second.variables))
    for index in positions_of(second.trainable_weights, second.variables):
        values[index] += rng.normal(0, 0.1, values[index].shape)  # Zeros would hide some layers.

    def loss_of(model: keras.Model) -> Tensor:
        preprocess = preprocessor_of(model, seeds=preprocessor_seeds(0))
        return training_loss(model, likelihood, values, as_batch(preprocess(batch)))[0]

    return bool(loss_of(first) == loss_of(second))


def _values_of(model: keras.Model) -> list[Tensor]:
    """A copy, which outlasts a `fit` of the model."""
    return [ops.convert(variable.numpy()) for variable in model.variables]


def _hash_frozen(model: keras.Model) -> str:
    return arrays.digest([variable.numpy() for variable in model.non_trainable_weights])


def _checked(model: keras.Model) -> keras.Model:
    if not model.trainable_weights:
        raise ValueError(checks.message("model", "a model with trainable weights", model))
    for variable in model.trainable_weights:
        check_can_sample(variable)
    return model


# MERGED _standardizing:
# The units in which `sample` runs its models, and the floors under their noise scales.


_MOST_TO_PREPROCESS = 2048  # Examples. Tokenising is slow, and resized images are large.
_OWN_STEP = (
    "They cannot be standardised, since the model has its own `train_step` or `compute_loss`."
)


class Standardization(NamedTuple):
    """`units` has an entry for each chain."""

    units: list[Units]
    floors: Floors

    @classmethod
    def choose(
        cls,
        models: Sequence[keras.Model],
        likelihood: Likelihoods,
        batches: Sequence[Rows],
        *,
        has_own_prior: bool,
    ) -> Self:
        """It refuses data that the automatic prior cannot fit, if that cannot be standardised."""
        heads, units = real_heads(models[0], likelihood, _as_called(models[0], batches)), {}
        for model in dict.fromkeys(models):
            inputs = _as_called(model, batches)
            may_scale = not has_own_prior and has_stock_step(model)
            units[model], found = choose_units(model, heads, inputs, may_scale=may_scale)
            for text, is_by_choice, cure in found:
                if not has_own_prior and not has_stock_step(model):
                    raise ValueError(f"{text} {_OWN_STEP} {cure}")
                if not is_by_choice:
                    raise ValueError(f"{text} {cure}")
                if model is models[0]:
                    warn(f"{text} The prior and the weights are used as they are.")
        return cls([units[model] for model in models], floors_for(likelihood, heads))

    @classmethod
    def read(cls, chosen: Mapping[str, Any], chains: int) -> Self:
        """What an earlier call in the same directory chose."""
        units = [Units(**each) for each in chosen.get("units", [])]
        return cls([*units, *[Units()] * chains][:chains], chosen.get("floors", []))

    def as_json(self) -> dict[str, Any]:
        return {"units": list(map(dataclasses.asdict, self.units)), "floors": self.floors}


def _as_called(model: keras.Model, batches: Sequence[Rows]) -> Sequence[Rows]:
    if not has_preprocessor(model):
        return batches
    found = preprocess_call(model, batches)
    return streams.excerpt_of_batches(found, examples=_MOST_TO_PREPROCESS)


def has_stock_step(model: keras.Model) -> bool:
    return all(
        name not in vars(model) and getattr(type(model), name) is getattr(keras.Model, name)
        for name in ("train_step", "compute_loss")
    )
