"""The rule and the settings of `AutoSGHMC`, which finds a step size for each weight.

For a step size h, a temperature t, gradient noise of variance s and a Hessian H, a weight's change
in gradient between steps, d, satisfies at stationarity

    h E[d^2] = 2 h s + t |row of sqrt(h) H sqrt(h)|^2.

Gradient noise raises the weight's temperature by about h s / (1 - momentum^2), which is called the
excess temperature here. The second term nears 16 t where the steps turn unstable. So bounding
h E[d^2] bounds both, whatever the batch size and the weight's units. The running mean of d^2 is
called the roughness, and the bound is called the allowance.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import keras

from tfp_bdl._backend import ops
from tfp_bdl._base import Nest, Tensor, checks, warn
from tfp_bdl._rules import descent
from tfp_bdl._rules.rule import Cycles, Rule, Stages, Step

_LARGEST_STEP_SIZE = 1e4  # Per example.
_STEPS_PER_CYCLE_OF_0_2 = 5000
_SHORTEST_CYCLE = 20
_FEWEST_STEPS_TO_ADAPT = 500
# A sampling stage's length, in relaxation times of the weights: 1 / (4 tolerance) epochs each.
_FEWEST_RELAXATIONS = 0.75

_FULL_BATCH_FRICTION = 0.03
_FEWEST_HAND_OVERS, _MOST_HAND_OVERS = 2, 10
# The least that a step counts for in the mean of d^2. With a long memory, as Adam's, steps shrink
# once the training data is fitted, so that the weight decay keeps a classifier from overconfidence.
_OPTIMISING_RATE, _ADAPTING_RATE = 0.001, 0.01
# A weight whose d^2 jumps to more than this many times its mean takes smaller steps from then on.
# That is 14 standard deviations, so it acts only where the chain would otherwise diverge.
_LARGEST_JUMP = 200.0
# If a whole variable's d^2 is under this share of its roughness, its steps are far too small.
_FAR_TOO_SMOOTH, _FASTEST_DECAY = 0.01, 0.7
_TINY = 1e-30


class Lengths(NamedTuple):
    """The parts of a cycle, in steps. As tensors, they let runs of any length share one trace."""

    cycle: int | Tensor
    optimising: int | Tensor
    exploring: int | Tensor  # After optimising, the rest of these steps find the step sizes.
    settling: int | Tensor  # After exploring, the temperature takes a while to settle.
    before_restart: int | Tensor

    @classmethod
    def of(cls, cycles: Cycles, spare_steps: int) -> Self:
        """The run is longer than its whole cycles by `spare_steps`."""
        exploring = cycles.exploration_steps
        sampling = cycles.steps_per_cycle - exploring
        return cls(
            cycles.steps_per_cycle,
            exploring - min(exploring // 4, sampling // 2),
            exploring,
            sampling // 5,
            # The spare steps at the end of a run spill into a further cycle. If that began with a
            # restart, the run would end with the weights thrown back. So restarts come after them.
            min(spare_steps, exploring // 2),
        )


class Automatic(NamedTuple):
    """The settings of `optimizers.AutoSGHMC`. The defaults are those of versions 0.1 and 0.2.

    What those versions stored relies on them. `_chain.default_settings` chooses for a new run.
    """

    num_data: int
    steps: int | None
    cycles: int | None = None
    exploration: float = 0.7
    tolerance: float = 0.05
    excess_loss: float = 0.2
    restart: float = 0.3
    momentum: float = 0.98
    full_batch: bool = False

    def checked(self) -> Self:
        """Validates the settings, and chooses the number of cycles if `steps` is known."""
        num_data = checks.integer("num_data", self.num_data)
        steps = checks.optional_integer("steps", self.steps, minimum=_SHORTEST_CYCLE)
        cycles = checks.optional_integer("cycles", self.cycles)
        if steps is not None:
            cycles = cycles or round(steps / max(_STEPS_PER_CYCLE_OF_0_2, num_data / 2)) or 1
            if steps // cycles < _SHORTEST_CYCLE:
                rule = f"few enough to leave {_SHORTEST_CYCLE} of the {steps} steps to each"
                raise ValueError(checks.message("cycles", rule, cycles))
        return type(self)(
            num_data,
            steps,
            cycles,
            checks.fraction("exploration", self.exploration, zero=False, one=False),
            checks.positive("tolerance", self.tolerance),
            checks.positive("excess_loss", self.excess_loss),
            checks.fraction("restart", self.restart),
            checks.fraction("momentum", self.momentum, one=False),
            bool(self.full_batch),
        )

    def rule(self, sizes: Sequence[int], *, is_summed: bool = False) -> "AdaptiveHamiltonian":
        """The rule for variables of these sizes.

        The energy is a mean over the examples, or their sum if `is_summed`.
        """
        assert self.steps and self.cycles
        unit = self.num_data if is_summed else 1
        length, spare = divmod(self.steps, self.cycles)
        cycles = Cycles(length, self.exploration)
        return AdaptiveHamiltonian(
            cycles=cycles,
            lengths=Lengths.of(cycles, spare),
            tolerance=self.tolerance,
            excess_loss=self.excess_loss * unit,
            restart=self.restart,
            momentum=self.momentum,
            largest_step_size=_LARGEST_STEP_SIZE * self.num_data / unit,
            unit_temperature=unit / self.num_data,
            sizes=tuple(sizes),
            full_batch=self.full_batch,
        )

    def shortfall(self, batch_size: float, temperature: float) -> str | None:
        """Says in what way a cycle is too short to reach equilibrium, or None if it is not."""
        cycles = self.rule([]).cycles
        exploring = cycles.exploration_steps
        epochs = (cycles.steps_per_cycle - exploring) * batch_size / self.num_data
        if exploring < _FEWEST_STEPS_TO_ADAPT:
            return f"explores for {exploring} steps, too few to find the step sizes"
        if temperature >= 1 and 4 * self.tolerance * epochs < _FEWEST_RELAXATIONS:
            return f"samples for {epochs:.2g} epochs, too few to cool down after exploring"
        return None

    def check_batch_size(self, batch_size: float, temperature: float) -> None:
        """Refuses `full_batch` on minibatches, and warns if the cycles are too short."""
        if self.full_batch and batch_size < self.num_data:
            rule = f"False with batches of {batch_size:.0f} of the {self.num_data} examples"
            raise ValueError(checks.message("full_batch", rule, True))
        if problem := self.shortfall(batch_size, temperature):
            warn(
                f"Each cycle of `AutoSGHMC` {problem}, so the samples may be too far apart. Raise "
                "`steps` or the batch size, or lower `cycles`."
            )


class AdaptiveState(NamedTuple):
    momenta: Tensor  # While the chain optimises, the running mean of minus the gradient.
    last_gradient: Tensor
    origin: Tensor  # The weights at step 0, which restarts move towards.
    roughness: Tensor  # Each weight's running mean of d^2.


@dataclasses.dataclass(frozen=True)
class AdaptiveHamiltonian(Rule[AdaptiveState]):
    """`descent`, and then SGHMC in which a weight's step size is its allowance over its roughness.

    `optimizers.AutoSGHMC` describes the other attributes.

    Attributes:
        lengths: A step reads these, and never `cycles`.
        tolerance: It may be a tensor, so that chains at several temperatures share one trace.
        excess_loss: On the energy's scale.
        largest_step_size: A cap, for a weight whose gradient never changes, so that d is 0.
        unit_temperature: A step's temperature when the user's is 1.
        sizes: The number of weights in each variable of the model.
        may_branch: False computes every stage's update and selects one, as vectorised chains must
            if they differ in their `lengths`.
    """

    cycles: Cycles
    lengths: Lengths
    tolerance: float | Tensor
    excess_loss: float
    restart: float
    momentum: float
    largest_step_size: float
    unit_temperature: float
    sizes: tuple[int, ...] = ()
    full_batch: bool = False
    may_branch: bool = True

    def init(self, weights: Tensor) -> AdaptiveState:
        return AdaptiveState(*[ops.zeros_like(weights)] * 4)

    def update(
        self, state: AdaptiveState, weights: Tensor, gradient: Tensor, noise: Tensor, step: Step
    ) -> tuple[Tensor, AdaptiveState]:
        origin = ops.where(ops.equal(step.index, 0), weights, state.origin)
        squared_change = ops.square(gradient - state.last_gradient)
        roughness = state.roughness + self._averaging_rate(step) * (
            squared_change - state.roughness
        )
        roughness = ops.maximum(roughness, squared_change / _LARGEST_JUMP + _TINY)
        roughness = self._either(
            self._has_just_optimised(step),
            lambda: _catch_up(roughness, squared_change, step),
            lambda: roughness,
        )
        state = AdaptiveState(state.momenta, gradient, origin, roughness)
        displacement, momenta, roughness = self._either(
            self.is_optimising(step),
            lambda: self._optimise(state, weights, noise, step),
            lambda: self._sample(state, noise, step),
        )
        return displacement, state._replace(momenta=momenta, roughness=roughness)

    def stages(self, cycles: Cycles | None) -> Stages:
        """The rule has its own cycles."""
        return Stages(self.cycles, self.lengths.settling)

    def after_rejection(self, state: AdaptiveState) -> AdaptiveState:
        return state._replace(momenta=-self.momentum * state.momenta)

    def is_optimising(self, step: Step) -> Tensor:
        return self._age(step) < self.lengths.optimising

    def step_size(self, state: AdaptiveState, step: Step) -> Tensor:
        """The geometric mean of the sampling step sizes that a variable's state gives."""
        sizes = self.allowance(step, state.roughness) / state.roughness
        return ops.exp(step.mean(ops.log(ops.clip(sizes, _TINY, self.largest_step_size))))

    def allowance(self, step: Step, weights: Tensor) -> Tensor:
        """The bound on h E[d^2], for a variable like `weights`."""
        # By equipartition, a weight at the temperature t raises the energy by t / 2. So K weights
        # may have excess_loss / K each. Half of that budget is split evenly among all weights, and
        # half among the variables (kernels, biases), or small ones would hardly move.
        size = step.by_shape(_effective_size, weights)
        most = self.excess_loss / 2 * (1 / sum(self.sizes) + 1 / (len(self.sizes) * size))
        tolerated = ops.cast(self.tolerance, most.dtype) * step.temperature
        return 2 * (1 - self.momentum**2) * ops.minimum(tolerated, most)

    def _optimise(
        self, state: AdaptiveState, weights: Tensor, noise: Tensor, step: Step
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The displacement, the momenta and the roughness."""
        age, length = (
            ops.cast(n, weights.dtype) for n in (self._age(step), self.lengths.optimising)
        )
        peak = descent.peak_rate(weights, state.origin, step, length)
        share = descent.share_of_peak(age, length)
        displacement, direction = descent.descend(
            ops.where(age > 0, state.momenta, 0),
            state.last_gradient,
            state.roughness / 2,
            noise,
            peak * share,
            step,
        )
        temperature = step.temperature / self.unit_temperature
        displacement -= descent.cold_decay(weights, temperature, share, length, step)
        is_first_cycle = ops.cast(step.index, "int64") < self.lengths.cycle
        restarts = ops.equal(self._age(step), self.lengths.before_restart) & ~is_first_cycle
        displacement += self.restart * ops.cast(restarts, weights.dtype) * (state.origin - weights)

        # The last steps were too small to show the curvature. So sampling begins with moves no
        # larger than the first ones, and each weight's step size grows to its own from there.
        least = self.allowance(step, weights) * step.temperature / ops.square(peak)
        least = ops.maximum(least, ops.square(state.last_gradient))
        # A short batch changes only a share of the state, and a rejected step none. What was left
        # of the direction would be a huge momentum, so each of the last few steps hands over.
        is_last = age >= length - ops.clip(length / 50, _FEWEST_HAND_OVERS, _MOST_HAND_OVERS)
        return (
            displacement,
            ops.where(is_last, ops.sqrt(step.temperature) * noise, direction),
            ops.where(is_last, ops.maximum(state.roughness, least), state.roughness),
        )

    def _sample(
        self, state: AdaptiveState, noise: Tensor, step: Step
    ) -> tuple[Tensor, Tensor, Tensor]:
        """As `_optimise`."""
        size = self.allowance(step, state.roughness) / state.roughness
        displacement, momenta = _leapfrog_middle(
            state.momenta,
            state.last_gradient,
            noise,
            step_size=ops.minimum(size, self.largest_step_size),
            temperature=step.temperature,
            momentum=self._momentum(step),
        )
        return displacement, momenta, state.roughness

    def _either(
        self, condition: Tensor, if_true: Callable[[], Nest], if_false: Callable[[], Nest]
    ) -> Nest:
        if self.may_branch:
            return ops.cond(condition, if_true, if_false)
        select = functools.partial(ops.where, condition)
        return keras.tree.map_structure(select, if_true(), if_false())

    def _age(self, step: Step) -> Tensor:
        """How many steps of the cycle came before."""
        return ops.cast(step.index, "int64") % self.lengths.cycle

    def _has_just_optimised(self, step: Step) -> Tensor:
        """Whether the step is in the first half of those that find the step sizes."""
        is_early = 2 * self._age(step) < self.lengths.optimising + self.lengths.exploring
        return is_early & ~self.is_optimising(step)

    def _averaging_rate(self, step: Step) -> Tensor:
        """This step's weight in the roughness. It falls within a stage, and is 0 after burn-in."""
        age, dtype = self._age(step), step.temperature.dtype
        into_sampling = age - self.lengths.exploring
        optimising = ops.maximum(2 / ops.cast(age + 2, dtype), _OPTIMISING_RATE)
        adapting = ops.maximum(optimising, _ADAPTING_RATE)
        exploring = ops.where(self.is_optimising(step), optimising, adapting)
        settling = ops.cast(into_sampling < self.lengths.settling, dtype) * 2
        settling /= ops.cast(ops.abs(into_sampling) + 100, dtype)
        return ops.where(into_sampling < 0, exploring, settling)

    def _momentum(self, step: Step) -> Tensor:
        usual = ops.cast(self.momentum, step.temperature.dtype)
        if not self.full_batch:
            return usual
        # With no gradient noise to damp, less friction lets the chain travel along the posterior's
        # flat valleys, whose length grows as the root of the dimension (Robnik et al. 2023).
        sampling = max(self.momentum, 1 - _FULL_BATCH_FRICTION / math.sqrt(sum(self.sizes)))
        is_sampling = self._age(step) >= self.lengths.exploring
        return ops.where(is_sampling, ops.cast(sampling, usual.dtype), usual)


def _catch_up(roughness: Tensor, squared_change: Tensor, step: Step) -> Tensor:
    """Forgets a roughness that is far too high, as `descent` leaves it in unusual units."""
    is_stale = step.mean(squared_change / roughness) < _FAR_TOO_SMOOTH
    return ops.where(is_stale, _FASTEST_DECAY * roughness, roughness)


def _effective_size(shape: Sequence[int]) -> int:
    """Among how many weights a variable's own part of the budget is split."""
    if len(shape) == 1:
        # A bias counts as a square kernel. Steps far larger than its kernel's would kill units.
        return max(shape[0] ** 2, 1)
    # A convolution's taps see nearly the same inputs, so they count as fewer weights.
    return max(round(math.prod(shape) / math.sqrt(math.prod(shape[:-2]) or 1)), 1)


def _leapfrog_middle(
    momenta: Tensor,
    gradient: Tensor,
    noise: Tensor,
    *,
    step_size: Tensor,
    temperature: Tensor,
    momentum: float | Tensor,
) -> tuple[Tensor, Tensor]:
    """SGHMC with friction and noise halfway through the move: the displacement and new momenta.

    With exact gradients, a Gaussian's variance is right at every stable step size. The momenta
    have variance `temperature` at every step size too, so a change of it keeps the equilibrium.
    """
    time_step = ops.sqrt(step_size)
    kicked = momenta - time_step * gradient
    refreshed = momentum * kicked + ops.sqrt((1 - momentum**2) * temperature) * noise
    return time_step / 2 * (kicked + refreshed), refreshed
