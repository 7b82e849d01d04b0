"""The model that each chain of `sample` starts from: made or carried on, and checked."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import keras
import numpy as np

from tfp_bdl._backend import compiling, ops, positions_of
from tfp_bdl._base import Nest, Tensor, checks, silenced, warn
from tfp_bdl._chain import check_can_sample, has_stock_step
from tfp_bdl._data import Rows, arrays, as_batch, streams
from tfp_bdl._graph import graphs
from tfp_bdl._inference.data import TrainingData
from tfp_bdl._keras import datasets
from tfp_bdl._model import (
    BatchNormRefresher,
    ModelFunction,
    Outputs,
    batch_norm_layers,
    check_likelihood,
    copy_weights,
    derive_seed,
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
from tfp_bdl._posterior import Posterior, chain_labels, draws_of
from tfp_bdl._store import Chain, Draw
from tfp_bdl._units import (
    Floors,
    Units,
    choose_units,
    floors_for,
    network_of,
    real_heads,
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
from tfp_bdl.priors import Prior, PriorSpec, deserialize

ModelSource: TypeAlias = keras.Model | Callable[[], keras.Model]
PriorsOf: TypeAlias = Callable[[keras.Model], list[Prior | None]]

_UNTRACEABLE: tuple[type[Exception], ...] = (
    *compiling.TRACING_ERRORS,
    NotImplementedError,
    AttributeError,
)
_MOST_TO_PREPROCESS = 2048  # Examples. Tokenising is slow, and resized images are large.
_RULE = "a Keras model, or a function without arguments that returns one, or a `Posterior`"
_CHAINS = 4
_OWN_STEP = (
    "They cannot be standardised, since the model has its own `train_step` or `compute_loss`."
)


class Asked(NamedTuple):
    """The checked arguments of `sample` that say what to sample. None leaves one to the recipe."""

    likelihood: Likelihoods
    prior: PriorSpec | str
    chains: int
    epochs: int | None
    batch_size: int | None
    temperature: float | None
    has_budget: bool
    is_users_temperature: bool  # If not, `sample` chose it, or is yet to.

    def for_recipe(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("epochs", "batch_size", "temperature")}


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
    ) -> Self:
        """Refuses data that does not suit the automatic prior and cannot be standardised."""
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


class FromScratch:
    """The origin of chains that start from a model, or from the models that a function makes.

    Attributes:
        columns: The labels to match data frames to.
        chains: How many chains to run by default.
    """

    def __init__(self, source: ModelSource) -> None:
        self._source, self.chains = source, _CHAINS
        self.columns: arrays.Columns = {}

    def complete(self, asked: Asked, data: TrainingData) -> Asked:
        """Fills in the left-out settings that the origin decides."""
        return asked

    def seeds(self, seed: int, chains: int) -> list[int]:
        return [derive_seed(seed, index) for index in range(chains)]

    def models(self, seeds: Sequence[int], batch: Rows) -> list[keras.Model]:
        return [make_model(self._source, batch, seed) for seed in seeds]

    def is_users(self, models: Sequence[keras.Model]) -> bool:
        """Whether the models must not be changed."""
        return isinstance(self._source, keras.Model) or len(set(models)) < len(models)

    def hash_given_weights(self, models: Sequence[keras.Model]) -> list[str]:
        """The seed sets none of a built model's weights, and none that are frozen."""
        if self.is_users(models):
            return [arrays.digest(model.get_weights()) for model in models]
        return list(map(hash_frozen_weights, models))

    def priors(self, index: int, model: keras.Model) -> list[Prior | None] | None:
        """The priors that a chain already has."""
        return None

    def standardization(self, models: Sequence[keras.Model], **options: Any) -> Standardization:
        return Standardization.choose(models, **options)

    def has_floor(self, likelihood: Likelihoods) -> bool:
        """Whether an earlier run gave this likelihood its `min_scale`."""
        return False

    def moved(self, starts: list[ChainStart]) -> list[ChainStart]:
        """The starts of `models`, with the weights that the chains really start from."""
        return starts


