"""Making the draws of a posterior: from a Gaussian, `tfp.mcmc`, random layers, or a merge."""

import collections
import dataclasses
import math
import sys
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import keras
import numpy as np

from tfp_bdl._backend import noise, positions_of
from tfp_bdl._base import Nest, checks, rounding, warn
from tfp_bdl._data import check_column_order
from tfp_bdl._model import (
    ModelFunction,
    check_same_order,
    dropout_scope,
    find_random_layers,
    read_compiled_loss,
)
from tfp_bdl._store import Chain, Draw, Draws, Record, Values
from tfp_bdl.likelihoods import Likelihood, Likelihoods, without_floor

SHARED_SEED = "share a seed, and so their noise: they soon follow one path, and count as one chain."

_HARMLESS_NON_FINITE_SHARE = 0.01
_RECENT_DRAWS = 200
_SMALLER_STEPS = "Most likely the steps were too large: lower the proposal's scale or `step_size`."


class Spread(Protocol):
    """A zero-mean Gaussian over the flattened and concatenated weights at `positions`."""

    @property
    def positions(self) -> Sequence[int]: ...

    def draw(self, rng: np.random.Generator) -> np.ndarray: ...


class HasModel(Protocol):
    """The attributes of `mcmc.ModelTarget`, which this package may not import."""

    model: keras.Model
    likelihood: Likelihoods


@dataclasses.dataclass(frozen=True)
class _GaussianValues:
    """Generates one draw's weights at each call, so that they are never all in memory."""

    chain: Chain
    spreads: Sequence[Spread]
    seed: tuple[int, int]

    def __call__(self) -> Values:
        rng, values = np.random.default_rng(self.seed), {}
        for spread in self.spreads:
            for i, own in by_position(spread.draw(rng), spread.positions, self.chain).items():
                mean = self.chain.shared[i]
                values[i] = np.asarray(mean + own, mean.dtype)
        return values


def gaussian_draws(
    chain: Chain, spreads: Sequence[Spread], num_draws: int, seed: int
) -> list[Draw]:
    """Independent draws from a Gaussian whose mean is `chain.shared`."""
    return [
        Draw(chain, Record(), _GaussianValues(chain, spreads, (seed, index)), is_markov=False)
        for index in range(num_draws)
    ]


