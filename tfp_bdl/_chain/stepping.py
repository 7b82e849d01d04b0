"""A chain's state, and the pure function that advances it by one step.

`sample`'s compiled loop and the Keras samplers both call `step`. It joins the prior, the
temperature, the noise and the update rule.

Tracing, compiling and running an update each cost about as much for ten weights as for thousands.
So small variables are laid end to end in a bundle, and the rule is applied once to each bundle.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from tfp_bdl._backend import noise, ops, path_of
from tfp_bdl._base import DType, Tensor
from tfp_bdl._rules import Cycles, Rule, Step
from tfp_bdl.priors import (
    Hierarchical,
    Prior,
    factor_beside_loss,
    from_centre,
    require_unconstrained,
    typical_scale,
)

_LARGEST_TO_JOIN = 2**14  # Beyond that many weights, the copies cost more than they save.


class ChainState(NamedTuple):
    """Everything that changes as a chain runs, or that differs between chains, as arrays.

    Attributes:
        weights: The value of each sampled variable.
        rule_states: The rule's state for each bundle. `Dynamics.split` gives it for each variable.
        index: How many steps have been taken, as an integer scalar.
        seed: Sets the noise. It is a scalar of the dtype `compiling.KEY_DTYPE`.
        temperature: A float scalar on the user's scale, where 1 samples the Bayesian posterior.
    """

    weights: list[Tensor]
    rule_states: list[Any]
    index: Tensor
    seed: Tensor
    temperature: Tensor


class Dynamics:
    """Everything about a chain's steps that is constant, and so can be part of a trace.

    Args:
        rule: The update rule.
        variables: The sampled variables, or tensors like them. Only shapes and dtypes are read.
        priors: One for each variable.
        num_data: The number of training examples.
        cycles: Those of the learning rate's schedule, if it has any.
        noise_streams: The number that selects each variable's noise; by default its position.
        is_fine_tuning: What `has_centres` says of the whole model, of which these may be a part.
    """

    def __init__(
        self,
        rule: Rule[Any],
        variables: Sequence[Any],
        priors: Sequence[Prior | None],
        num_data: int,
        *,
        cycles: Cycles | None = None,
        noise_streams: Sequence[Any] | None = None,
        is_fine_tuning: bool = False,
    ) -> None:
        self.rule, self.priors, self.num_data, self.cycles = rule, priors, num_data, cycles
        self.noise_streams = range(len(variables)) if noise_streams is None else noise_streams
        # A tempered prior decays its weights by itself. Trained weights must not be forgotten, and
        # cannot grow to make up for a new layer that has shrunk.
        self.may_shrink = [isinstance(each, Hierarchical) and not is_fine_tuning for each in priors]
        self.bundles = [_Bundle(each, variables) for each in group_into_bundles(variables)]

    def join(self, states: Sequence[Any]) -> list[Any]:
        """Turns the rule's state for each variable into `ChainState.rule_states`."""
        return [bundle.join_states(states) for bundle in self.bundles]

    def split(self, rule_states: Sequence[Any]) -> list[Any]:
        """Turns `ChainState.rule_states` into the rule's state for each variable."""
        states: dict[int, Any] = {}
        for bundle, state in zip(self.bundles, rule_states, strict=True):
            states |= bundle.split_states(state)
        return [states[position] for position in range(len(states))]


