"""The temperature at which a chain really ran, from its velocities or from its gradients.

The kinetic temperature is read from what the collector recorded. The configurational temperature
is that of the weights themselves, and needs gradients on all the training data.

Under exp(-U / T), integrating by parts gives E|grad U|^2 = T E[trace of the Hessian of U]. Unlike
the mean of w . grad U, this weighs the stiff directions: those that too large a step disturbs
first, and that reach equilibrium even where a network's flat directions never do.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from tfp_bdl import priors
from tfp_bdl._backend import autodiff, compiling, ops, randomness
from tfp_bdl._base import Inputs, Nest, Targets, Tensor, checks
from tfp_bdl._data import Rows, arrays
from tfp_bdl._keras import fitting, keras_internals
from tfp_bdl._model import LogDensity, NotFixedError, VariablePrior
from tfp_bdl._posterior import (
    BATCH_SIZE,
    Batches,
    Posterior,
    draws_of,
    replayable_inputs,
    require_posterior_likelihood,
)
from tfp_bdl._store import Chain, Draw, Record
from tfp_bdl.likelihoods import Likelihoods, untempered

# At the usual momentum, velocities this many steps apart are about independent. Draws that are
# closer add fewer degrees of freedom.
_DECORRELATION_STEPS = 20
MAX_DRAWS = 20
# The least step of a finite difference, relative to the weights. float32 rounds a smaller away.
_SMALLEST_DELTA = 1e-4

WEIGHTED = "Training had class or sample weights, which the data here lacks: see `sample_weight`."


@dataclasses.dataclass
class Reading:
    """A measured temperature beside the one asked for, each summed over `count` terms."""

    measured: float = 0.0
    asked: float = 0.0
    count: float = 0.0
    degrees_of_freedom: float = 0.0  # How many of the terms are independent.

    @property
    def temperature(self) -> float:
        return self.measured / self.count


def kinetic_temperature(posterior: Posterior) -> dict[str, float]:
    """The temperature at which each variable was really sampled.

    The temperature is read from the velocity of a sampler with momentum, and averaged over the
    draws. On a sound run it equals the sampler's `temperature`. Too large a step or too noisy a
    gradient raises it by the same factor as the weights' variance. For n elements and k draws its
    relative standard error is `sqrt(2 / (n k))`.

    Args:
        posterior: A posterior that a sampler with momentum made. It may be a loaded one.

    Returns:
        Each sampled variable's temperature, by its path.

    Raises:
        ValueError: If no draw records a velocity. Use `configurational_temperature` instead.
    """
    found = readings([draw.record for draw in draws_of(posterior)])
    if not found:
        rule = "collected from a sampler with momentum; otherwise see `configurational_temperature`"
        raise ValueError(checks.message("posterior", rule, posterior))
    return {path: reading.temperature for path, reading in found.items()}


def mean_kinetic_temperature(records: Sequence[Record]) -> float | None:
    """The mean over all the sampled weights; None if no record has a velocity."""
    if not (found := readings(records).values()):
        return None
    return sum(each.measured for each in found) / sum(each.count for each in found)


def readings(records: Sequence[Record]) -> dict[str, Reading]:
    """The kinetic temperature of each variable, by its path."""
    found: dict[str, Reading] = collections.defaultdict(Reading)
    previous = None
    for record in records:
        gap = _DECORRELATION_STEPS if previous is None else abs((record.step or 0) - previous)
        previous = record.step
        for path, total, size in record.kinetic or ():
            reading = found[path]
            reading.measured += total
            reading.asked += size * (record.temperature or 0)
            reading.count += size
            reading.degrees_of_freedom += size * min(gap / _DECORRELATION_STEPS, 1)
    return dict(found)


class NotMeasurableError(ValueError):
    """The density that the sampler saw cannot be rebuilt from the posterior."""


def configurational_temperature(
    posterior: Posterior,
    x: Inputs,
    y: Targets = None,
    *,
    sample_weight: Nest = None,
    max_draws: int = MAX_DRAWS,
    batch_size: int = BATCH_SIZE,
    seed: int | None = 0,
) -> float:
    """The temperature at which the draws sample the posterior of this data.

    It is the mean squared gradient of the log posterior over its mean Laplacian. On a sound run it
    is the sampler's `temperature`, whatever the sampler. Too large a step, too small a `num_data`
    and too short a burn-in raise it. Its relative standard error is at most about
    `sqrt(2 / draws)`. Each draw costs two gradients on all the data.

    Args:
        posterior: A posterior that a sampler made.
        x: All the training inputs, or a dataset of them with their targets.
        y: Their targets; None with a dataset.
        sample_weight: The sample weights of training, if there were any.
        max_draws: How many draws to use, spread evenly.
        batch_size: Examples per pass of the model.
        seed: Sets the random directions along which the curvature is measured.

    Returns:
        One temperature for all the sampled weights, to compare with the sampler's.

    Raises:
        ValueError: If it cannot be measured: the model has Dropout, trainable BatchNorm, `add_loss`
            or half precision; training had weights that are not given here; the draws record no
            prior; or they are far from any mode.
    """
    draws = spread_evenly(draws_of(posterior), checks.integer("max_draws", max_draws))
    batches = replayable_inputs(posterior, x, y, sample_weight, batch_size)
    if lacks_weights(draws, batches):
        raise NotMeasurableError(f"The chain's temperature cannot be measured. {WEIGHTED}")
    return measure(posterior, draws, batches, checks.seed(seed))[0].temperature


def lacks_weights(draws: Sequence[Draw], batches: Batches) -> bool:
    return any(draw.record.weighted for draw in draws) and next(batches()).sample_weight is None


def spread_evenly(draws: Sequence[Draw], count: int) -> tuple[Draw, ...]:
    positions = np.linspace(len(draws) - 1, 0, min(count, len(draws))).round().astype(int)
    return tuple(draws[position] for position in positions[::-1])


@compiling.full_precision("The configurational temperature")
def measure(
    posterior: Posterior, draws: Sequence[Draw], batches: Batches, seed: int
) -> tuple[Reading, float]:
    """The temperature, and the gradients' alignment: 1 if one chain's all point the same way."""
    require_posterior_likelihood(posterior.likelihood)
    example = next(batches())[0]
    chains = dict.fromkeys(draw.chain for draw in draws)
    energy_of = functools.cache(
        lambda chain, size: _Energy(chain, posterior.likelihood, size, example)
    )
    rng = np.random.default_rng(seed)
    squares, laplacians = np.zeros((2, len(draws)))
    directions: dict[Chain, Any] = dict.fromkeys(chains, 0.0)
    for index, draw in enumerate(draws):
        energy = energy_of(draw.chain, draw.record.num_data or 1)
        gradient, laplacians[index] = energy.derivatives(draw, batches, rng)
        squares[index] = gradient @ gradient
        directions[draw.chain] += gradient / (math.sqrt(squares[index]) or 1) / len(draws)
    if not laplacians.sum() > 0:
        raise NotMeasurableError("The draws are far from any mode: the curvature is not positive.")
    asked = float(laplacians @ [draw.record.temperature or 0 for draw in draws])
    # One stiff direction may make up all of a draw's gradient, so count one degree of freedom each.
    reading = Reading(squares.sum(), asked, laplacians.sum(), degrees_of_freedom=len(draws))
    return reading, sum(direction @ direction for direction in directions.values())


class _Energy:
    """Minus the log posterior of one chain's model."""

    def __init__(self, chain: Chain, likelihood: Likelihoods, num_data: int, example: Nest) -> None:
        if chain.priors is None:
            raise NotMeasurableError(
                "The draws do not record a prior, as those of a sampler's collector do."
            )
        self._positions = [position for position, _ in chain.priors]
        self._density = _log_density(chain, likelihood, num_data)
        _require_measurable(self._density, example)
        self._gradient_sizes: np.ndarray | None = None  # Per variable, at the latest draw.
        self._from_prior = compiling.jit(self._differentiate_prior)
        self._from_batch: Any = self._differentiate_batch
        if not fitting.must_run_eagerly(chain.function.model):
            self._from_batch = compiling.jit(self._from_batch, loose=True)

    def derivatives(
        self, draw: Draw, batches: Batches, rng: np.random.Generator
    ) -> tuple[np.ndarray, float]:
        """The gradient, and an estimate of the Laplacian."""
        # The Laplacian is a finite difference of gradients, whose step `delta` is set from the
        # gradients' size at the previous draw. The first draw needs an extra pass to find one.
        if self._gradient_sizes is None:
            self._gradient_sizes = np.zeros(len(self._positions))
            self.derivatives(draw, batches, rng)
        weights, record = draw.tensors(), draw.record
        num_data = record.num_data or 1
        temperature = (record.temperature or 0.0) / num_data  # On the scale of the mean loss.
        sampled = [np.asarray(weights[position]) for position in self._positions]
        # The step is a tenth of the posterior's width. It must not be infinitesimal, or it would
        # miss the curvature that ReLUs have at their kinks.
        widths = (record.temperature or 0.0) / (self._gradient_sizes + 1e-30)
        floors = _SMALLEST_DELTA * _sizes(sampled) + 1e-12
        delta = np.maximum(0.1 * np.minimum(widths, math.sqrt(temperature)), floors)

        def perturbation() -> tuple[Tensor, Tensor]:
            return ops.convert(delta), ops.cast(rng.integers(2**31), "int32")

        asked = ops.cast(record.temperature or 0.0, "float32")
        gradient, laplacian = self._from_prior(weights, asked, *perturbation())
        gradient, laplacian = np.array(gradient, np.float64), float(laplacian)
        for rows in batches():
            part, curvature = self._from_batch(weights, rows, *perturbation())
            gradient += np.asarray(part)
            laplacian += float(curvature)
        ends = np.cumsum([value.size for value in sampled])
        self._gradient_sizes = _sizes(np.split(gradient, ends[:-1]))
        return gradient, laplacian

    def _differentiate_prior(self, weights: Any, temperature: Tensor, *perturbation: Any) -> Any:
        def energy(weights: Any) -> Tensor:
            return -self._density.log_prior(weights, temperature)

        return self._differentiate(energy, weights, *perturbation)

    def _differentiate_batch(self, weights: Any, rows: Rows, *perturbation: Any) -> Any:
        rows = arrays.as_tensors(rows)

        def energy(weights: Any) -> Tensor:
            return -ops.sum(self._density.log_likelihood(weights, *rows))

        return self._differentiate(energy, weights, *perturbation)

    def _differentiate(
        self, energy: Callable[..., Tensor], weights: Any, delta: Tensor, key: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradient, and its change along random signs, whose mean is the Hessian's trace."""
        shifted, signs_over_delta = list(weights), []
        for position, size in zip(self._positions, ops.unstack(delta), strict=True):
            value = weights[position]
            signs = randomness.signs(value.shape, [key, position])
            shifted[position] = value + ops.cast(size, value.dtype) * ops.cast(signs, value.dtype)
            signs_over_delta.append(ops.cast(signs, "float64") / size)
        gradient = self._gradient(energy, weights)
        change = self._gradient(energy, shifted) - gradient
        return gradient, ops.sum(change * _flat(signs_over_delta))

    def _gradient(self, energy: Callable[..., Tensor], weights: Any) -> Tensor:
        def of_sampled(sampled: list[Tensor]) -> Tensor:
            by_position = dict(zip(self._positions, sampled, strict=True))
            return energy([by_position.get(i, value) for i, value in enumerate(weights)])

        return _flat(autodiff.gradient(of_sampled, [weights[i] for i in self._positions]))


def _sizes(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.array([math.sqrt(np.mean(np.square(array))) for array in arrays])


def _log_density(chain: Chain, likelihood: Likelihoods, num_data: int) -> LogDensity:
    variables, configs = chain.function.variables, dict(chain.priors or ())
    their_priors = [
        VariablePrior(_rebuild(configs[i]), variable.regularizer, num_data)
        if i in configs
        else None
        for i, variable in enumerate(variables)
    ]
    likelihood = keras.tree.map_structure(untempered, likelihood)
    return LogDensity(chain.function.model, likelihood, variables, their_priors)


def _require_measurable(density: LogDensity, x: Nest) -> None:
    layers = keras_internals.all_layers(density.model)
    if any(layer.compute_dtype in ("float16", "bfloat16") for layer in layers):
        raise NotMeasurableError("Half precision is too coarse to measure the model's curvature.")
    try:
        density.require_fixed_function(arrays.as_tensors(arrays.take(x, slice(2))))
    except NotFixedError as error:
        raise NotMeasurableError(
            "The model trains on another function than it predicts with: it has random layers, "
            "BatchNorm or losses of its own."
        ) from error


def _rebuild(config: Any) -> priors.Prior | None:
    try:
        return priors.deserialize(config)
    except (TypeError, ValueError) as error:
        raise NotMeasurableError(
            f"Keras could not rebuild the prior {config['class_name']}: register its class."
        ) from error


def _flat(parts: Sequence[Any]) -> Tensor:
    dense = map(ops.convert, parts)
    return ops.concatenate([ops.reshape(ops.cast(part, "float64"), [-1]) for part in dense], 0)
