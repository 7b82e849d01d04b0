"""One step of each method for dy = f(t, y) dt + g(t, y) dB.

A step from the far end, with -h and -W, runs backwards along the same path, if the noise is
additive or Stratonovich's: exactly for reversible Heun, and to the method's order for the others.

Milstein's and Heun's methods take g twice, and so gain the term g' g W^2 / 2 of Stratonovich's
calculus. For Ito's, the first noise term has W - S in place of W and the second has W + S, where S
is sqrt(h) with a random sign (Roberts 2012). That gives g' g (W^2 - h) / 2 without a derivative.
The signs are independent, so the mean is right even where an element's g depends on other elements.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from tfp_bdl._backend import ops
from tfp_bdl._base import Tensor
from tfp_bdl.sde import _state
from tfp_bdl.sde._brownian import Increment, Path
from tfp_bdl.sde._equation import Equation, Field, Scales, combined
from tfp_bdl.sde._state import Parts, add, minus, plus, scaled
from tfp_bdl.sde._times import Grid, Span

SHARK_STAGE = 5 / 6  # The share of a step at which its second drift is taken.
# Each iteration of a step's inverse gains a factor of sqrt(h), so three leave an error of h**2.
_INVERSE_ITERATIONS = 3
# Gauss-Legendre nodes on [0, 1]. The line through a function there is nearly its least-squares fit.
GAUSS_POINTS = (0.5 - 12**-0.5, 0.5 + 12**-0.5)


class Terms(NamedTuple):
    """An equation over one step."""

    drift: Field
    diffusion: Callable[[Any, Parts], Scales]  # Empty if the noise is additive.
    noise_term: Callable[[Scales, int], Parts]  # From g and a sign to g (W + sign S).
    area: Parts  # The Levy area H, times an additive g.


class StepResult(NamedTuple):
    """What a method computes in one step."""

    change: Parts
    extra: Any = ()  # What the method hands to its next step.
    # Only adaptive steps compute these: the embedded estimate of the error, and the error
    # if the drift jumps between the last stage and a given later share of the step.
    error: Callable[[], Parts] | None = None
    switch_error: Callable[[Any], Parts] | None = None


class Method(NamedTuple):
    """A method's step, and its properties."""

    step: Callable[[Terms, Parts, Any, Any, Any], StepResult]
    additive_order: float  # The strong order.
    calculi: tuple[str, ...]  # In which it converges, if the noise depends on the state.
    start: Callable[[Terms, Any, Parts], Any] = lambda terms, t, y: ()
    needs_area: bool = False
    needs_signs: bool = False  # In Ito's calculus.
    drift_order: int = 2  # Without noise. A method of order 1 has no estimate of its error.
    is_reversible: bool = False


def _euler(terms: Terms, y: Parts, extra: Any, t: Any, h: Any) -> StepResult:
    return StepResult(add(scaled(h, terms.drift(t, y)), terms.noise_term(terms.diffusion(t, y), 0)))


def _milstein(terms: Terms, y: Parts, extra: Any, t: Any, h: Any) -> StepResult:
    first = terms.noise_term(terms.diffusion(t, y), -1)
    second = terms.noise_term(terms.diffusion(t, add(y, first)), 1)
    return StepResult(plus(scaled(h, terms.drift(t, y)), (0.5, first), (0.5, second)))


def _heun(terms: Terms, y: Parts, extra: Any, t: Any, h: Any) -> StepResult:
    def stage(t: Any, y: Parts, sign: int) -> Parts:
        return add(scaled(h, terms.drift(t, y)), terms.noise_term(terms.diffusion(t, y), sign))

    k1 = stage(t, y, -1)
    k2 = stage(t + h, add(y, k1), 1)
    return StepResult(scaled(0.5, add(k1, k2)), error=lambda: scaled(0.5, minus(k2, k1)))


