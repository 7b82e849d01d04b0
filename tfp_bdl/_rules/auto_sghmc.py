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
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

from tfp_bdl._backend import ops
from tfp_bdl._base import Tensor, checks, warn
from tfp_bdl._rules.rule import Cycles, Rule, Stages, Step

FIRST_STEP_SIZE = 1e-3
_LARGEST_STEP_SIZE = 1e4  # Per example.
_STEPS_PER_CYCLE = 5000
_SHORTEST_CYCLE = 20
_FEWEST_STEPS_TO_ADAPT = 500
# A sampling stage's length, in relaxation times of the weights: 1 / (4 tolerance) epochs each.
_FEWEST_RELAXATIONS = 0.75

_OPTIMISING_SHARE = 0.75  # Of the exploration. In the rest each weight finds its own step size.
_OPTIMISING_MOMENTUM = 0.9
_SHARE_OF_DESCENT = 0.25
_FULL_BATCH_FRICTION = 0.03
# The most excess temperature that sampling may have, as a share of that at the start of a cycle.
# Where weights far outnumber examples, `tolerance` alone would allow more than exploration has.
_LARGEST_SAMPLING_SHARE = 0.5
# The least and the most that a step counts for in the mean of d^2, while exploring. The most also
# limits how fast a step size grows: d shows the curvature only once the weights move.
_RATES = (0.01, 0.25)
# Pooling makes no weight's step more than this many times smaller than its own roughness allows.
_MAX_POOLING_RATIO = 100.0
# A weight whose d^2 jumps to more than this many times its mean takes smaller steps from then on.
# That is 14 standard deviations, so it acts only where the chain would otherwise diverge.
_LARGEST_JUMP = 200.0
_TINY = 1e-30


