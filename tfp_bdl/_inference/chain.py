"""One chain of `sample` as it runs: its state, its draws and its health."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from tfp_bdl._backend import ops, positions_of
from tfp_bdl._base import Nest, warn
from tfp_bdl._chain import kinetic_energy
from tfp_bdl._data import Rows, arrays, streams
from tfp_bdl._inference.models import Member
from tfp_bdl._inference.recipe import Recipe
from tfp_bdl._model import batch_norm_inputs
from tfp_bdl._posterior import (
    BATCH_SIZE,
    FEWEST_DRAWS,
    LARGEST_R_HAT,
    Posterior,
    chain_labels,
    median_of_finite,
    read_draws,
    scalar_columns,
    split_r_hat,
)
from tfp_bdl._rules import AdaptiveState
from tfp_bdl._store import Chain, Draw, Record, Values, in_memory
from tfp_bdl.callbacks import priors_of

# MERGED _chain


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
        batches = batch_norm_inputs(self._inputs, trained_on=trained_on, seed=seed, step=step)
        weights = [value for _, value in sorted((self.chain.shared | values).items())]
        return values | self.member.refresher.statistics(weights, batches)

    def _keep(self, record: Record, values: Values) -> Draw:
        return in_memory(self.chain, record, values)

    def _record(self, position: Position) -> Record:
        size, variables = self.recipe.num_data, self.member.model.trainable_weights
        kinetic = [
            kinetic_energy(variable, np.asarray(state.momenta), 1 / size)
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
    return Chain(member.function, shared, priors=priors_of(model, pairs), settings=settings)


def _changed_weights(model: keras.Model, values: list[Any], shared: Values) -> Values:
    """By position in `model.weights`, a copy of those of `values` that differ from `shared`."""
    weights = [np.array(values[i]) for i in positions_of(model.weights, model.variables)]
    return {
        i: w for i, w in enumerate(weights) if i not in shared or not np.array_equal(w, shared[i])
    }


# MERGED _outcome:
# What `sample` makes of its chains: which count, and what it tells the user.


_HARMLESS_EXCESS_LOSS = 0.5  # Nats an example.
_STOPPERS = "Ctrl-C, a callback such as `EarlyStopping`, or the end of a generator does that."
_ADVICE = "Look for extreme features or targets, or choose a narrower `prior`."
_MOST_OUTPUTS = 2**24  # Of all the draws, to tell whether the chains agree.


@contextlib.contextmanager
def keeping_draws(chains: Sequence[RunningChain]) -> Iterator[None]:
    """Neither Ctrl-C, nor an error after the last step, costs the draws that have been taken."""
    try:
        yield
    except KeyboardInterrupt:
        if not _with_draws(chains):
            raise
    except Exception as error:
        if not (_with_draws(chains) and all(chain.has_ended for chain in chains)):
            raise
        warn(f"The posterior is whole, but after the last step there was an error: {error!r}")


def give_up_strays(chains: Sequence[RunningChain], first_loss: float) -> None:
    """A chain can blow up and stay finite. Its draws would then spoil the others'."""
    kept = _with_draws(chains)
    losses = [float(np.median(chain.losses)) for chain in kept]
    for chain, loss in zip(kept, losses, strict=True):
        # On few examples, or with many outputs to each, sound chains differ by more.
        by_chance = 20 / chain.recipe.num_data
        allowed = max(_HARMLESS_EXCESS_LOSS + by_chance, (first_loss - min(losses)) / 2)
        if loss > min(losses) + allowed:
            chain.give_up(f"its loss stayed at {loss:.3g}, where another's was {min(losses):.3g}")


def sound(chains: Sequence[RunningChain]) -> list[RunningChain]:
    """The chains that have draws. It warns of any that did not finish, and raises if none has."""
    diverged = [f"Chain {i} diverged: {c.fault}." for i, c in enumerate(chains) if c.fault]
    stopped = [
        f"Chain {i} was stopped at step {chain.step} of {chain.recipe.steps}."
        for i, chain in enumerate(chains)
        if not chain.has_ended
    ]
    kept = _with_draws(chains)
    problems = " ".join(
        [*diverged, *[_ADVICE] * bool(diverged), *stopped, *[_STOPPERS] * bool(stopped)]
    )
    if not kept:
        raise (FloatingPointError if diverged else RuntimeError)(f"No chain has a draw. {problems}")
    if problems:
        count = sum(len(chain.draws) for chain in kept)
        warn(f"{problems} It returns {count} draws, of {len(kept)} of the {len(chains)} chains.")
    return kept


def plan(chains: Sequence[RunningChain]) -> str:
    settings, draws = chains[0].chain.settings, len(chains[0].recipe.draw_steps)
    prior, standardized = settings["prior"], settings.get("standardized", [])
    if isinstance(prior, dict):
        kinds = dict.fromkeys(re.sub("<array .*?>", "...", str(each)) for each in prior.values())
        prior = ", ".join(kinds) + ", by variable"
    return (
        f"Sampling {len(chains)} chains of {settings['epochs']} epochs, in batches of "
        f"{settings['batch_size']}, at temperature {settings['temperature']:g}, and keeping "
        f"{draws} draws of each. Prior: {prior}."
        + f" Standardised inside: {' and '.join(standardized)}."
        * bool(standardized)
    )


def agreement(posterior: Posterior, x: Nest) -> str:
    """Whether the chains predict alike on the inputs `x`."""
    chains = chain_labels(posterior)
    if len(chains) < 2 or min(map(len, chains)) < FEWEST_DRAWS:
        return "There are too few chains or draws to tell whether the chains agree."
    if streams.is_joined(streams.Rows(x)):
        x = iter([(x,)])  # Only a dataset's batch stays whole.
    else:
        one = posterior[0].predict_draws(arrays.take(x, slice(1)), verbose=0)
        outputs = len(posterior) * sum(head.size for head in arrays.leaves(one))
        x = arrays.take(x, slice(max(_MOST_OUTPUTS // outputs, 1)))
    heads = read_draws(posterior, x, batch_size=BATCH_SIZE, verbose=0).heads
    r_hat = median_of_finite(split_r_hat(scalar_columns(heads), chains))
    if r_hat <= LARGEST_R_HAT:
        return f"The {len(chains)} chains agree: the median R-hat of a prediction is {r_hat:.2f}."
    return (
        f"The {len(chains)} chains do not agree: the median R-hat of a prediction is {r_hat:.2f}. "
        "Each saw part of the posterior, as is usual for a network; more chains would see more."
    )


def _with_draws(chains: Sequence[RunningChain]) -> list[RunningChain]:
    return [chain for chain in chains if chain.draws and not chain.fault]
