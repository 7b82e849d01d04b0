"""The start of each chain of `sample`: its values, priors and units, and its checks."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import keras
import numpy as np

from tfp_bdl._backend import compiling, ops, positions_of
from tfp_bdl._base import Nest, Tensor, checks, warn
from tfp_bdl._chain import has_stock_step
from tfp_bdl._data import Rows, arrays, as_batch, streams
from tfp_bdl._graph import graphs
from tfp_bdl._keras import datasets
from tfp_bdl._model import (
    BatchNormRefresher,
    ModelFunction,
    Outputs,
    batch_norm_layers,
    check_likelihood,
    has_preprocessor,
    preprocess_call,
    preprocessor_of,
    preprocessor_seeds,
    read_compiled_loss,
    require_compiled_likelihood,
    scored_heads,
    training_pass,
)
from tfp_bdl._units import (
    Floors,
    Units,
    choose_units,
    floors_for,
    network_of,
    real_heads,
    trained_weights,
    units_of,
)
from tfp_bdl.likelihoods import (
    Likelihoods,
    check_last_layer,
    combine_weights,
    log_probs,
    look_like_probabilities,
    require_mask,
)
from tfp_bdl.priors import Prior, deserialize

PriorsOf: TypeAlias = Callable[[keras.Model], list[Prior | None]]

_UNTRACEABLE: tuple[type[Exception], ...] = (
    *compiling.TRACING_ERRORS,
    NotImplementedError,
    AttributeError,
)
_MOST_TO_PREPROCESS = 2048  # Examples. Tokenising is slow, and resized images are large.
_OWN_STEP = (
    "They cannot be standardised, since the model has its own `train_step` or `compute_loss`."
)


class ChainStart(NamedTuple):
    """Where a chain starts. Chains of one architecture differ only in `values` and `seed`."""

    model: keras.Model
    function: ModelFunction
    values: list[Tensor]  # Of `model.variables`.
    priors: list[Prior | None]  # For each of `model.trainable_weights`.
    seed: int
    refresher: BatchNormRefresher | None  # For a model with BatchNorm.

    @classmethod
    def of(cls, model: keras.Model, priors_of: PriorsOf, seed: int) -> Self:
        refresher = BatchNormRefresher(model) if batch_norm_layers(model) else None
        values = _copy_values(model)
        return cls(model, ModelFunction(model), values, priors_of(model), seed, refresher)

    @property
    def weights(self) -> list[Tensor]:
        """The initial value of each of `model.weights`."""
        return [self.values[i] for i in positions_of(self.model.weights, self.model.variables)]


class Standardization(NamedTuple):
    """The units in which each chain runs its model, and the floors under the noise scales."""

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
        likeness: "Likeness",
    ) -> Self:
        """Refuses data that does not suit the automatic prior and cannot be standardised."""
        heads, units = real_heads(models[0], likelihood, as_called(models[0], batches)), {}
        first_alike = {model: likeness.first_like(model) for model in models}
        for model in dict.fromkeys(first_alike.values()):
            if own := units_of(model):  # An estimator has chosen them.
                units[model] = own
                continue
            inputs = as_called(model, batches)
            may_scale = not has_own_prior and has_stock_step(model)
            units[model], found = choose_units(model, heads, inputs, may_scale=may_scale)
            for text, is_by_choice, cure in found:
                if not has_own_prior and not has_stock_step(model):
                    raise ValueError(f"{text} {_OWN_STEP} {cure}")
                if not is_by_choice:
                    raise ValueError(f"{text} {cure}")
                if model is models[0]:
                    warn(f"{text} The prior and the weights are used as they are.")
        return cls([units[first_alike[model]] for model in models], floors_for(likelihood, heads))


class Likeness:
    """Tells which of some models train alike, given the same weights. It traces each at most once.

    Any units that they are later wrapped in count too.
    """

    def __init__(self, models: Sequence[keras.Model], batch: Rows) -> None:
        self._is_one_model, self._firsts = len(set(models)) == 1, dict[Hashable, keras.Model]()
        self._kind_of = functools.cache(lambda network: _kind_of(network, batch))

    def first_like(self, model: keras.Model) -> keras.Model:
        """The first model of its kind that was asked about."""
        network = None if self._is_one_model else self._kind_of(network_of(model))
        return self._firsts.setdefault((network, repr(units_of(model))), model)


def read_priors(stored: list[Any] | None, model: keras.Model) -> list[Prior | None] | None:
    """The priors of `model.trainable_weights` from a `Chain.priors`; None if it lacks them."""
    configs = dict(stored or ())
    try:
        return [
            deserialize(configs[i]) for i in positions_of(model.trainable_weights, model.weights)
        ]
    except (KeyError, TypeError, ValueError):
        return None


def likelihood_of(model: keras.Model, given: Likelihoods) -> Likelihoods:
    if any(head is not None for head in keras.tree.flatten(check_likelihood(given))):
        return given
    if getattr(model, "loss", None) is None:
        rule = "given, as `likelihoods.Normal()` or `Categorical()`, if the model is not compiled"
        raise ValueError(checks.message("likelihood", rule, given))
    require_compiled_likelihood(model)
    return read_compiled_loss(model)


def start_chains(
    first: ChainStart,
    models: Sequence[keras.Model],
    seeds: Sequence[int],
    priors_of: PriorsOf,
    likeness: Likeness,
) -> list[ChainStart]:
    """The start of every chain. A model that computes what the first does shares its traces."""
    wanted = likeness.first_like(first.model)
    starts, described = [], list(map(repr, first.priors))
    for model, seed in zip(models, seeds, strict=True):
        if model is first.model:
            starts.append(first._replace(seed=seed))
        elif (
            list(map(repr, priors_of(model))) == described  # Trained weights are their centre.
            and likeness.first_like(model) is wanted
        ):
            starts.append(first._replace(values=_copy_values(model), seed=seed))
        else:
            starts.append(ChainStart.of(model, priors_of, seed))
    return starts


def hash_frozen_weights(model: keras.Model) -> str:
    return arrays.digest([variable.numpy() for variable in model.non_trainable_weights])


def initial_loss(start: ChainStart, likelihood: Likelihoods, data: Rows, batch_size: int) -> float:
    """The mean loss of the initial weights.

    Computing it refuses a model, a likelihood and data that do not suit each other.
    """
    total, count = 0.0, 0
    with refusing_untraceable(), datasets.keeping_position(data.x):
        for batch, outputs in _run_model(start, streams.weighted(*data, batch_size)):
            total += _log_likelihood(start.function, likelihood, batch, outputs)
            count += streams.count_examples(batch)
    return -total / count


@contextlib.contextmanager
def refusing_untraceable() -> Iterator[None]:
    try:
        yield
    except _UNTRACEABLE as error:
        raise ValueError(
            "`model` could not be compiled to a graph. Write its layers with `keras.ops`, or "
            f"compile it with `run_eagerly=True`. Received: a model that raised: {error}"
        ) from error


def _run_model(start: ChainStart, batches: Iterator[Rows]) -> Iterator[tuple[Rows, Outputs]]:
    """Each batch after any preprocessor, with the model's outputs for it."""
    function, weights = start.function, start.weights
    by_position, key = dict(enumerate(weights)), ops.namespace().zeros([2], "uint32")
    forward = compiling.jit(function.forward, xla=function.uses_xla, autograph=True, loose=True)
    if has_preprocessor(start.model):
        batches = map(preprocessor_of(start.model), batches)
    for number, batch in enumerate(batches):
        x = arrays.as_tensors(batch.x)
        if function.is_eager:
            yield batch, function(by_position, x, key, shares_noise=False)
            continue
        if number == 0:  # Predictions reuse this trace. It also shows a last softmax or sigmoid.
            function.refuse_live(function.program_for(x).variables, by_position)
        yield batch, forward(weights, x, key)