def _shark(terms: Terms, y: Parts, extra: Any, t: Any, h: Any) -> StepResult:
    """Shifted additive-noise Runge-Kutta (Foster, dos Reis & Strange 2023)."""
    w, shifted = terms.noise_term({}, 0), add(y, terms.area)
    k1 = terms.drift(t, shifted)

    def stage(share: Any) -> Parts:
        return terms.drift(t + share * h, plus(shifted, (share * h, k1), (share, w)))

    def switch_error(share: Any) -> Parts:
        trend = plus(k1, (share / SHARK_STAGE, minus(k2, k1)))
        return scaled((1 - SHARK_STAGE) * h, minus(stage(share), trend))

    k2 = stage(SHARK_STAGE)
    change = add(plus(scaled(0.4 * h, k1), (0.6 * h, k2)), w)
    return StepResult(change, (), lambda: scaled(0.6 * h, minus(k2, k1)), switch_error)


def _second_state(terms: Terms, t: Any, z: Parts) -> tuple[Parts, Parts, Scales]:
    return z, terms.drift(t, z), terms.diffusion(t, z)


def _reversible_heun(terms: Terms, y: Parts, extra: Any, t: Any, h: Any) -> StepResult:
    """Kidger, Foster, Li & Lyons (2021). f and g are taken at z, a second estimate of the state."""
    z, f, g = extra
    next_z = add(plus(add(y, minus(y, z)), (h, f)), terms.noise_term(g, 0))
    _, next_f, next_g = extra = _second_state(terms, t + h, next_z)
    w = terms.noise_term(combined((0.5, g), (0.5, next_g)), 0)
    change = add(plus(scaled(h / 2, f), (h / 2, next_f)), w)
    return StepResult(change, extra, lambda: scaled(h / 2, minus(next_f, f)))


_BOTH = ("ito", "stratonovich")
BY_NAME = {
    "euler": Method(_euler, 1.0, ("ito",), drift_order=1),
    "milstein": Method(_milstein, 1.0, _BOTH, needs_signs=True, drift_order=1),
    "heun": Method(_heun, 1.0, _BOTH, needs_signs=True),
    "shark": Method(_shark, 1.5, (), needs_area=True),
    "reversible_heun": Method(
        _reversible_heun, 1.0, ("stratonovich",), _second_state, is_reversible=True
    ),
}


class Carry(NamedTuple):
    """What a step hands to the next."""

    state: Parts
    extra: Any  # The method's own state.
    compensation: Parts  # The rounding error of Kahan's summation. It is empty if not tracked.

    def differentiable(self) -> "Carry":
        return self._replace(compensation=[])


class Advance(NamedTuple):
    """A step that has been applied to a carry."""

    carry: Carry
    ito_term: Tensor
    step: StepResult


