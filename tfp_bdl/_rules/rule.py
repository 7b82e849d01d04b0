"""The interface between a method's mathematics and the loops that run it.

A rule is pure: it is given the gradient and the noise, and draws and assigns nothing. So the same
rule runs in `fit` and `sample`, through `_chain.step`, and under `tfp.mcmc`, through `RuleKernel`.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np

from tfp_bdl._backend import ops
from tfp_bdl._base import Tensor, TensorLike

# A named tuple of tensors. Its fields' order is part of the format of saved optimizers.
State = TypeVar("State", bound=tuple[Any, ...])


class NoState(NamedTuple):
    """The state of a rule that has none."""


@dataclasses.dataclass(frozen=True)
class Cycles:
    """Equal cycles, each an exploration stage and then a sampling stage.

    Attributes:
        exploration: The share of each cycle that explores.
    """

    steps_per_cycle: int
    exploration: float

    @property
    def exploration_steps(self) -> int:
        # Rounding first keeps 0.07 * 100 = 7.000000000000001 from becoming 8.
        return math.ceil(round(self.exploration * self.steps_per_cycle, 6))

    def position(self, index: TensorLike) -> Tensor:
        """How many steps of its cycle come before the step `index`."""
        return ops.cast(index, "int64") % self.steps_per_cycle

    def is_sampling(self, index: TensorLike) -> Tensor:
        return self.position(index) >= self.exploration_steps


class Stages(NamedTuple):
    """Which of a chain's states are samples. Without cycles, the whole run is one sampling stage.

    Attributes:
        settling: How many steps at the start of each sampling stage are burn-in.
    """

    cycles: Cycles | None = None
    settling: int = 0

    def steps_into_sampling(self, index: TensorLike) -> TensorLike:
        """0 at the first step of a sampling stage, and negative while exploring."""
        if self.cycles is None:
            return index
        return index % self.cycles.steps_per_cycle - self.cycles.exploration_steps


class Step(NamedTuple):
    """What a rule knows of the step that it is to take.

    The gradient is of an energy E, and the target is exp(-E / temperature). Under Keras, E is the
    mean loss minus `log prior / N`, so this temperature is the user's divided by N.

    Attributes:
        index: How many steps came before.
        size: The learning rate, or the kernel's step size.
        cycles: The cycles of the step size's schedule, if it has any.
        chain_rank: How many leading axes of the weights are separate chains.
        segments: The variables' shapes, if the weights are laid end to end in one vector.
        prior_offset: The weights minus their prior's centre, if the rule is told of a prior.
        prior_scale: That prior's width, or else infinity. It broadcasts against the weights.
        may_shrink: 1 for the weights that a cold run may decay towards 0, and otherwise 0.
    """

    index: Tensor
    size: Tensor
    temperature: Tensor = 0.0
    cycles: Cycles | None = None
    chain_rank: int = 0
    segments: Sequence[Sequence[int]] = ()
    prior_offset: Tensor = 0.0
    prior_scale: Tensor = math.inf
    may_shrink: Tensor = 0.0

    def cold_while_exploring(self) -> Self:
        """This step, at temperature 0 if it lies in an exploration stage."""
        if self.cycles is None:
            return self
        is_sampling = ops.cast(self.cycles.is_sampling(self.index), self.temperature.dtype)
        return self._replace(temperature=self.temperature * is_sampling)

    def mean(self, values: Tensor) -> Tensor:
        """The mean of a variable's elements, chain by chain. It broadcasts against them."""
        if len(self.segments) > 1:
            runs = itertools.groupby(map(math.prod, self.segments))
            shapes = [(len(list(run)), size) for size, run in runs]
            parts = ops.split(values, list(map(math.prod, shapes)))
            return ops.concatenate(list(map(_row_means, parts, shapes)), 0)
        axes = list(range(self.chain_rank, values.ndim))
        return ops.mean(values, axes, keepdims=self.chain_rank > 0)

    def by_shape(self, function: Callable[[Sequence[int]], float], values: Tensor) -> Tensor:
        """A function of the variable's shape in one chain. It broadcasts against the values."""
        if len(self.segments) > 1:
            each = [np.full(math.prod(shape), float(function(shape))) for shape in self.segments]
            return ops.cast(np.concatenate(each), values.dtype)
        return ops.cast(float(function(self._shape_of(values))), values.dtype)

    def by_variable(
        self, function: Callable[[Tensor, Sequence[int]], Tensor], values: Tensor
    ) -> Tensor:
        """Replaces each variable's elements by a function of them and of its shape in one chain."""
        if len(self.segments) > 1:
            parts = ops.split(values, list(map(math.prod, self.segments)))
            return ops.concatenate(list(map(function, parts, self.segments)), 0)
        return function(values, self._shape_of(values))

    def _shape_of(self, values: Tensor) -> Sequence[int]:
        return self.segments[0] if self.segments else values.shape[self.chain_rank :]


class Rule(Generic[State]):
    """How weights move in one step. A method defines `update`, and `init` if it has state.

    The weights may be those of several variables, laid end to end. So a rule must work element by
    element, and use the methods of `Step` for whatever depends on a whole variable.

    Attributes:
        can_skip_noise: Whether `update` takes None for the noise at temperature 0. Drawing it is
            most of a step's cost.
    """

    can_skip_noise: ClassVar[bool] = False

    def init(self, weights: Tensor) -> State:
        """The first state. Each field has the weights' shape, and is filled with one constant.

        It must not depend on the weights' values, which can be loaded after an optimizer is built.
        """
        return NoState()  # type: ignore[return-value]

    def update(
        self, state: State, weights: Tensor, gradient: Tensor, noise: Tensor, step: Step
    ) -> tuple[Tensor, State]:
        """What to add to the weights, and the next state. `noise` is standard normal."""
        raise NotImplementedError(f"{type(self).__name__} must define `update`.")

    def stages(self, cycles: Cycles | None) -> Stages:
        """Which states are samples, given the schedule's cycles. An adaptive rule adds burn-in."""
        return Stages(cycles)

    def after_rejection(self, state: State) -> State:
        """The state to continue from, after a kernel undoes a move to a non-finite density."""
        return state


def _row_means(vector: Tensor, shape: tuple[int, int]) -> Tensor:
    """The vector with each element replaced by the mean of its row in a matrix of `shape`."""
    means = ops.mean(ops.reshape(vector, shape), [1], keepdims=True)
    return ops.reshape(ops.broadcast_to(means, shape), [math.prod(shape)])