def _log_likelihood(
    function: ModelFunction, likelihood: Likelihoods, batch: Rows, outputs: Outputs
) -> float:
    """The sum over a batch and over the heads."""
    positions = keras.tree.pack_sequence_as(function.structure, list(range(len(outputs.values))))
    heads = scored_heads(function.model, likelihood, positions, batch.y, batch.sample_weight)
    if len({tuple(outputs.values[position].shape[:1]) for _, _, position, _ in heads}) > 1:
        raise ValueError(
            "Heads are scored together, so they must have equally many rows. Give the others None "
            "in `likelihood`."
        )
    total = 0.0
    for head_likelihood, y, position, sample_weight in heads:
        values = np.asarray(outputs.values[position])
        if values.shape[:1] != y.shape[:1] or not values.size:
            rule = f"[examples, ...] for a batch of {len(y)} targets, and not empty"
            raise ValueError(checks.message("outputs.shape", rule, values.shape))
        takes_logits = getattr(head_likelihood, "from_logits", False)
        is_probability = function.is_probability[position] or (
            takes_logits and look_like_probabilities(values)
        )
        check_last_layer(head_likelihood, is_probability=is_probability)
        require_mask(function.masks_lost_in[position], sample_weight)
        weights = combine_weights(outputs.masks[position], sample_weight)
        total += np.sum(np.asarray(log_probs(head_likelihood, y, values, weights)), dtype=float)
    return total


def _kind_of(model: keras.Model, batch: Rows) -> object:
    """Equal for two models only if they train alike, and the same weights are already trained."""
    function = ModelFunction(model)
    if function.is_eager:
        return model  # It has no graph to compare, and no trace to share.
    if has_preprocessor(model):
        batch = preprocessor_of(model, seeds=preprocessor_seeds(0))(batch)

    def run(values: list[Tensor], x: Nest) -> list[Tensor]:
        return arrays.leaves(training_pass(model, values, x))

    def spec_of(value: Any) -> Any:
        """With the batch's length, which a layer may read in training."""
        return None if value is None else compiling.spec(value.shape, value.dtype)

    specs = (
        list(map(spec_of, model.variables)),
        keras.tree.map_structure(spec_of, as_batch(batch.x)),
    )
    graph = graphs.Program(run, specs, autograph=True, tables=function.tables)
    sampled, trained = (
        positions_of(model.trainable_weights, model.variables),
        trained_weights(model),
    )
    are_trained = tuple(id(variable) in trained for variable in model.trainable_weights)
    # Through `fit`, layers such as `Normalization` make their frozen weights constants of the step.
    frozen = hash_frozen_weights(model)
    return type(model), graph.fingerprint, tuple(sampled), are_trained, frozen, arrays.digest(batch)


def _copy_values(model: keras.Model) -> list[Tensor]:
    """A copy of `model.variables`, which outlasts a `fit` of the model."""
    return [ops.convert(variable.numpy()) for variable in model.variables]


def as_called(model: keras.Model, batches: Sequence[Rows]) -> Sequence[Rows]:
    """The batches as the model's `call` receives them."""
    if not has_preprocessor(model):
        return batches
    found = preprocess_call(model, batches)
    return streams.excerpt_of_batches(found, examples=_MOST_TO_PREPROCESS)