def step(
    dynamics: Dynamics,
    chain: ChainState,
    gradients: Sequence[Tensor],
    *,
    learning_rate: Tensor | None = None,
    share: Tensor | None = None,
    has_noise: bool = True,
) -> ChainState:
    """The chain's state after one more step.

    Args:
        dynamics: The rule, the priors and the bundles.
        chain: The state before the step.
        gradients: For each variable, the dense gradient of the batch's mean loss.
        learning_rate: For a rule that does not find its own step sizes.
        share: The fraction of a whole step to take, for a batch that is short of rows.
        has_noise: False saves drawing the noise. It needs a step at temperature 0, and a rule
            that `can_skip_noise`.
    """
    weights, rule_states = list(chain.weights), []
    for bundle, state in zip(dynamics.bundles, chain.rule_states, strict=True):
        dtype = bundle.dtype
        current = Step(
            chain.index,
            None if learning_rate is None else ops.cast(learning_rate, dtype),
            ops.cast(chain.temperature, dtype) / dynamics.num_data,
            dynamics.cycles,
            segments=bundle.shapes,
        ).cold_while_exploring()
        joined = bundle.join(chain.weights)
        gradient, current = _with_priors(dynamics, bundle, chain.weights, gradients, current)
        draw = _draw_noise(dynamics, bundle, chain) if has_noise else None
        if share is None:
            move, state = dynamics.rule.update(state, joined, gradient, draw, current)
        else:
            part = ops.cast(share, dtype)
            move, state = _update_partly(
                dynamics.rule, part, state, joined, gradient, draw, current
            )
        for position, value in bundle.split(joined + move).items():
            weights[position] = value
        rule_states.append(state)
    return chain._replace(weights=weights, rule_states=rule_states, index=chain.index + 1)


class _Bundle:
    """Variables of one dtype, laid end to end in a vector. A single variable keeps its shape.

    Attributes:
        positions: Where its variables stand in the list of all variables.
    """

    def __init__(self, positions: Sequence[int], variables: Sequence[Any]) -> None:
        self.positions = tuple(positions)
        self.dtype: DType = ops.dtype_of(variables[positions[0]])
        self.shapes = tuple(tuple(variables[position].shape) for position in positions)
        self.sizes = tuple(map(math.prod, self.shapes))

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        """Picks its own from a tensor for each of all the variables, and joins them."""
        own = [ops.convert(tensors[position]) for position in self.positions]
        if len(own) == 1:
            return own[0]
        return ops.concatenate([_reshape(t, (n,)) for t, n in zip(own, self.sizes, strict=True)], 0)

    def split(self, joined: Tensor) -> dict[int, Tensor]:
        """The inverse of `join`, by position."""
        parts = ops.split(joined, list(self.sizes)) if len(self.sizes) > 1 else [joined]
        return dict(zip(self.positions, map(_reshape, parts, self.shapes), strict=True))

    def spread(self, numbers: Sequence[float]) -> Tensor:
        """A number for each of its variables, as a tensor that broadcasts against the weights."""
        values = np.array(numbers, float)
        return ops.cast(np.repeat(values, self.sizes) if numbers[1:] else values[0], self.dtype)

    def join_states(self, states: Sequence[Any]) -> Any:
        """As `join`, for each field of a rule's state."""
        fields = zip(*states, strict=True)
        return type(states[0])(*map(self.join, fields))

    def split_states(self, joined: Any) -> dict[int, Any]:
        """As `split`, for each field of a rule's state."""
        fields = [self.split(field) for field in joined]
        return {i: type(joined)(*(field[i] for field in fields)) for i in self.positions}


def has_centres(priors: Sequence[Prior | None]) -> bool:
    """Whether an inferred prior is centred on trained weights."""
    return any(np.any(each.loc) for each in priors if isinstance(each, Hierarchical))


def group_into_bundles(variables: Sequence[Any]) -> list[list[int]]:
    """The positions in each bundle: the small variables of one dtype, or one large variable.

    Variables of one size are adjacent, so that `Step.mean` takes their means in one operation.
    """
    groups, sizes = collections.defaultdict(list), [math.prod(each.shape) for each in variables]
    for position in sorted(range(len(variables)), key=sizes.__getitem__):
        is_small = sizes[position] <= _LARGEST_TO_JOIN
        groups[ops.dtype_of(variables[position]) if is_small else position].append(position)
    return list(groups.values())