def by_position(vector: np.ndarray, positions: Sequence[int], chain: Chain) -> Values:
    """Splits a vector into the chain's weights at these positions, in their own shapes."""
    shapes = [tuple(chain.function.variables[i].shape) for i in positions]
    parts = np.split(vector, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    return dict(zip(positions, map(np.reshape, parts, shapes), strict=True))


def random_layer_draws(
    model: keras.Model, num_draws: int, dropout: bool | None, seed: int | None
) -> list[Draw]:
    """The draws of `Posterior.from_model`, which share all their weights and differ in a key."""
    if not isinstance(model, keras.Layer) or not model.built:
        raise ValueError(checks.message("model", "a built Keras model", model))
    if dropout not in (None, True, False):
        raise TypeError(checks.message("dropout", "True, False or None", dropout))
    num_draws, seed = checks.integer("num_draws", num_draws), checks.seed(seed)
    # A variational model's Dropout is only a regulariser, so by default it is off.
    is_variational = bool(find_random_layers(model))
    is_asked_for = dropout is not None
    if dropout is None:
        dropout = not is_variational and num_draws > 1
    scope = dropout_scope(model, is_asked_for=is_asked_for) if dropout else False
    if not dropout and num_draws > 1 and not is_variational:
        raise ValueError(checks.message("num_draws", "1 for a deterministic model", num_draws))
    shared = {index: variable.numpy() for index, variable in enumerate(model.weights)}
    method = "dropout" if dropout else "variational" if is_variational else "point estimate"
    chain = Chain(ModelFunction(model, dropout=scope), shared, settings={"method": method})
    stream = int(noise.make_key(seed, "draws")[1])
    keys = [(seed, (stream + index) % 2**32) for index in range(num_draws)]
    return [Draw(chain, Record(), {}, key, is_markov=False) for key in keys]


def mcmc_draws(
    source: keras.Model | HasModel, states: Nest, results: Nest, likelihood: Likelihoods
) -> tuple[list[Draw], Likelihoods]:
    """The draws of `Posterior.from_chain`, one chain's after another's, and their likelihood."""
    model = source if isinstance(source, keras.Model) else getattr(source, "model", None)
    if not isinstance(model, keras.Model) or not model.trainable_weights:
        rule = "a `mcmc.ModelTarget`, or a built Keras model with trainable weights"
        raise TypeError(checks.message("target", rule, source))
    if likelihood is None:
        likelihood = read_compiled_loss(model) if source is model else source.likelihood
    if hasattr(states, "all_states"):
        if results is None and hasattr(states.trace, "num_non_finite"):
            results = states.trace
        _warn_of_divergence(getattr(states, "final_kernel_results", results))
        states = states.all_states
    else:
        _warn_of_divergence(results)
    parts = _as_draws_by_chains(states, model.trainable_weights)
    records = _records(results, len(parts[0]))
    _check_health([part[list(records)] for part in parts])

    indices = positions_of(model.trainable_weights, model.weights)
    function = ModelFunction(model)
    shared = {i: v.numpy() for i, v in enumerate(model.weights) if i not in indices}
    draws = []
    for column in range(parts[0].shape[1]):
        chain = Chain(function, shared, settings={"method": "tfp.mcmc"})
        for row, record in records.items():
            values = {
                i: np.array(part[row, column]) for i, part in zip(indices, parts, strict=True)
            }
            draws.append(Draw(chain, record, values))
    return draws, likelihood


def merged_draws(parts: Sequence[tuple[Draws, Likelihoods]]) -> tuple[Draws, Likelihoods]:
    """The draws and the likelihood of `Posterior.merge`, from those of each posterior."""
    kinds = [keras.tree.map_structure(_identity_of, _as_given(*part)) for part in parts]
    if any(kind != kinds[0] for kind in kinds):
        raise ValueError(
            "Merged posteriors must have the same likelihood; `with_likelihood` sets it. "
            f"Received: {kinds}"
        )
    scaled = [reweighted(draws, [draw.weight for draw in draws]) for draws, _ in parts]
    merged = Draws([draw for draws in scaled for draw in draws])
    check_same_order({function.model for function in merged.functions})
    for chain in merged.chains:
        check_column_order(chain.settings.get("columns", {}), merged.columns)
    if repeated := chains_sharing_a_seed(merged):
        ids = {*repeated, *repeated.values()}
        advice = advice_on_seeds([chain for chain in merged.chains if chain.id in ids])
        warn(f"{len(ids)} of the chains {SHARED_SEED} {advice}")
    with_floor = [likelihood for draws, likelihood in parts if _has_noise_floor(draws)]
    return merged, with_floor[0] if with_floor else parts[0][1]


def chains_sharing_a_seed(draws: Sequence[Draw]) -> dict[str, str]:
    """Maps the id of each chain that repeated an earlier chain's noise to that chain's id."""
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


def advice_on_seeds(chains: Sequence[Chain]) -> str:
    """What to do about these chains, which share a seed."""
    if all(map(is_from_sample, chains)):
        return "Give each call a seed of its own, or make one call with more `chains`."
    return (
        "Give each run its own `seed`. `keras.models.clone_model` copies the compiled sampler's, "
        "so compile each clone with a new sampler."
    )


def is_from_sample(chain: Chain) -> bool:
    """Whether `sample` ran the chain. Unlike a collector, it lists a seed among the settings."""
    return chain.settings.get("method") == "AutoSGHMC" and "seed" in chain.settings


def optimized_starts(draws: Draws) -> list[Draw]:
    """Each chain's optimised weights as a draw with the chain's share; empty if one lacks them."""
    starts, by_chain = [], collections.defaultdict(list)
    for draw in draws:
        by_chain[draw.chain].append(draw)
    for chain, own in by_chain.items():
        values = chain.optimized
        if chain.settings.get("method") == "laplace":  # It is centred on the trained weights.
            values = {position: chain.shared[position] for position in own[0].read()}
        if values is None:
            return []
        starts.append(Draw(chain, Record(), values, weight=sum(draw.weight for draw in own)))
    return starts


def reweighted(draws: Sequence[Draw], weights: Any) -> list[Draw]:
    """The draws with these weights, scaled to a mean of 1."""
    scaled = (checks.shares(weights, len(draws)) * len(draws)).tolist()
    return [dataclasses.replace(d, weight=w) for d, w in zip(draws, scaled, strict=True)]


def _as_draws_by_chains(states: Any, variables: list[Any]) -> list[np.ndarray]:
    """Each weight as `[draws, chains, ...]`."""
    parts = [np.asarray(part) for part in keras.tree.flatten(states)]
    wanted = [tuple(variable.shape) for variable in variables]
    leading = parts[0].shape[: max(parts[0].ndim - len(wanted[0]), 0)] if parts else ()
    if not leading or 0 in leading or [p.shape for p in parts] != [leading + s for s in wanted]:
        raise ValueError(
            f"`states` must be the model's trainable weights, of shapes {wanted}, after an axis of "
            f"draws and any of chains. Received: shapes {[part.shape for part in parts]}"
        )
    return [
        part.reshape(leading[0], -1, *variable.shape).astype(variable.dtype, copy=False)
        for part, variable in zip(parts, variables, strict=True)
    ]


def _records(results: Any, count: int) -> dict[int, Record]:
    """The record of each row that is a sample, and not exploration or adaptation."""
    if results is None:
        return dict.fromkeys(range(count), Record())
    if np.shape(getattr(results, "step", 0)) != (count,):
        raise ValueError(
            f"`results` must be the results of a kernel of `tfp_bdl.mcmc` at each of the {count} "
            f"draws, from `trace_fn=lambda _, results: results`. Received: {type(results)}"
        )
    steps = np.asarray(results.step).tolist()
    sizes: Any = getattr(results, "step_size", None)
    is_scalar = not isinstance(sizes, list | tuple) and np.shape(sizes) == (count,)
    sizes = np.asarray(sizes).tolist() if is_scalar else [None] * count
    rows = np.flatnonzero(getattr(results, "is_sampling", np.ones(count))).tolist()
    if not rows:
        raise ValueError("`states` holds no sample: the chain was still exploring or adapting.")
    return {row: Record(step=steps[row], step_size=sizes[row]) for row in rows}


def _check_health(parts: list[np.ndarray]) -> None:
    if not all(np.isfinite(part).all() for part in parts):
        raise ValueError(
            "`states` must be finite. Received: a chain that diverged; lower its `step_size`."
        )
    recent = [part[-_RECENT_DRAWS:] for part in parts]
    if problem := rounding.problem_in_draws(recent):
        warn(problem)
    count, chains = recent[0].shape[:2]
    moved = [(part != part[:1]).reshape(count, chains, -1).any(axis=(0, 2)) for part in recent]
    stuck = np.sum(~np.any(moved, axis=0))
    if count > 1 and stuck:
        warn(
            f"{stuck} of {chains} chains never moved in their last {count} draws. {_SMALLER_STEPS}"
        )


def _warn_of_divergence(results: Any) -> None:
    """The kernels undo a move to a NaN, so a chain that diverged still has finite states."""
    if hasattr(results, "num_non_finite"):
        count, steps = np.max(results.num_non_finite), np.max(results.step)
        if count > _HARMLESS_NON_FINITE_SHARE * steps:
            warn(
                f"A chain met a NaN or infinite log density in {count} of its {steps} steps. "
                f"{_SMALLER_STEPS}"
            )


def _has_noise_floor(draws: Draws) -> bool:
    return any(chain.settings.get("has_noise_floor") for chain in draws.chains)


def _as_given(draws: Draws, likelihood: Likelihoods) -> Likelihoods:
    """The likelihood without the floor that `sample` put under a noise scale.

    The floor depends on the data, so it differs between the folds of a cross-validation.
    """
    if not _has_noise_floor(draws):
        return likelihood
    return keras.tree.map_structure(without_floor, likelihood)


def _identity_of(likelihood: Likelihood | None) -> str:
    if likelihood is None:
        return "None"
    settings = {k: v for k, v in vars(likelihood).items() if k[0] != "_" and k != "name"}
    with np.printoptions(threshold=sys.maxsize, floatmode="unique"):  # Arrays may differ anywhere.
        return f"{type(likelihood).__name__}({settings})"