class Lengths(NamedTuple):
    """The parts of a cycle, in steps. As tensors, they let runs of any length share one trace."""

    cycle: int | Tensor
    optimising: int | Tensor
    exploring: int | Tensor  # Including the optimising steps.
    settling: int | Tensor  # After exploring, the temperature takes a while to settle.
    before_restart: int | Tensor

    @classmethod
    def of(cls, cycles: Cycles, spare_steps: int) -> Self:
        """The run is longer than its whole cycles by `spare_steps`."""
        exploring = cycles.exploration_steps
        return cls(
            cycles.steps_per_cycle,
            math.ceil(_OPTIMISING_SHARE * exploring),
            exploring,
            (cycles.steps_per_cycle - exploring) // 5,
            # The spare steps at the end of a run spill into a further cycle. If that began with a
            # restart, the run would end with the weights thrown back. So restarts come after them.
            min(spare_steps, exploring // 2),
        )


class Automatic(NamedTuple):
    """The arguments of `optimizers.AutoSGHMC`, with its defaults."""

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
            # At the sampling step sizes, the weights take some epochs to reach equilibrium. An
            # epoch has more steps on more data, so the cycles must be longer there.
            cycles = cycles or round(steps / max(_STEPS_PER_CYCLE, num_data / 2)) or 1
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
            first_step_size=FIRST_STEP_SIZE / unit,
            largest_step_size=_LARGEST_STEP_SIZE * self.num_data / unit,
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
    momenta: Tensor
    last_gradient: Tensor
    origin: Tensor  # The weights at step 0, which restarts move towards.
    roughness: Tensor  # Each weight's running mean of d^2.


class _Phase(NamedTuple):
    """Where a step lies in its cycle, and what follows from that alone."""

    age: Tensor  # How many steps of the cycle came before.
    is_optimising: Tensor
    momentum: Tensor
    excess_factor: Tensor  # Turns an excess temperature into a bound on h E[d^2].
    allowance: Tensor  # That bound, for each variable.


@dataclasses.dataclass(frozen=True)
class AdaptiveHamiltonian(Rule[AdaptiveState]):
    """SGHMC in which a weight's step size is its allowance divided by its roughness.

    While the chain optimises, the weights of a variable pool their roughness. A step size for each
    weight would make large moves in the weights that the data hardly constrain yet, and would find
    solutions that generalise worse. `optimizers.AutoSGHMC` describes the other attributes.

    Attributes:
        lengths: A step reads these, and never `cycles`.
        tolerance: It may be a tensor, so that chains at several temperatures share one trace.
        excess_loss: On the energy's scale.
        first_step_size: The most that a cycle begins with. A large gradient lowers it at once.
        largest_step_size: A cap, for a weight whose gradient never changes, so that d is 0.
        sizes: The number of weights in each variable of the model.
    """

    cycles: Cycles
    lengths: Lengths
    tolerance: float | Tensor
    excess_loss: float
    restart: float
    momentum: float
    first_step_size: float
    largest_step_size: float
    sizes: tuple[int, ...] = ()
    full_batch: bool = False

    def init(self, weights: Tensor) -> AdaptiveState:
        return AdaptiveState(*[ops.zeros_like(weights)] * 4)

    def update(
        self, state: AdaptiveState, weights: Tensor, gradient: Tensor, noise: Tensor, step: Step
    ) -> tuple[Tensor, AdaptiveState]:
        phase = self._phase(step, weights)
        least = ops.cast(phase.age == 0, weights.dtype) * phase.allowance / self.first_step_size
        roughness = ops.maximum(state.roughness, least)
        squared_change = ops.square(gradient - state.last_gradient)
        squared_change /= _descent_boost(state, step, phase)
        roughness += self._averaging_rate(phase) * (squared_change - roughness)
        roughness = ops.maximum(roughness, squared_change / _LARGEST_JUMP + _TINY)
        pooled = _pooled_roughness(roughness, step, phase)
        displacement, momenta = _leapfrog_middle(
            state.momenta,
            gradient,
            noise,
            step_size=ops.minimum(phase.allowance / pooled, self.largest_step_size),
            temperature=step.temperature,
            momentum=self._momentum(phase),
        )
        # No weight's step size jumps as the pooling ends. Each grows to its own size from there.
        is_last = phase.age == self.lengths.optimising - 1
        roughness = ops.where(is_last, ops.maximum(roughness, pooled), roughness)
        restart, origin = self._restart(state.origin, weights, step, phase)
        return displacement + restart, AdaptiveState(momenta, gradient, origin, roughness)

    def stages(self, cycles: Cycles | None) -> Stages:
        """The rule has its own cycles."""
        return Stages(self.cycles, self.lengths.settling)

    def actual_temperature(self, state: AdaptiveState, step: Step) -> Tensor:
        # Exploring steps make the chain hotter than asked, as the momenta's variance shows. If
        # `priors.Hierarchical` were weighted for the colder temperature, it would be too weak to
        # hold the weights, and its inferred scale would grow without bound.
        measured = ops.maximum(step.mean(ops.square(state.momenta)), step.temperature)
        return ops.where(self._age(step) >= self.lengths.exploring, step.temperature, measured)

    def after_rejection(self, state: AdaptiveState) -> AdaptiveState:
        return state._replace(momenta=-self.momentum * state.momenta)

    def step_size(self, state: AdaptiveState, step: Step) -> Tensor:
        """The geometric mean of a variable's step sizes in `step`, from the state after it."""
        phase = self._phase(step, state.roughness)
        sizes = phase.allowance / _pooled_roughness(state.roughness, step, phase)
        return ops.exp(step.mean(ops.log(ops.clip(sizes, _TINY, self.largest_step_size))))

    def allowance(self, step: Step, weights: Tensor) -> Tensor:
        """The bound on h E[d^2] in this step, for a variable like `weights`."""
        return self._phase(step, weights).allowance

    def _age(self, step: Step) -> Tensor:
        return ops.cast(step.index, "int64") % self.lengths.cycle

    def _phase(self, step: Step, weights: Tensor) -> _Phase:
        age, dtype = self._age(step), step.temperature.dtype
        is_optimising = age < self.lengths.optimising
        momentum = ops.where(
            is_optimising,
            ops.cast(min(self.momentum, _OPTIMISING_MOMENTUM), dtype),
            ops.cast(self.momentum, dtype),
        )
        factor = 2 * (1 - momentum**2)
        excess = self._excess_temperature(age, step, weights)
        return _Phase(age, is_optimising, momentum, factor, factor * excess)

    def _excess_temperature(self, age: Tensor, step: Step, weights: Tensor) -> Tensor:
        """The most that a variable may have. It falls along a cosine while the chain optimises."""
        # By equipartition, a weight at the temperature t raises the energy by t / 2. So K weights
        # may have 2 excess_loss / K each. Half of that budget is split evenly among all weights,
        # and half among the variables (kernels, biases), or small ones would hardly learn.
        size = step.by_shape(_effective_size, weights)
        first = self.excess_loss * (1 / sum(self.sizes) + 1 / (len(self.sizes) * size))
        tolerated = ops.cast(self.tolerance, first.dtype) * step.temperature
        last = ops.minimum(tolerated, _LARGEST_SAMPLING_SHARE * first)
        remaining = ops.cast(ops.maximum(self.lengths.optimising - age, 0), last.dtype)
        angle = remaining * (math.pi / 2 / ops.cast(self.lengths.optimising, last.dtype))
        return last + ops.square(ops.sin(angle)) * (first - last)

    def _averaging_rate(self, phase: _Phase) -> Tensor:
        """This step's weight in the roughness. It falls within a stage, and is 0 after burn-in."""
        dtype = phase.momentum.dtype
        into_sampling = phase.age - self.lengths.exploring
        exploring = ops.clip(20 / ops.cast(phase.age + 1, dtype), *_RATES)
        settling = ops.cast(into_sampling < self.lengths.settling, dtype) * 2
        settling /= ops.cast(ops.abs(into_sampling) + 100, dtype)
        return ops.where(into_sampling < 0, exploring, settling)

    def _momentum(self, phase: _Phase) -> Tensor:
        if not self.full_batch:
            return phase.momentum
        # With no gradient noise to damp, less friction lets the chain travel along the posterior's
        # flat valleys, whose length grows as the root of the dimension (Robnik et al. 2023).
        sampling = max(self.momentum, 1 - _FULL_BATCH_FRICTION / math.sqrt(sum(self.sizes)))
        is_sampling = phase.age >= self.lengths.exploring
        return ops.where(is_sampling, ops.cast(sampling, phase.momentum.dtype), phase.momentum)

    def _restart(
        self, origin: Tensor, weights: Tensor, step: Step, phase: _Phase
    ) -> tuple[Tensor, Tensor]:
        """The move back towards the weights of step 0, which is mostly zero; and those weights."""
        is_first_cycle = ops.cast(step.index, "int64") < self.lengths.cycle
        is_due = ops.equal(phase.age, self.lengths.before_restart) & ~is_first_cycle
        origin = ops.where(ops.equal(step.index, 0), weights, origin)
        return self.restart * ops.cast(is_due, weights.dtype) * (origin - weights), origin


def _effective_size(shape: Sequence[int]) -> int:
    """Among how many weights a variable's own part of the budget is split."""
    if len(shape) == 1:
        # A bias counts as a square kernel. Steps far larger than its kernel's would kill units.
        return max(shape[0] ** 2, 1)
    # A convolution's taps see nearly the same inputs, so they count as fewer weights.
    return max(round(math.prod(shape) / math.sqrt(math.prod(shape[:-2]) or 1)), 1)


def _descent_boost(state: AdaptiveState, step: Step, phase: _Phase) -> Tensor:
    """The factor by which a variable may exceed its allowance, while it descends from far away.

    There the gradient's noise is as huge as the loss, and steps that raise the loss by no more than
    `excess_loss` would never arrive. So the steps may add a share of the descent's own kinetic
    energy. Noise alone cannot sustain that energy.
    """
    descent = step.mean(ops.square(state.momenta)) - step.temperature
    allowed = phase.excess_factor * _SHARE_OF_DESCENT * descent
    is_boosted = phase.is_optimising & (allowed > phase.allowance)
    return ops.where(is_boosted, allowed / (phase.allowance + _TINY), 1)


def _pooled_roughness(roughness: Tensor, step: Step, phase: _Phase) -> Tensor:
    """The variable's mean roughness while the chain optimises, and each weight's own after that."""
    pooled = ops.minimum(step.mean(roughness), _MAX_POOLING_RATIO * roughness)
    return ops.where(phase.is_optimising, pooled, roughness)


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
