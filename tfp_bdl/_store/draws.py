"""What a posterior is made of: draws, each one function from inputs to outputs, from a source."""

import abc
import dataclasses
import uuid
from collections.abc import Collection, Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np

from tfp_bdl._backend import ops
from tfp_bdl._base import Tensor
from tfp_bdl._data import Columns, check_column_order
from tfp_bdl._model import ModelFunction
from tfp_bdl._store.files import Staging

# MERGED source


# Weights by their position in `model.weights`.
Values = dict[int, np.ndarray]
# Two unsigned 32-bit words, which determine what a model's random layers draw.
Key = Sequence[int]


@dataclasses.dataclass(frozen=True)
class Record:
    """Notes on how a draw was made, for the diagnostics and for reweighting."""

    step: int | None = None
    cycle: int | None = None
    step_size: float | None = None
    # A sampler's settings and state.
    temperature: float | None = None
    num_data: int | None = None
    examples: Sequence[int] | None = None  # The least and the most that `fit`'s data can hold.
    kinetic: Sequence[tuple[str, float, int]] | None = None  # Path, summed temperature, size.
    seed: int | None = None  # Of the sampler's noise.
    weighted: bool = False  # Whether `fit` had class or sample weights.


@dataclasses.dataclass(frozen=True, eq=False)
class Chain:
    """What the draws of one run have in common."""

    function: ModelFunction
    shared: Values  # The weights for which a draw has no value of its own.
    id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex[:12])
    priors: list[Any] | None = None  # For each sampled weight, its position and prior's config.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # What made it, as JSON.

    @classmethod
    def starting_at(
        cls,
        model: keras.Model,
        priors: list[Any] | None = None,
        settings: dict[str, Any] | None = None,
    ) -> Self:
        """A chain that shares the weights that are not being trained."""
        shared = {i: v.numpy() for i, v in enumerate(model.weights) if not v.trainable}
        return cls(ModelFunction(model), shared, priors=priors, settings=settings or {})

    def changed(self, model: keras.Model) -> dict[int, keras.Variable]:
        """The model's weights that differ from the shared ones, BatchNorm's statistics too."""
        return {
            i: variable
            for i, variable in enumerate(model.weights)
            if i not in self.shared or not np.array_equal(variable.numpy(), self.shared[i])
        }

    def snapshot(self, model: keras.Model) -> Values:
        """A copy of the values of the `changed` weights."""
        return {i: variable.numpy() for i, variable in self.changed(model).items()}


class Source(abc.ABC):
    """Where some draws of one chain come from. A new kind of draw is a subclass that can `read`.

    `Posterior(source.draws(), likelihood)` then predicts, merges and saves them.

    Attributes:
        records: One for each draw.
        keys: One for each draw, if the draws differ in their keys and not in their weights.
        is_markov: Whether they are successive states of a Markov chain, whose mixing can be
            checked. Otherwise they are independent.
        location: The store that `read` reads, if any, so that saving does not overwrite it.
        staging: If that is a temporary copy, what keeps it from being removed.
    """

    location: Path | None = None
    staging: Staging | None = None

    def __init__(
        self,
        chain: Chain,
        records: Sequence[Record],
        *,
        is_markov: bool,
        keys: Sequence[Key] | None = None,
    ) -> None:
        self.chain, self.records, self.is_markov, self.keys = chain, records, is_markov, keys

    @abc.abstractmethod
    def read(self, index: int) -> Values:
        """The weights in which a draw differs from `chain.shared`; the same at every call."""

    def draws(self) -> list["Draw"]:
        return [Draw(self, index) for index in range(len(self.records))]


@dataclasses.dataclass(frozen=True, eq=False)
class Draw:
    """One of a source's draws. `weight` is its relative share of a posterior's mixture."""

    source: Source
    index: int
    weight: float = 1.0

    @property
    def chain(self) -> Chain:
        return self.source.chain

    @property
    def record(self) -> Record:
        return self.source.records[self.index]

    @property
    def own_key(self) -> Key | None:
        return None if self.source.keys is None else self.source.keys[self.index]

    def key(self) -> Key:
        """The key for the model's random layers.

        A collector's sample has none of its own, yet must be one function even if the model has
        such layers. So its key is made from its step.
        """
        return self.own_key or (0, (self.record.step or 0) % 2**32)

    def read(self) -> Values:
        return self.source.read(self.index)

    def weights(self) -> list[np.ndarray]:
        """All of `model.weights`."""
        values = self.chain.shared | self.read()
        return [values[i] for i in range(len(self.chain.function.variables))]

    def tensors(self) -> list[Tensor]:
        """As `weights`, in the variables' dtypes."""
        values = self.weights()
        for i, variable in enumerate(self.chain.function.variables):
            values[i] = ops.namespace().cast(
                values[i], variable.dtype
            )  # In place, to free what was read.
        return values

    def reweighted(self, weight: float) -> Self:
        return dataclasses.replace(self, weight=weight)


# MERGED snapshot:
# A draw whose weights are held in memory.


class Snapshot(Source):
    """One draw. Each is a source of its own, so that thinning a posterior frees memory."""

    def __init__(
        self, chain: Chain, record: Record, values: Values, key: Key | None, is_markov: bool = True
    ) -> None:
        super().__init__(chain, [record], keys=None if key is None else [key], is_markov=is_markov)
        self._values = values

    def read(self, index: int) -> Values:
        return self._values


def in_memory(chain: Chain, record: Record, values: Values, key: Key | None = None) -> Draw:
    return Draw(Snapshot(chain, record, values, key), 0)


# MERGED _provenance:
# What the records of several chains say about pooling them.


SHARED_SEED = "share a seed, and so their noise: they soon follow one path, and count as one chain."
NEW_SEEDS = (
    "Give each run its own `seed`. `keras.models.clone_model` copies the compiled sampler's, so "
    "compile each clone with a new sampler."
)


def chains_sharing_a_seed(draws: Sequence[Draw]) -> dict[str, str]:
    """By id, each chain that had the noise of an earlier one over the same steps; and that one."""
    steps: dict[tuple[int, Chain], list[int]] = {}
    for draw in draws:
        if draw.record.seed is not None and draw.record.step and draw.record.temperature:
            steps.setdefault((draw.record.seed, draw.chain), []).append(draw.record.step)
    found: dict[str, str] = {}
    earlier: dict[Hashable, list[tuple[str, int, int]]] = {}
    for (seed, chain), own in steps.items():
        shapes = tuple(tuple(variable.shape) for variable in chain.function.variables)
        for other, first, last in earlier.setdefault((seed, shapes), []):
            if other != chain.id and min(own) <= last and first <= max(own):
                found.setdefault(chain.id, other)
        earlier[seed, shapes].append((chain.id, min(own), max(own)))
    return found


def columns_of_draws(chains: Iterable[Chain]) -> Columns:
    """The labels in the data frames that the chains were trained on, as far as they are known."""
    found: Columns = {}
    for chain in chains:
        own = chain.settings.get("columns", {})
        # A store may hold chains whose labels are others altogether. The first chain's count then.
        check_column_order({p: own[p] for p in own if set(own[p]) == set(found.get(p, ()))}, found)
        found = own | found
    return found


def check_same_columns(chains: Collection[Chain]) -> None:
    """Refuses chains that could not be given one data frame."""
    found = columns_of_draws(chains)
    for chain in chains:
        check_column_order(chain.settings.get("columns", {}), found)
