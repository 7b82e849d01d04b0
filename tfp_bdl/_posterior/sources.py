"""Independent draws of a Gaussian over the weights, made anew each time that they are read."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import keras
import numpy as np

from tfp_bdl._backend import noise, positions_of
from tfp_bdl._base import Nest, checks, rounding, warn
from tfp_bdl._model import ModelFunction, dropout_scope, find_random_layers, read_compiled_loss
from tfp_bdl._store import Chain, Draw, Record, Source, Values, in_memory
from tfp_bdl.likelihoods import Likelihoods

# MERGED gaussian


class Spread(Protocol):
    """A zero-mean Gaussian over some of the weights, laid end to end."""

    @property
    def positions(self) -> Sequence[int]: ...

    def draw(self, rng: np.random.Generator) -> np.ndarray: ...


class GaussianDraws(Source):
    """About the weights in `chain.shared`.

    Attributes:
        extras: For each draw, any other weights of its own, such as BatchNorm's statistics.
    """

    def __init__(self, chain: Chain, spreads: Sequence[Spread], num_draws: int, seed: int) -> None:
        super().__init__(chain, [Record()] * num_draws, is_markov=False)
        self._spreads, self._seed = spreads, seed
        self.extras: dict[int, Values] = {}

    def read(self, index: int) -> Values:
        rng, values = np.random.default_rng([self._seed, index]), dict(self.extras.get(index, {}))
        for spread in self._spreads:
            for i, own in by_position(spread.draw(rng), spread.positions, self.chain).items():
                mean = self.chain.shared[i]
                values[i] = np.asarray(mean + own, mean.dtype)
        return values


def by_position(vector: np.ndarray, positions: Sequence[int], chain: Chain) -> Values:
    """Some of the chain's weights in their own shapes, from where they are laid end to end."""
    shapes = [tuple(chain.function.variables[i].shape) for i in positions]
    parts = np.split(vector, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    return dict(zip(positions, map(np.reshape, parts, shapes), strict=True))


# MERGED kernel_states:
# The states of a `tfp.mcmc` chain as draws of a model's weights.


_HARMLESS_NON_FINITE_SHARE = 0.01
_RECENT_DRAWS = 200


class HasModel(Protocol):
    """What is read of an `mcmc.ModelTarget`, which this room may not import."""

    model: keras.Model
    likelihood: Likelihoods


def read(
    source: keras.Model | HasModel, states: Nest, results: Nest, likelihood: Likelihoods
) -> tuple[list[Draw], Likelihoods]:
    """The draws, chain after chain, and the likelihood to read them with."""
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
    first = Chain.starting_at(model)
    shared = {i: v.numpy() for i, v in enumerate(model.weights) if i not in indices}
    draws = []
    for column in range(parts[0].shape[1]):
        chain = Chain(first.function, shared, settings={"method": "tfp.mcmc"})
        for row, record in records.items():
            values = {
                i: np.array(part[row, column]) for i, part in zip(indices, parts, strict=True)
            }
            draws.append(in_memory(chain, record, values))
    return draws, likelihood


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
    """By row, what is known of the draws that are samples."""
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
        _warn(f"{stuck} of {chains} chains never moved in their last {count} draws.")


def _warn_of_divergence(results: Any) -> None:
    """The kernels undo a move to a NaN, so a chain that diverged still has finite states."""
    if hasattr(results, "num_non_finite"):
        count, steps = np.max(results.num_non_finite), np.max(results.step)
        if count > _HARMLESS_NON_FINITE_SHARE * steps:
            _warn(f"A chain met a NaN or infinite log density in {count} of its {steps} steps.")


def _warn(fault: str) -> None:
    advice = "Most likely the steps were too large: lower the proposal's scale or `step_size`."
    warn(f"{fault} {advice}")


# MERGED random_layers:
# Draws of a model with variational layers or dropout: one set of weights, and a key each.


class RandomLayerDraws(Source):
    """The draws of `Posterior.from_model`, which share all their weights and differ in a key."""

    def __init__(self, model: keras.Model, num_draws: int, dropout: bool | None, seed: int) -> None:
        # In a variational model the other layers hold the posterior. Its Dropout is only a
        # regulariser, and so is off by default.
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
        super().__init__(chain, [Record()] * num_draws, keys=keys, is_markov=False)

    def read(self, index: int) -> Values:
        return {}