class CarriedOn:
    """As `FromScratch`, for chains that carry on from the draws of a sampled posterior.

    The models are rebuilt untrained, and get a draw's weights only in `moved`. So nothing can take
    those weights for pretrained ones, and count their data twice.
    """

    def __init__(self, posterior: Posterior) -> None:
        draws = draws_of(posterior)
        if not all(draw.is_markov and draw.record.num_data for draw in draws):
            rule = (
                "a posterior of `sample`, or of a `SampleCollector` beside a sampler, since no "
                "other has chains to carry on"
            )
            raise ValueError(checks.message("model", rule, posterior))
        self._by_chain = [
            sorted((draws[i] for i in positions), key=lambda draw: draw.record.step or 0)
            for positions in chain_labels(posterior)
        ]
        self._posterior, self._borrowed = posterior, set[keras.Model]()
        self.chains, self.columns = len(self._by_chain), draws.columns

    def complete(self, asked: Asked, data: TrainingData) -> Asked:
        settings, records = self._posterior.settings, [own[-1].record for own in self._by_chain]
        if asked.likelihood is None:
            asked = asked._replace(likelihood=self._posterior.likelihood)
        is_same_size = all(record.num_data == data.size for record in records)
        is_cooled = settings.get("is_cooled") is True
        if asked.temperature is None and (is_same_size or not is_cooled):
            found = [record.temperature for record in records]
            if len(set(found)) > 1 or not found[0]:
                rule = f"given, since the chains that are carried on had the temperatures {found}"
                raise ValueError(checks.message("temperature", rule, "auto"))
            asked = asked._replace(temperature=found[0], is_users_temperature=not is_cooled)
        # Only `sample` records a seed. A collector's length and batches were for another schedule.
        if "seed" in settings and is_same_size:
            if (
                asked.epochs is None
                and not asked.has_budget
                and isinstance(settings["epochs"], int)
            ):
                asked = asked._replace(epochs=settings["epochs"])
            is_free = asked.batch_size is None and data.batch_size is None
            if is_free and isinstance(settings["batch_size"], int):
                asked = asked._replace(batch_size=settings["batch_size"])
        return asked

    def seeds(self, seed: int, chains: int) -> list[int]:
        """With the seed of the earlier run, the noise is still new."""
        earlier = [self._draw(index).record.seed or 0 for index in range(chains)]
        return [derive_seed(derive_seed(seed, i), each) for i, each in enumerate(earlier)]

    def models(self, seeds: Sequence[int], batch: Rows) -> list[keras.Model]:
        return [_checked(self._model(self._draw(i).chain, seed)) for i, seed in enumerate(seeds)]

    def is_users(self, models: Sequence[keras.Model]) -> bool:
        return bool(self._borrowed)

    def hash_given_weights(self, models: Sequence[keras.Model]) -> list[str]:
        return [arrays.digest(self._draw(index).weights()) for index in range(len(models))]

    def priors(self, index: int, model: keras.Model) -> list[Prior | None]:
        if (found := read_priors(self._draw(index).chain.priors, model)) is None:
            rule = "given again, since Keras could not store or rebuild that of the posterior"
            raise ValueError(checks.message("prior", rule, "auto"))
        return found

    def standardization(
        self,
        models: Sequence[keras.Model],
        likelihood: Likelihoods,
        batches: Sequence[Rows],
        **_: Any,
    ) -> Standardization:
        """The weights are in the earlier units. New targets with ties may need a floor, though."""
        network = network_of(models[0])
        heads = real_heads(network, likelihood, _as_called(network, batches))
        return Standardization(list(map(units_of, models)), floors_for(likelihood, heads))

    def has_floor(self, likelihood: Likelihoods) -> bool:
        had_floor = self._draw(0).chain.settings.get("has_noise_floor", False)
        return had_floor and likelihood is self._posterior.likelihood

    def moved(self, starts: list[ChainStart]) -> list[ChainStart]:
        found = []
        for index, start in enumerate(starts):
            draw, model = self._draw(index), start.model
            slots = positions_of(model.weights, model.variables)
            weights = dict(zip(slots, draw.tensors(), strict=True))
            values = [weights.get(i, value) for i, value in enumerate(start.values)]
            function = draw.chain.function if model is draw.chain.function.model else start.function
            found.append(start._replace(values=values, function=function))
        return found

    def _draw(self, index: int) -> Draw:
        """A chain's last draw. Added chains branch off the others, a quarter further back each."""
        branch, parent = divmod(index, self.chains)
        own = self._by_chain[parent]
        return own[(-1 - branch * max(len(own) // 4, 1)) % len(own)]

    def _model(self, chain: Chain, seed: int) -> keras.Model:
        """A new model with the chain's frozen weights, or else the posterior's own model."""
        function = chain.function
        is_sampled = [i not in chain.shared for i in range(len(function.variables))]
        try:
            with global_seeds(seed), silenced():
                model = function.blueprint.portable().unpickle()
        except Exception as error:  # A model need not have a working config.
            if [bool(variable.trainable) for variable in function.variables] != is_sampled:
                raise ValueError(
                    "Keras cannot rebuild the posterior's model, so the model itself must have the "
                    "same trainable weights as when it was sampled."
                ) from error
            self._borrowed.add(function.model)
            return function.model
        for variable, trainable in zip(model.weights, is_sampled, strict=True):
            variable.trainable = trainable
        copy_weights(model, [chain.shared.get(i, v) for i, v in enumerate(model.get_weights())])
        return model


def read_priors(stored: list[Any] | None, model: keras.Model) -> list[Prior | None] | None:
    """The priors of `model.trainable_weights` from a `Chain.priors`; None if it lacks them."""
    configs = dict(stored or ())
    try:
        return [
            deserialize(configs[i]) for i in positions_of(model.trainable_weights, model.weights)
        ]
    except (KeyError, TypeError, ValueError):
        return None


def make_model(source: ModelSource, batch: Rows, seed: int) -> keras.Model:
    """The model of one chain. One that a function makes is built on `batch`, if need be."""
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
    batch: Rows,
) -> list[ChainStart]:
    """The start of every chain. A model that computes what the first does shares its traces."""
    is_one_model = all(model is first.model for model in models)
    wanted = None if is_one_model else _training_hash(first.model, first.function, batch)
    starts, described = [], list(map(repr, first.priors))
    for model, seed in zip(models, seeds, strict=True):
        if model is first.model:
            starts.append(first._replace(seed=seed))
        elif (
            list(map(repr, priors_of(model))) == described  # Trained weights are their centre.
            and _training_hash(model, ModelFunction(model), batch) == wanted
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


def _training_hash(model: keras.Model, function: ModelFunction, batch: Rows) -> object:
    """Equal for two models only if they train alike, given the same weights."""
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
    trained = positions_of(model.trainable_weights, model.variables)
    # Through `fit`, layers such as `Normalization` make their frozen weights constants of the step.
    frozen = hash_frozen_weights(model)
    return type(model), graph.fingerprint, tuple(trained), frozen, arrays.digest(batch)


def _copy_values(model: keras.Model) -> list[Tensor]:
    """A copy of `model.variables`, which outlasts a `fit` of the model."""
    return [ops.convert(variable.numpy()) for variable in model.variables]


def _checked(model: keras.Model) -> keras.Model:
    if not model.trainable_weights:
        raise ValueError(checks.message("model", "a model with trainable weights", model))
    for variable in model.trainable_weights:
        check_can_sample(variable)
    return model


def _as_called(model: keras.Model, batches: Sequence[Rows]) -> Sequence[Rows]:
    """The batches as the model's `call` receives them."""
    if not has_preprocessor(model):
        return batches
    found = preprocess_call(model, batches)
    return streams.excerpt_of_batches(found, examples=_MOST_TO_PREPROCESS)
