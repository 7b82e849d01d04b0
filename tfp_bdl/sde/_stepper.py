"""An equation, a method and a Brownian path, joined into steps."""

import dataclasses
from typing import Any, NamedTuple

import tensorflow as tf

from tfp_bdl.sde import _state
from tfp_bdl.sde._brownian import Increment, Path, Span
from tfp_bdl.sde._diffusion import Scales, combined
from tfp_bdl.sde._equation import Equation
from tfp_bdl.sde._methods import Method, Stride, Terms
from tfp_bdl.sde._state import Parts

# Each gains a factor of sqrt(h), so that three leave an error of h**2 in a step.
_INVERSE_ITERATIONS = 3
# As shares of a step. A line through a function there is near the best line in mean square.
GAUSS_POINTS = (0.5 - 12**-0.5, 0.5 + 12**-0.5)


class Carry(NamedTuple):
    """What a step hands to the next."""

    state: Parts
    extra: Any  # The method's own.
    lost: Parts  # What rounding has left out of the state. Empty, it is not tracked.

    def differentiable(self) -> "Carry":
        return self._replace(lost=[])


class Advance(NamedTuple):
    carry: Carry
    ito_term: tf.Tensor
    step: Stride


@dataclasses.dataclass(frozen=True)
class Stepper:
    equation: Equation
    method: Method
    path: Path
    is_guarded: bool  # See `Options`.
    knots: tuple[float, float]  # Where a step reads a diffusion that varies in time alone.

    def start(self, time: Any, state: Parts) -> Carry:
        terms = without_noise(self.equation.drift, len(state))._replace(diffusion=self._live_scales)
        lost = [tf.zeros_like(part) for part in state] if self.is_guarded else []
        return Carry(state, self.method.start(terms, time, state), lost)

    def draw(self, span: Span, state: Parts, path: Any = None) -> Increment:
        """The path's own increments: a list each, with None for the parts that have no noise."""
        diffusion = self.equation.diffusion
        varies = diffusion.is_additive and not diffusion.is_constant
        with_area = self.method.needs_area or varies or self._needs_signs
        draws: list[Any] = [(None, None)] * len(state)
        for position, scale in self.equation.scales(span.time, state).items():
            stream, like = diffusion.motion(position, state[position], scale)
            draws[position] = (path or self.path)._draw(span, like, stream, with_area)  # noqa: SLF001
        return Increment(*map(list, zip(*draws, strict=True)))

    def advance(self, carry: Carry, span: Span, noise: Increment) -> Advance:
        terms = self.terms(span, noise)
        step = self.method.step(terms, carry.state, carry.extra, span.time, span.size)
        ito_term = self.equation.ito_term(span.time, carry.state, noise.change)
        return Advance(_after(carry, step), ito_term, step)

    def retreat(self, carry: Carry, span: Span, noise: Increment) -> Carry:
        """From the step's end to its start. Reversing a path leaves its Levy area as it is."""
        terms, diffusion = self.terms(span, noise), self.equation.diffusion
        if diffusion.is_ito and not diffusion.is_additive:
            return _after(carry, self._inverse(terms, carry.state, span))
        back = terms._replace(kick=lambda *arguments: _state.times(-1, terms.kick(*arguments)))
        end = span.time + span.size
        return _after(carry, self.method.step(back, carry.state, carry.extra, end, -span.size))

    def terms(self, span: Span, noise: Increment) -> Terms:
        diffusion, drift = self.equation.diffusion, self.equation.drift
        if diffusion.is_additive:
            change, area = self._scaled(span, noise)
            return Terms(drift, self._live_scales, lambda scales, sign: change, area)

        def kick(scales: Scales, sign: int) -> Parts:
            if not (sign and self._needs_signs):
                return diffusion.apply(scales, noise.change)
            # The Levy area is independent of the increment, so it can lend its sign.
            signs = [area if area is None else tf.sign(area) for area in noise.levy_area]
            shifted = _state.plus(noise.change, (sign * tf.sqrt(span.size), signs))
            return diffusion.apply(scales, shifted)

        return Terms(drift, self._live_scales, kick, [])

    @property
    def _needs_signs(self) -> bool:
        diffusion = self.equation.diffusion
        return self.method.needs_signs and diffusion.is_ito and not diffusion.is_additive

    def _live_scales(self, time: Any, state: Parts) -> Scales:
        """What a method must evaluate itself: nothing, if the noise is additive."""
        return {} if self.equation.diffusion.is_additive else self.equation.scales(time, state)

    def _scaled(self, span: Span, noise: Increment) -> tuple[Parts, Parts]:
        """The increment and the Levy area of additive noise, times its diffusion."""
        diffusion, like = self.equation.diffusion, self.equation.initial
        if diffusion.is_constant:
            scales = self.equation.scales(span.time, like)
            return diffusion.apply(scales, noise.change), diffusion.apply(scales, noise.levy_area)
        # For a sigma that is linear over the step, its integral against dB is mean W - rise H.
        before, after = (self.equation.scales(span.time + s * span.size, like) for s in self.knots)
        slope = 1 / (self.knots[1] - self.knots[0])
        mean = combined((0.5, before), (0.5, after))
        rise = combined((slope, after), (-slope, before))
        change = diffusion.apply(mean, noise.change)
        change = _state.minus(change, diffusion.apply(rise, noise.levy_area))
        return change, diffusion.apply(mean, noise.levy_area)

    def _inverse(self, terms: Terms, end: Parts, span: Span) -> Stride:
        """Undoes a step by fixed-point iteration. Run backwards, Ito's would solve another SDE."""
        start = end
        for _ in range(_INVERSE_ITERATIONS):
            change = self.method.step(terms, start, (), span.time, span.size).change
            start = _state.minus(end, change)
        return Stride(_state.times(-1, change))


def without_noise(drift: Any, size: int) -> Terms:
    silence = [None] * size
    return Terms(drift, lambda t, y: {}, lambda scales, sign: silence, silence)


def _after(carry: Carry, step: Stride) -> Carry:
    if carry.lost:
        state, lost = _state.compensated_sum(carry.state, step.change, carry.lost)
    else:
        state, lost = _state.plus(carry.state, (1, step.change)), []
    # A loop's variables must keep their static shapes.
    return tf.nest.map_structure(
        lambda old, new: new if old.shape == new.shape else tf.ensure_shape(new, old.shape),
        carry,
        Carry(state, step.extra, lost),
    )