def check_can_sample(variable: keras.Variable) -> None:
    """Refuses a variable that `step` would not sample correctly."""
    name = path_of(variable)
    require_unconstrained([variable])
    if ops.dtype_of(variable) not in ("float32", "float64"):
        raise ValueError(
            "A sampled variable must be float32 or float64, or rounding swallows the noise; use a "
            f"'mixed_' policy. Received: {name!r} of dtype {variable.dtype}"
        )
    if math.prod(variable.shape) >= 2**31:
        raise ValueError(
            f"A sampled variable must have fewer than 2**31 elements. Received: {name!r} of shape "
            f"{variable.shape}"
        )


class KineticEnergy(NamedTuple):
    """`total / size` is the kinetic temperature of a variable, on the scale of `temperature`."""

    path: str
    total: float
    size: int


def kinetic_energy(
    variable: keras.Variable, velocity: np.ndarray, unit_variance: float
) -> KineticEnergy:
    """`unit_variance` is the variance that each element of `velocity` has at temperature 1."""
    values = np.asarray(velocity, np.float64).ravel()
    total = float(values @ values) / unit_variance if unit_variance > 0 else math.nan
    return KineticEnergy(path_of(variable), total, values.size)


def _with_priors(
    dynamics: Dynamics,
    bundle: _Bundle,
    weights: Sequence[Tensor],
    loss_gradients: Sequence[Tensor],
    current: Step,
) -> tuple[Tensor, Step]:
    """The bundle's gradient of the energy, and the step with what it says of the priors."""
    gradients, offsets = list(loss_gradients), list(weights)
    for i in bundle.positions:
        if (prior := dynamics.priors[i]) is not None:
            factor = factor_beside_loss(prior, current.temperature, dynamics.num_data)
            gradients[i] = gradients[i] - prior.score(weights[i]) * factor
            offsets[i] = from_centre(prior, weights[i])
    told = current._replace(
        prior_offset=bundle.join(offsets),
        prior_scale=bundle.spread([typical_scale(dynamics.priors[i]) for i in bundle.positions]),
        may_shrink=bundle.spread([dynamics.may_shrink[i] for i in bundle.positions]),
    )
    return bundle.join(gradients), told


def _draw_noise(dynamics: Dynamics, bundle: _Bundle, chain: ChainState) -> Tensor:
    """Each variable gets the same noise whether or not it is bundled with others."""
    streams = [dynamics.noise_streams[position] for position in bundle.positions]
    if len(streams) == 1:
        key = noise.make_key(chain.seed, "sampler", streams[0])
        return noise.normal(bundle.shapes[0], key, chain.index, bundle.dtype)
    by_element = np.repeat(streams, bundle.sizes)
    keys = noise.make_key(ops.full(by_element.shape, chain.seed), "sampler", by_element)
    counters = np.concatenate([np.arange(size, dtype=np.uint32) for size in bundle.sizes])
    return noise.normal_at(ops.on_device(counters), keys, chain.index, bundle.dtype)


def _update_partly(
    rule: Rule[Any],
    share: Tensor,
    state: Any,
    weights: Tensor,
    gradient: Tensor,
    draw: Tensor | None,
    current: Step,
) -> tuple[Tensor, Any]:
    """As `rule.update`, for a step that is shorter in time by the factor `share`.

    A short batch's mean gradient is unbiased, but so noisy that one leftover row, given a whole
    step, heats the chain several times over. Scaling the gradient alone would let the prior and the
    noise outweigh the data. A share of the whole step keeps the balance of all three.
    """
    if draw is not None:
        draw /= ops.sqrt(share)  # Noise grows as the square root of the time.
    displacement, after = rule.update(state, weights, gradient, draw, current)
    is_short = share < 1

    def blend(old: Tensor, new: Tensor) -> Tensor:
        return ops.where(is_short & (old != new), old + share * (new - old), new)

    return share * displacement, type(after)(*map(blend, state, after))


def _reshape(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Adds no operation to a trace if the tensor already has that shape."""
    return tensor if tuple(tensor.shape) == shape else ops.reshape(tensor, shape)
