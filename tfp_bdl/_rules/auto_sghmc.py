"""SGHMC that optimises and then samples, with a step size for each weight.

For a step size h, a temperature t, gradient noise of variance s and a Hessian H, a weight's change
in gradient between steps, d, satisfies at stationarity

    h E[d^2] = 2 h s + t |row of sqrt(h) H sqrt(h)|^2.

Gradient noise raises the weight's temperature by about h s / (1 - momentum^2), which is called the
excess temperature here. The second term nears 16 t where the steps turn unstable. So bounding
h E[d^2] bounds both, whatever the batch size and the weight's units.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from tfp_bdl._backend import ops
from tfp_bdl._base import Tensor
from tfp_bdl._rules.dynamics import leapfrog_middle
from tfp_bdl._rules.rule import Cycles, Rule, Stages, State, Step

_OPTIMISING_SHARE = 0.75  # Of the exploration. In the rest each weight finds its own step size.
_OPTIMISING_MOMENTUM = 0.9
_SHARE_OF_DESCENT = 0.25
_COASTING_FRICTION = 0.03
# The least and the most that a step counts for in the mean of d^2, while exploring. The most also
# limits how fast a step size grows: d shows the curvature only once the weights move.
_RATES = (0.01, 0.25)
# While optimising, no weight's step is more than this many times smaller than it could bear.
_LARGEST_HANDICAP = 100.0
# A weight whose d^2 leaps to more than this many times its mean takes smaller steps from then on.
# That is 14 standard deviations, so it acts only where the chain would otherwise blow up.
_LARGEST_LEAP = 200.0
_TINY = 1e-30


@dataclasses.dataclass(frozen=True)
class CyclicalHamiltonian(Rule[State]):
    """The settings of `optimizers.AutoSGHMC`, which describes most of them, and its cycles.

    Attributes:
        spare_steps: By how many steps the run is longer than its whole cycles.
        excess_loss: On the energy's scale.
        first_step_size: The most that a cycle begins with. A large gradient lowers it at once.
        largest_step_size: A cap, for a weight whose gradient never changes, so that d is 0.
        sizes: The number of weights in each variable of the model.
    """

    cycles: Cycles
    spare_steps: int
    tolerance: float
    excess_loss: float
    restart: float
    momentum: float
    first_step_size: float
    largest_step_size: float
    sizes: tuple[int, ...] = ()
    full_batch: bool = False

    # The most excess temperature that sampling may have, as a share of the exploration's first.
    # Where weights far outnumber examples, `tolerance` alone would allow more than exploration has.
    _largest_share: ClassVar[float] = 0.5

    def stages(self, cycles: Cycles | None) -> Stages:
        """Its own cycles. After exploring, the temperature takes a while to settle."""
        sampling_steps = self.cycles.steps_per_cycle - self.cycles.exploration_steps
        return Stages(self.cycles, sampling_steps // 5)

    def actual_temperature(self, state: Any, step: Step) -> Tensor:
        # Exploring steps make the chain hotter than asked, as the momenta's variance shows. If
        # `priors.Hierarchical` were weighted for the colder temperature, it would be too weak to
        # hold the weights, and its inferred scale would grow without bound.
        measured = ops.maximum(step.mean(ops.square(state.momenta)), step.temperature)
        return ops.where(self.cycles.is_sampling(step.index), step.temperature, measured)

    def step_size(self, state: State, step: Step) -> Tensor:
        """That of `step`, from the state after it: the geometric mean over the variable."""
        raise NotImplementedError

    def _excess_temperatures(self, step: Step, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The most that this variable may have as a cycle begins, and while it samples."""
        # By equipartition, a weight at the temperature t raises the energy by t / 2. So K weights
        # may have 2 excess_loss / K each. Half of that budget is split evenly among all weights,
        # and half among the variables (kernels, biases), or small ones would hardly learn.
        size = step.by_shape(lambda shape: max(self._count(shape), 1), weights)
        first = self.excess_loss * (1 / sum(self.sizes) + 1 / (len(self.sizes) * size))
        return first, ops.minimum(self.tolerance * step.temperature, self._largest_share * first)

    def _count(self, shape: Sequence[int]) -> int:
        """Among how many weights a variable's own part of the budget is split."""
        return math.prod(shape)

    def _anneal(self, first: Tensor, last: Tensor, step: Step, length: int) -> Tensor:
        """Falls along a cosine over the first `length` steps of each cycle."""
        remaining = ops.maximum(length - step.index % self.cycles.steps_per_cycle, 0)
        angle = ops.cast(remaining, last.dtype) * (math.pi / 2 / length)
        return last + ops.square(ops.sin(angle)) * (first - last)

    def _restart(self, origin: Tensor, weights: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """The move back towards the weights of step 0, which is mostly zero; and those weights."""
        # The spare steps at the end of a run spill into a further cycle. If that began with a
        # restart, the run would end with the weights thrown back. So restarts come after them.
        length = self.cycles.steps_per_cycle
        delay = min(self.spare_steps, self.cycles.exploration_steps // 2)
        is_due = ops.equal(step.index % length, delay) & (step.index >= length)
        origin = ops.where(ops.equal(step.index, 0), weights, origin)
        return self.restart * ops.cast(is_due, weights.dtype) * (origin - weights), origin


class AdaptiveState(NamedTuple):
    momenta: Tensor
    last_gradient: Tensor
    origin: Tensor  # The weights at step 0, which restarts move towards.
    roughness: Tensor  # Each weight's running mean of d^2.


@dataclasses.dataclass(frozen=True)
class AdaptiveHamiltonian(CyclicalHamiltonian[AdaptiveState]):
    """A weight's step size is its share of excess temperature over its roughness.

    While it optimises, a variable's weights share their mean roughness. Steps fitted to each weight
    would throw about those that the data hardly hold yet, and find solutions that generalise worse.
    """

    def init(self, weights: Tensor) -> AdaptiveState:
        return AdaptiveState(*[ops.zeros_like(weights)] * 4)

    def update(
        self,
        state: AdaptiveState,
        weights: Tensor,
        gradient: Tensor,
        noise: Tensor,
        step: Step,
    ) -> tuple[Tensor, AdaptiveState]:
        allowance = self._allowance(step, weights)
        least = ops.cast(self._age(step) == 0, weights.dtype) * allowance / self.first_step_size
        roughness = ops.maximum(state.roughness, least)
        squared_change = ops.square(gradient - state.last_gradient)
        squared_change /= self._haste(state, allowance, step)
        roughness += self._rate(step) * (squared_change - roughness)
        roughness = ops.maximum(roughness, squared_change / _LARGEST_LEAP + _TINY)
        felt = self._felt(roughness, step)
        displacement, momenta = leapfrog_middle(
            state.momenta,
            gradient,
            noise,
            step_size=ops.minimum(allowance / felt, self.largest_step_size),
            temperature=step.temperature,
            momentum=self._momentum(step, coasts=self.full_batch),
        )
        # No weight's step leaps as the sharing ends. Each grows to its own size from there.
        is_last = self._age(step) == self._optimising_steps - 1
        roughness = ops.where(is_last, ops.maximum(roughness, felt), roughness)
        restart, origin = self._restart(state.origin, weights, step)
        return displacement + restart, AdaptiveState(momenta, gradient, origin, roughness)

    def after_rejection(self, state: AdaptiveState) -> AdaptiveState:
        return state._replace(momenta=-self.momentum * state.momenta)

    def step_size(self, state: AdaptiveState, step: Step) -> Tensor:
        sizes = self._allowance(step, state.roughness) / self._felt(state.roughness, step)
        return ops.exp(step.mean(ops.log(ops.clip(sizes, _TINY, self.largest_step_size))))

    @property
    def _optimising_steps(self) -> int:
        return math.ceil(_OPTIMISING_SHARE * self.cycles.exploration_steps)

    def _count(self, shape: Sequence[int]) -> int:
        # A bias counts as a square kernel. Steps far larger than its kernel's would kill units.
        if len(shape) == 1:
            return shape[0] ** 2
        # A convolution's taps see nearly the same inputs, so they count as fewer weights.
        return round(math.prod(shape) / math.sqrt(math.prod(shape[:-2]) or 1))

    def _age(self, step: Step) -> Tensor:
        return step.index % self.cycles.steps_per_cycle

    def _is_optimising(self, step: Step) -> Tensor:
        return self._age(step) < self._optimising_steps

    def _allowance(self, step: Step, weights: Tensor) -> Tensor:
        """What h E[d^2] may be."""
        first, last = self._excess_temperatures(step, weights)
        excess = self._anneal(first, last, step, self._optimising_steps)
        return 2 * (1 - self._momentum(step, coasts=False) ** 2) * excess

    def _haste(self, state: AdaptiveState, allowance: Tensor, step: Step) -> Tensor:
        """How many times its allowance a variable may have, while it descends from far away.

        There the gradient's noise is as huge as the loss, and steps that raise the loss by no more
        than `excess_loss` would never arrive. So they may add a share of the descent's own kinetic
        energy. Noise alone cannot keep that up.
        """
        descent = step.mean(ops.square(state.momenta)) - step.temperature
        allowed = 2 * (1 - self._momentum(step, coasts=False) ** 2) * _SHARE_OF_DESCENT * descent
        return ops.where(
            self._is_optimising(step) & (allowed > allowance), allowed / (allowance + _TINY), 1
        )

    def _felt(self, roughness: Tensor, step: Step) -> Tensor:
        shared = ops.minimum(step.mean(roughness), _LARGEST_HANDICAP * roughness)
        return ops.where(self._is_optimising(step), shared, roughness)

    def _rate(self, step: Step) -> Tensor:
        """The memory of the roughness grows with each stage's age. Once settled, it holds still."""
        stages, dtype = self.stages(None), step.temperature.dtype
        into_sampling = stages.steps_into_sampling(step.index)
        exploring = ops.clip(20 / ops.cast(self._age(step) + 1, dtype), *_RATES)
        settling = ops.cast(into_sampling < stages.settling, dtype) * 2
        settling /= ops.cast(ops.abs(into_sampling) + 100, dtype)
        return ops.where(into_sampling < 0, exploring, settling)

    def _momentum(self, step: Step, *, coasts: bool) -> Tensor:
        # With no gradient noise to damp, the chain can coast along the posterior's flat valleys,
        # whose length grows as the root of the dimension (Robnik et al. 2023).
        coasting = max(self.momentum, 1 - _COASTING_FRICTION / math.sqrt(sum(self.sizes)))
        optimising, adapting, sampling = (
            ops.cast(momentum, step.temperature.dtype)
            for momentum in (
                min(self.momentum, _OPTIMISING_MOMENTUM),
                self.momentum,
                coasting if coasts else self.momentum,
            )
        )
        later = ops.where(self.cycles.is_sampling(step.index), sampling, adapting)
        return ops.where(self._is_optimising(step), optimising, later)
