"""Sorting a posterior's draws into those that can run together, and stacking their weights."""

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from tfp_bdl._backend import compiling, ops
from tfp_bdl._base.types import Nest, Tensor
from tfp_bdl._data import streams
from tfp_bdl._model import preprocessed_data, preprocessing
from tfp_bdl._model.function import ModelFunction
from tfp_bdl._model.many_draws import Stack
from tfp_bdl.posterior._sources.source import Chain, Draw, Values

STACK_BYTES = 16 * 2**20  # A stack ends with the draw that takes it to this size.


class Cohort:
    """Draws of one function of the weights, though perhaps of several chains.

    Attributes:
        positions: Those of its draws in the posterior.
        common: The weights that all its chains share.
    """

    def __init__(self, function: ModelFunction, positions: list[int], common: Values) -> None:
        self.function, self.positions, self.common = function, positions, common

    def bytes_held(self) -> int:
        """By the weights of all its draws, with the common ones held once."""
        sizes = [math.prod(v.shape) * np.dtype(v.dtype).itemsize for v in self.function.slots]
        return sum(
            n * (1 if i in self.common else len(self.positions)) for i, n in enumerate(sizes)
        )

    def joined(self, other: "Cohort") -> "Cohort | None":
        """None if that would repeat many weights, as for two chains on different backbones."""
        common = {
            i: value
            for i, value in self.common.items()
            if i in other.common
            and (value is other.common[i] or np.array_equal(value, other.common[i]))
        }
        both = Cohort(self.function, sorted([*self.positions, *other.positions]), common)
        return both if both.bytes_held() <= 1.2 * (self.bytes_held() + other.bytes_held()) else None

    def own_values(self, draw: Draw) -> Values:
        shared = draw.chain.shared
        own = self.function.as_arguments(draw.read(), shared)
        return {i: value for i, value in shared.items() if i not in self.common} | own

    def stack(self, draws: Sequence[Draw], values: Sequence[Values]) -> Stack:
        """`values` are the draws' `own_values`. They are emptied, so that none is held twice."""
        own = {}
        for i in sorted(set().union(*values)):
            rows = [each.pop(i) if i in each else self.common[i] for each in values]
            own[i] = self._tensor(i, np.stack(rows) if rows[1:] else np.expand_dims(rows[0], 0))
        shared = {i: tensor for i, tensor in self._common_tensors.items() if i not in own}
        return Stack(shared, own, ops.beside().cast([draw.key() for draw in draws], "uint32"))

    @functools.cached_property
    def _common_tensors(self) -> dict[int, Tensor]:
        return {i: self._tensor(i, self.common[i]) for i in sorted(self.common)}

    def _tensor(self, position: int, value: np.ndarray) -> Tensor:
        return ops.beside().cast(value, self.function.slots[position].dtype)


class Squad(NamedTuple):
    """Some of a cohort's draws, ready to run."""

    cohort: Cohort
    positions: list[int]
    stack: Stack


class Lineup:
    """A posterior's draws, and what is worth keeping from one prediction to the next."""

    def __init__(self, draws: Sequence[Draw]) -> None:
        self.draws = draws
        self.chains: dict[Chain, list[int]] = {}
        for position, draw in enumerate(draws):
            self.chains.setdefault(draw.chain, []).append(position)
        self.functions = list(dict.fromkeys(chain.function for chain in self.chains))
        self.probes: dict[Hashable, tuple[int, int]] = {}  # For `Passes`.
        self._cohorts: dict[Hashable, list[Cohort]] = {}
        self._whole: dict[Cohort, Squad] = {}

    def preprocessed(self, batch: streams.Rows) -> streams.Rows:
        """The batch as the models take it, if any has a preprocessor."""
        return (
            preprocessed_data.for_all(self._preprocessors, batch) if self._preprocessors else batch
        )

    @functools.cached_property
    def _preprocessors(self) -> list[preprocessed_data.Preprocess]:
        if not any(preprocessing.has_preprocessor(each.model) for each in self.functions):
            return []

        def kind(chain: Chain) -> Hashable:
            has_weights = any(
                each.weights for each in preprocessing.layers_of(chain.function.model)
            )
            return chain if has_weights else chain.function

        chains = {kind(chain): chain for chain in self.chains}.values()
        return [preprocessed_data.preprocessor_of(c.function.model, c.shared) for c in chains]

    def cohorts(self, x: Nest) -> list[Cohort]:
        """Models are alike if their graphs are, for inputs like `x`. With None, if they are one."""
        is_compared = x is not None and len(self.functions) > 1
        # On JAX each length of batch has a graph of its own.
        if is_compared and not streams.is_joined(streams.Rows(x)):
            x = keras.tree.map_structure(_of_any_batch, x)
        kinds = {
            each: (each.program_for(x).fingerprint, each.linearized)
            if is_compared and not each.is_eager
            else each
            for each in self.functions
        }
        if (key := tuple(kinds.values())) not in self._cohorts:
            found: list[Cohort] = []
            for chain, positions in self.chains.items():
                new = Cohort(chain.function, positions, chain.shared)
                for index, old in enumerate(found):
                    if kinds[old.function] == kinds[new.function] and (both := old.joined(new)):
                        found[index] = both
                        break
                else:
                    found.append(new)
            self._cohorts.setdefault(key, found)
        return self._cohorts[key]

    def squads(self, x: Nest, chosen: range) -> Iterator[Squad]:
        """The chosen draws, read a few at a time."""
        for cohort in (cohorts := self.cohorts(x)):
            positions = [position for position in cohort.positions if position in chosen]
            if positions == cohort.positions and cohort in self._whole:
                yield self._whole[cohort]
            else:
                yield from self._read(cohort, positions, STACK_BYTES // len(cohorts))

    def _read(self, cohort: Cohort, positions: list[int], bytes_to_keep: int) -> Iterator[Squad]:
        start, size, values = 0, 0, []
        for stop, position in enumerate(positions, 1):
            values.append(cohort.own_values(self.draws[position]))
            size += sum(np.asarray(value).nbytes for value in values[-1].values())
            if size < STACK_BYTES and stop < len(positions):
                continue
            members = positions[start:stop]
            squad = Squad(cohort, members, cohort.stack([self.draws[i] for i in members], values))
            if members == cohort.positions and size < bytes_to_keep:
                self._whole[cohort] = squad
            start, size, values = stop, 0, []
            yield squad
            del squad  # Before the next is read.


def _of_any_batch(part: Any) -> Any:
    return None if part is None else compiling.spec([None, *part.shape[1:]], part.dtype)
