"""Where the models of `sample` come from: they are made anew, or carried on from a posterior."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np

from tfp_bdl._backend import ops, positions_of
from tfp_bdl._base import checks, silenced
from tfp_bdl._chain import check_can_sample, has_stopped_early
from tfp_bdl._data import Rows, arrays, streams
from tfp_bdl._inference.data import TrainingData
from tfp_bdl._inference.models import (
    ChainStart,
    Standardization,
    as_called,
    hash_frozen_weights,
    read_priors,
)
from tfp_bdl._inference.recipe import USUAL_CHAINS
from tfp_bdl._model import copy_weights, derive_seed, global_seeds, preprocess_call
from tfp_bdl._posterior import Posterior, chain_labels, draws_of
from tfp_bdl._store import Chain, Draw
from tfp_bdl._units import floors_for, network_of, real_heads, units_of
from tfp_bdl.likelihoods import Likelihoods
from tfp_bdl.priors import Prior, PriorSpec

ModelSource: TypeAlias = keras.Model | Callable[[], keras.Model]

_RULE = "a Keras model, or a function without arguments that returns one, or a `Posterior`"


class Asked(NamedTuple):
    """The checked arguments of `sample` that say what to sample. None leaves one to the recipe."""

    likelihood: Likelihoods
    prior: PriorSpec | str
    chains: int | None
    epochs: int | None
    batch_size: int | None
    temperature: float | None
    has_budget: bool
    is_users_temperature: bool  # If not, `sample` chose it, or is yet to.

    def for_recipe(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("epochs", "batch_size", "temperature")}


class FromScratch:
    """The origin of chains that start from a model, or from the models that a function makes.

    Attributes:
        columns: The labels to match data frames to.
        chains: The fewest chains to run by default.
    """

    def __init__(self, source: ModelSource) -> None:
        self._source, self.chains = source, USUAL_CHAINS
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

    def unfitted(self, starts: list[ChainStart]) -> list[ChainStart]:
        """The starts of `models`, with weights that have not seen the data; none if it has none."""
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
        if has_stopped_early(self._draw(0).chain.settings):
            return asked  # Networks that stopped early would overfit if they only ran for longer.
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
        heads = real_heads(network, likelihood, as_called(network, batches))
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

    def unfitted(self, starts: list[ChainStart]) -> list[ChainStart]:
        return [] if self._borrowed else list(map(_at_priors_centre, starts))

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


def _at_priors_centre(start: ChainStart) -> ChainStart:
    """Weights that were trained before any sampling are still their prior's centre."""
    values, model = list(start.values), start.model
    slots = positions_of(model.trainable_weights, model.variables)
    for slot, prior in zip(slots, start.priors, strict=True):
        if np.any(centre := getattr(prior, "loc", 0)) and np.shape(centre) == values[slot].shape:
            values[slot] = ops.cast(centre, values[slot].dtype)
    return start._replace(values=values)


def _checked(model: keras.Model) -> keras.Model:
    if not model.trainable_weights:
        raise ValueError(checks.message("model", "a model with trainable weights", model))
    for variable in model.trainable_weights:
        check_can_sample(variable)
    return model
