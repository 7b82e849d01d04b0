"""Turning a running chain's weights into draws, in memory or in a store.

`sample` and `SampleCollector` both record their draws here.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np

from tfp_bdl._backend import positions_of
from tfp_bdl._chain.stepping import KineticEnergy
from tfp_bdl._data import Rows
from tfp_bdl._model import BatchNormRefresher, ModelFunction, batch_norm_inputs
from tfp_bdl._store import Chain, ChainFolder, Draw, Record, Values, serialize_for_store
from tfp_bdl.priors import Prior

# A value for each of `model.weights`: variables, tensors or arrays.
Weights = Sequence[Any]


class Recorder:
    """The draws of one chain. With a `folder` their weights are on disk, and otherwise in memory.

    Attributes:
        draws: The draws, by step.
    """

    def __init__(self, chain: Chain, folder: ChainFolder | None = None) -> None:
        self.chain, self._folder = chain, folder
        self.draws: dict[int, Draw] = {}

    def load(self) -> None:
        """Takes over the draws that an earlier run left in the folder."""
        assert self._folder is not None
        self.draws = {draw.record.step or 0: draw for draw in self._folder.read_draws(self.chain)}

    def add(
        self, step: int, weights: Weights, record: Record, batch_norm: "BatchNormPass | None" = None
    ) -> bool:
        """Keeps the weights as a draw, unless this step already has one.

        Returns False, and keeps nothing, if the weights are not finite.
        """
        is_finite = are_finite(changed_weights(self.chain, weights).values())
        if is_finite:
            self.keep(step, weights, record, batch_norm)
        return is_finite

    def keep(
        self, step: int, weights: Weights, record: Record, batch_norm: "BatchNormPass | None" = None
    ) -> None:
        """As `add`, for weights that are known to be finite."""
        if step in self.draws:
            return
        values = changed_weights(self.chain, weights)
        if batch_norm is not None:
            values |= batch_norm.statistics(weights, step)
        if self._folder is None:
            copies = {position: _copy(value) for position, value in values.items()}
            self.draws[step] = Draw(self.chain, record, copies)
        else:  # The store copies one weight at a time.
            self.draws[step] = self._folder.add(step, Draw(self.chain, record, values))

    def keep_optimized(
        self, step: int, weights: Weights, batch_norm: "BatchNormPass | None" = None
    ) -> None:
        """Keeps the weights at the end of the optimising stage, which must be finite."""
        values = changed_weights(self.chain, weights)
        if batch_norm is not None:
            values |= batch_norm.statistics(weights, step)
        if self._folder is None:
            self.chain.optimized = {position: _copy(value) for position, value in values.items()}
        else:
            self.chain.optimized = self._folder.write_optimized(values)

    def remove(self, step: int) -> None:
        self.draws.pop(step, None)
        if self._folder is not None:
            self._folder.remove(step)

    def in_order(self) -> list[Draw]:
        return [self.draws[step] for step in sorted(self.draws)]


@dataclasses.dataclass(frozen=True)
class BatchNormPass:
    """Measures BatchNorm's statistics for a draw, to replace the chain's moving averages.

    Attributes:
        batches: The training inputs to choose from.
        trained_on: The number of examples trained on between two draws, which limits the pass.
        seed: Together with the step, it chooses the batches.
    """

    refresher: BatchNormRefresher
    batches: Sequence[Rows]
    trained_on: float
    seed: int

    def statistics(self, weights: Weights, step: int) -> Values:
        chosen = batch_norm_inputs(
            self.batches, trained_on=self.trained_on, seed=self.seed, step=step
        )
        return self.refresher.statistics(list(map(_copy, weights)), chosen)


def new_chain(
    function: ModelFunction,
    weights: Weights,
    settings: dict[str, Any],
    priors: Iterable[tuple[keras.Variable, Prior | None]] | None = None,
) -> Chain:
    """What a run's draws have in common. They share the weights that are not being trained."""
    model = function.model
    trained = set(positions_of(model.trainable_weights, model.weights))
    shared = {i: _copy(value) for i, value in enumerate(weights) if i not in trained}
    configs = None if priors is None else _prior_configs(model, priors)
    return Chain(function, shared, priors=configs, settings=settings)


def make_record(step: int, *, kinetic: Iterable[KineticEnergy], **fields: Any) -> Record:
    """A draw's `Record`. It leaves out kinetic energies that say nothing or that JSON lacks."""
    usable = [energy for energy in kinetic if energy.size and math.isfinite(energy.total)]
    return Record(step, kinetic=usable or None, **fields)


def changed_weights(chain: Chain, weights: Weights) -> dict[int, Any]:
    """By position, the weights that differ from the chain's shared ones. They are not copied."""
    return {
        i: value
        for i, value in enumerate(weights)
        if i not in chain.shared or not _is_equal(value, chain.shared[i])
    }


def are_finite(weights: Iterable[Any]) -> bool:
    return all(np.isfinite(_copy(value)).all() for value in weights)


def _prior_configs(
    model: keras.Model, priors: Iterable[tuple[keras.Variable, Prior | None]]
) -> list[Any] | None:
    """Each sampled weight's position and its prior's config; None if one cannot be stored."""
    position_of = {id(variable): position for position, variable in enumerate(model.weights)}
    entries = []
    for variable, prior in priors:
        config = serialize_for_store(prior)
        if id(variable) not in position_of or (config is None and prior is not None):
            return None
        entries.append([position_of[id(variable)], config])
    return entries


def _is_equal(value: Any, shared: np.ndarray) -> bool:
    return value is shared or np.array_equal(_copy(value), shared)


def _copy(value: Any) -> np.ndarray:
    return value.numpy() if isinstance(value, keras.Variable) else np.array(value)
