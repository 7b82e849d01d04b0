"""The pilot chains that choose a classifier's temperature, and whether its chains stop early."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from tfp_bdl._chain import ENSEMBLE_TEMPERATURE, augments, reads_images
from tfp_bdl._data import Rows, arrays, streams
from tfp_bdl._inference.chain import Planned
from tfp_bdl._inference.data import InMemory
from tfp_bdl._inference.models import ChainStart
from tfp_bdl._inference.recipe import Planner, Recipe
from tfp_bdl._posterior import Posterior

MOST_SCORINGS = 3  # A pilot is scored alone, and with each of its neighbours.

_TEMPERATURES = (1.0, 0.3, 0.1, 0.01)
_SHARES_WHEN_STOPPED_EARLY = (1 / 4, 1 / 20, 1 / 100)  # Of a chain's length.
_FEWEST_STEPS, _FEWEST_STEPS_WHEN_STOPPED_EARLY, _DRAWS = 200, 60, 8
_HELD_OUT_SHARE, _FEWEST_HELD_OUT, _MOST_HELD_OUT = 0.2, 20, 5000
# The standard errors by which a warmer or a longer candidate may lose to the best of its kind, and
# by which any sampler may lose to an ensemble, which has less to say about unfamiliar inputs.
_FOR_A_WARMER_ONE, _FOR_A_SAMPLER = 0.25, 1.0
_BLOCKS, _ROWS_AT_A_TIME = 32, 2**15  # The standard error is estimated from blocks of examples.


class Choice(NamedTuple):
    """`epochs` is None unless the chains are to stop early."""

    temperature: float
    epochs: int | None


class Pilots(NamedTuple):
    """The planner of the pilot chains, and the rows to score them on.

    Attributes:
        starts: The starts that they take in turn, which have not seen those rows.
        may_stop_early: Whether they may also shorten the chains.
    """

    planner: Planner
    held_out: Rows
    starts: Sequence[ChainStart]
    may_stop_early: bool

    @classmethod
    def of(
        cls,
        planner: Planner,
        held_out: Rows | None,
        starts: Sequence[ChainStart],
        *,
        may_stop_early: bool,
    ) -> Self | None:
        """The pilots for a planner's chains; None if none should run.

        Without `held_out`, they leave out some training rows. Images that are augmented, as a
        dataset's may be, are cooled with no pilots.
        """
        if not planner.is_cooled(None):
            return None
        if held_out is not None:
            return cls(planner, held_out, starts, may_stop_early)
        data = planner.data
        count = min(int(_HELD_OUT_SHARE * data.size), _MOST_HELD_OUT)
        may_augment = augments if isinstance(data, InMemory) else reads_images
        if may_augment(planner.models[0]) or count * data.mean_weight < _FEWEST_HELD_OUT:
            return None
        if (whole := data.in_memory()) is None:
            return None
        rest, held_out = whole.split(count)
        return cls(dataclasses.replace(planner, data=rest), held_out, starts, may_stop_early)

    def plan(self, recipe: Recipe) -> list[Planned]:
        return list(map(Planned, itertools.cycle(self.starts), self.recipes(recipe)))

    def recipes(self, recipe: Recipe) -> list[Recipe]:
        """The trials for `recipe`, from the most to the least preferred.

        One at each temperature has about half its length. The others are networks that stop early.
        """
        batch_size = min(recipe.batch_size, self.planner.data.size)
        per_epoch = self.planner.data.steps_per_epoch(batch_size)
        half = max(recipe.steps / 2, min(recipe.steps, _FEWEST_STEPS))
        trials = [(each, math.ceil(half / per_epoch)) for each in _TEMPERATURES]
        for share in _SHARES_WHEN_STOPPED_EARLY if self.may_stop_early else ():
            steps = max(share * recipe.steps, _FEWEST_STEPS_WHEN_STOPPED_EARLY)
            if (epochs := math.ceil(steps / per_epoch)) < recipe.epochs:
                trials.append((ENSEMBLE_TEMPERATURE, epochs))
        return [
            self.planner.choose(
                epochs=epochs, batch_size=batch_size, temperature=temperature, most_draws=_DRAWS
            )
            for temperature, epochs in dict.fromkeys(trials)
        ]


def choose(
    recipes: Sequence[Recipe],
    posterior_of: Callable[[Sequence[int]], Posterior],
    held_out: Rows,
    *,
    for_several_chains: bool,
) -> Choice:
    """The first candidate that is about as good as the best on `held_out`.

    Several chains forgive more overfitting than one does. So for them, each two neighbouring pilots
    together are a candidate too, which stands for the setting between theirs. `posterior_of` pools
    the pilots at some positions.
    """
    stops_early = [each.temperature == ENSEMBLE_TEMPERATURE for each in recipes]
    groups: list[tuple[int, ...]] = [(i,) for i in range(len(recipes))]
    if for_several_chains:
        pairs = itertools.pairwise(range(len(recipes)))
        groups = sorted(groups + [(i, j) for i, j in pairs if stops_early[i] == stops_early[j]])
    samplers = sum(not stops_early[group[0]] for group in groups)
    best = groups[_first_of_the_best(list(map(posterior_of, groups)), samplers, held_out)]
    temperature = statistics.geometric_mean(recipes[i].temperature for i in best)
    epochs = statistics.geometric_mean(recipes[i].epochs for i in best)
    return Choice(float(f"{temperature:.2g}"), round(epochs) if stops_early[best[0]] else None)


def _first_of_the_best(candidates: Sequence[Posterior], samplers: int, held_out: Rows) -> int:
    """After so many `samplers`, the candidates are ensembles."""
    totals, sizes = [], []
    for block in _blocks(held_out):
        counts = arrays.example_weights(block.sample_weight)
        if size := streams.count_examples(block) if counts is None else counts.sum():
            totals.append([size * _nll(each, block) for each in candidates])
            sizes.append(size)
    if not totals:
        return 0
    losses, counts = np.transpose(totals), np.array(sizes)
    best, first = min(losses, key=np.sum), 0
    if samplers:
        best_sampler = min(losses[:samplers], key=np.sum)
        if _is_as_good(best_sampler, best, counts, _FOR_A_SAMPLER):
            best = best_sampler
        else:
            first = samplers
    are_good = (
        i
        for i in range(first, len(losses))
        if _is_as_good(losses[i], best, counts, _FOR_A_WARMER_ONE)
    )
    return next(are_good, 0)


def _nll(posterior: Posterior, block: Rows) -> float:
    x, y, weights = Rows(iter([tuple(block)])) if streams.is_joined(block) else block
    return posterior.evaluate(x, y, sample_weight=weights, verbose=0)["nll"]


def _is_as_good(losses: np.ndarray, best: np.ndarray, sizes: np.ndarray, errors: float) -> bool:
    """Each array has a total for each block of examples."""
    excess, count = losses - best, len(sizes)
    if count < _BLOCKS // 4:
        return True
    error = np.std(excess - excess.sum() * sizes / sizes.sum(), ddof=1) * np.sqrt(count)
    return bool(excess.sum() <= errors * error)


def _blocks(held_out: Rows) -> Iterator[Rows]:
    """The blocks are strided, so that they are alike even if the examples are sorted."""
    num_batches = arrays.count_batches(held_out.x, _ROWS_AT_A_TIME) or _BLOCKS
    for batch in streams.weighted(*held_out, _ROWS_AT_A_TIME):
        lengths = {len(leaf) for leaf in arrays.leaves(batch)}
        count = min(-(-_BLOCKS // num_batches), *lengths) if len(lengths) == 1 else 1
        yield from (arrays.take(batch, slice(start, None, count)) for start in range(count))
