"""One chain of `sample` as it runs: its state, its draws and its health."""

import math
from typing import Any, NamedTuple

import keras
import numpy as np

from tfp_bdl._backend import ops
from tfp_bdl._backend.variables import positions_of
from tfp_bdl._data.streams import Rows
from tfp_bdl._model import batch_norm
from tfp_bdl.callbacks._collector import records
from tfp_bdl.inference._models import Member
from tfp_bdl.inference._recipe import Recipe
from tfp_bdl.optimizers import _velocity
from tfp_bdl.posterior._sources.snapshot import in_memory
from tfp_bdl.posterior._sources.source import Chain, Draw, Record, Values
from tfp_bdl.updates.auto_sghmc import AdaptiveState


class Position(NamedTuple):
    """All that a chain needs to carry on, as arrays, tensors or variables."""

    values: list[Any]  # Of `model.variables`.
    states: list[AdaptiveState]  # For each of `model.trainable_weights`.


class RunningChain:
    """A loop moves it, and tells it how far it has got.

    `inputs` are those to measure BatchNorm's statistics on.

    Attributes:
        losses: The mean loss from each draw to the next.
        fault: Why the chain was given up, if it was.
    """

    def __init__(self, member: Member, recipe: Recipe, inputs: list[Rows], chain: Chain) -> None:
        self.member, self.recipe, self.chain, self._inputs = member, recipe, chain, inputs
        self.step, self.fault = 0, ""
        self.draws: list[Draw] = []
        self.losses: list[float] = []
        self._total_loss = self._steps_in_total = 0.0

    @property
    def is_finished(self) -> bool:
        return self.step == self.recipe.steps and not self.fault

    @property
    def has_ended(self) -> bool:
        return self.is_finished or bool(self.fault)

    @property
    def next_draw(self) -> int:
        return self.recipe.draw_steps[len(self.draws)]

    def position(self) -> Position:
        """Where to start, or to carry on from."""
        rule, variables = self.recipe.sampler.rule([]), self.member.model.trainable_weights
        states = [rule.init(ops.zeros(variable.shape, variable.dtype)) for variable in variables]
        return Position(list(self.member.values), states)

    def advance(self, steps: int, position: Position, loss: float) -> None:
        """Notes some steps, which go no further than `next_draw`, and their mean loss."""
        self.step += steps
        self._total_loss += steps * loss
        self._steps_in_total += steps
        if not math.isfinite(loss):
            self.fault = f"its loss was not finite by step {self.step}"
        elif self.step == self.next_draw:
            self._draw(position)

    def give_up(self, fault: str) -> None:
        self.fault = fault
        self.back_up(Position([], []), is_last=True)

    def back_up(self, position: Position, *, is_last: bool = False) -> None:
        """Called where the chain could carry on from, and as it stops."""

    def _draw(self, position: Position) -> None:
        values = _changed_weights(self.member.model, position.values, self.chain.shared)
        if not all(np.isfinite(value).all() for value in values.values()):
            self.fault = f"its weights were not finite at step {self.step}"
            return
        draw = self._keep(self._record(position), self._with_statistics(values, self.step))
        self.losses.append(self._total_loss / self._steps_in_total)
        self.draws.append(draw)
        self._total_loss = self._steps_in_total = 0.0

    def _with_statistics(self, values: Values, step: int) -> Values:
        """BatchNorm's statistics for these weights, in place of the chain's moving averages."""
        if self.member.refresher is None:
            return values
        recipe, seed = self.recipe, self.member.seed
        trained_on = recipe.steps * recipe.batch_size / len(recipe.draw_steps)
        batches = batch_norm.some_of(self._inputs, trained_on=trained_on, seed=seed, step=step)
        weights = [value for _, value in sorted((self.chain.shared | values).items())]
        return values | self.member.refresher.statistics(weights, batches)

    def _keep(self, record: Record, values: Values) -> Draw:
        return in_memory(self.chain, record, values)

    def _record(self, position: Position) -> Record:
        size, variables = self.recipe.num_data, self.member.model.trainable_weights
        kinetic = [
            _velocity.energy(variable, np.asarray(state.momenta), 1 / size)
            for variable, state in zip(variables, position.states, strict=True)
        ]
        kinetic = [each for each in kinetic if each.size]
        temperature, seed = self.recipe.temperature, self.member.seed
        weighted = self.recipe.is_weighted
        return Record(
            self.step, None, None, temperature, size, (size, size), kinetic, seed, weighted
        )


def chain_of(member: Member, settings: dict[str, Any]) -> Chain:
    """What the member's draws will have in common."""
    model = member.model
    weights = _changed_weights(model, member.values, {})
    trained = positions_of(model.trainable_weights, model.weights)
    shared = {i: value for i, value in weights.items() if i not in trained}
    pairs = list(zip(model.trainable_weights, member.priors, strict=True))
    return Chain(member.function, shared, priors=records.priors_of(model, pairs), settings=settings)


def _changed_weights(model: keras.Model, values: list[Any], shared: Values) -> Values:
    """By position in `model.weights`, a copy of those of `values` that differ from `shared`."""
    weights = [np.array(values[i]) for i in positions_of(model.weights, model.variables)]
    return {
        i: w for i, w in enumerate(weights) if i not in shared or not np.array_equal(w, shared[i])
    }