@dataclasses.dataclass(frozen=True)
class Stepper:
    """An equation, a method and a Brownian path, joined to take steps."""

    equation: Equation
    method: Method
    path: Path
    is_guarded: bool  # `Options` explains it.
    diffusion_points: tuple[float, float]  # Where a step reads a diffusion of time alone.

    def start(self, time: Any, state: Parts) -> Carry:
        terms = without_noise(self.equation.drift, len(state))._replace(
            diffusion=self._state_dependent_scales
        )
        compensation = [ops.zeros_like(part) for part in state] if self.is_guarded else []
        return Carry(state, self.method.start(terms, time, state), compensation)

    def draw(self, span: Span, state: Parts, path: Any = None) -> Increment:
        """The path's own increments: a list each, with None for the parts that have no noise."""
        diffusion = self.equation.diffusion
        varies = diffusion.is_additive and not diffusion.is_constant
        with_area = self.method.needs_area or varies or self._needs_signs
        draws: list[Any] = [(None, None)] * len(state)
        for position, scale in self.equation.scales(span.time, state).items():
            stream, like = diffusion.motion(position, state[position], scale)
            draws[position] = (path or self.path).draw(span, like, stream, with_area)
        return Increment(*map(list, zip(*draws, strict=True)))

    def advance(self, carry: Carry, span: Span, noise: Increment) -> Advance:
        terms = self.terms(span, noise)
        step = self.method.step(terms, carry.state, carry.extra, span.time, span.size)
        ito_term = self.equation.ito_term(span.time, carry.state, noise.change)
        return Advance(_after(carry, step), ito_term, step)

    def step_back(self, carry: Carry, span: Span, noise: Increment) -> Carry:
        """From the step's end to its start. Reversing a path leaves its Levy area as it is."""
        terms, diffusion = self.terms(span, noise), self.equation.diffusion
        if diffusion.is_ito and not diffusion.is_additive:
            return _after(carry, self._inverse(terms, carry.state, span))
        back = terms._replace(
            noise_term=lambda *arguments: scaled(-1, terms.noise_term(*arguments))
        )
        end = span.time + span.size
        return _after(carry, self.method.step(back, carry.state, carry.extra, end, -span.size))

    def terms(self, span: Span, noise: Increment) -> Terms:
        diffusion, drift = self.equation.diffusion, self.equation.drift
        if diffusion.is_additive:
            change, area = self._scaled(span, noise)
            return Terms(drift, self._state_dependent_scales, lambda scales, sign: change, area)

        def noise_term(scales: Scales, sign: int) -> Parts:
            if not (sign and self._needs_signs):
                return diffusion.apply(scales, noise.change)
            # The Levy area is independent of the increment, so its sign can serve as S.
            signs = [area if area is None else ops.sign(area) for area in noise.levy_area]
            shifted = plus(noise.change, (sign * ops.sqrt(span.size), signs))
            return diffusion.apply(scales, shifted)

        return Terms(drift, self._state_dependent_scales, noise_term, [])

    @property
    def _needs_signs(self) -> bool:
        diffusion = self.equation.diffusion
        return self.method.needs_signs and diffusion.is_ito and not diffusion.is_additive

    def _state_dependent_scales(self, time: Any, state: Parts) -> Scales:
        """What a method must evaluate itself: nothing, if the noise is additive."""
        return {} if self.equation.diffusion.is_additive else self.equation.scales(time, state)

    def _scaled(self, span: Span, noise: Increment) -> tuple[Parts, Parts]:
        """The increment and the Levy area of additive noise, times its diffusion."""
        diffusion, like = self.equation.diffusion, self.equation.initial
        if diffusion.is_constant:
            scales = self.equation.scales(span.time, like)
            return diffusion.apply(scales, noise.change), diffusion.apply(scales, noise.levy_area)
        # For a sigma that is linear over the step, its integral against dB is mean W - rise H.
        before, after = (
            self.equation.scales(span.time + s * span.size, like) for s in self.diffusion_points
        )
        slope = 1 / (self.diffusion_points[1] - self.diffusion_points[0])
        mean = combined((0.5, before), (0.5, after))
        rise = combined((slope, after), (-slope, before))
        change = diffusion.apply(mean, noise.change)
        change = minus(change, diffusion.apply(rise, noise.levy_area))
        return change, diffusion.apply(mean, noise.levy_area)

    def _inverse(self, terms: Terms, end: Parts, span: Span) -> StepResult:
        """Undoes a step by fixed-point iteration. An Ito step run backwards solves another SDE."""
        start = end
        for _ in range(_INVERSE_ITERATIONS):
            change = self.method.step(terms, start, (), span.time, span.size).change
            start = minus(end, change)
        return StepResult(scaled(-1, change))


def without_noise(drift: Any, size: int) -> Terms:
    nothing = [None] * size
    return Terms(drift, lambda t, y: {}, lambda scales, sign: nothing, nothing)


def _after(carry: Carry, step: StepResult) -> Carry:
    if carry.compensation:
        state, compensation = _state.compensated_sum(carry.state, step.change, carry.compensation)
    else:
        state, compensation = add(carry.state, step.change), []
    # A loop's variables must keep their static shapes.
    return keras.tree.map_structure(
        lambda old, new: new if old.shape == new.shape else ops.ensure_shape(new, old.shape),
        carry,
        Carry(state, step.extra, compensation),
    )


class Integration(NamedTuple):
    """The outcome of a forward pass."""

    saved: Parts  # The states at the stops.
    ito_sum: Tensor
    carry: Carry
    grid: Grid
    rows: Any  # Of each solution time: 0 for the initial state, or else 1 + its stop's slot.
    num_rejected_steps: Any
    status: Tensor
