"""One step of each method for dy = f(t, y) dt + g(t, y) dB.

A step from the far end, with -h and -W, runs backwards along the same path, if the noise is
additive or Stratonovich's: exactly for reversible Heun, and to the method's order for the others.

Milstein's and Heun's methods take g twice, and so gain the term g' g W^2 / 2 of Stratonovich's
calculus. For Ito's, the first kick has W - S in place of W and the second W + S, where S is sqrt(h)
with a random sign (Roberts 2012). That gives g' g (W^2 - h) / 2 without a derivative. The signs are
independent, so the mean is right even where an element's g depends on other elements.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from tfp_bdl._base import checks
from tfp_bdl.sde import _state
from tfp_bdl.sde._brownian import Increment, Path, Span
from tfp_bdl.sde._equation import Equation, Field, Scales, combined
from tfp_bdl.sde._state import Parts, minus, plus, times

# MERGED _methods


SHARK_STAGE = 5 / 6  # The share of a step at which its second drift is taken.


class Terms(NamedTuple):
    """An equation over one step."""

    drift: Field
    diffusion: Callable[[Any, Parts], Scales]  # Empty for additive noise, whose kick is known.
    kick: Callable[[Scales, int], Parts]  # From g and a sign to g (W + sign S).
    area: Parts  # The Levy area H, times an additive g.


class Stride(NamedTuple):
    change: Parts
    extra: Any = ()  # What the method hands to its next step.
    # Only adaptive steps compute these: the embedded estimate of the error, and what the stages
    # miss if the drift switches between the last of them and some later share of the step.
    error: Callable[[], Parts] | None = None
    late_error: Callable[[Any], Parts] | None = None


class Method(NamedTuple):
    step: Callable[[Terms, Parts, Any, Any, Any], Stride]
    additive_order: float  # The strong order.
    calculi: tuple[str, ...]  # In which it converges, if the noise depends on the state.
    start: Callable[[Terms, Any, Parts], Any] = lambda terms, t, y: ()
    needs_area: bool = False
    needs_signs: bool = False  # In Ito's calculus.
    drift_order: int = 2  # Without noise. A method of order 1 has no estimate of its error.
    is_reversible: bool = False


def _euler(terms: Terms, y: Parts, extra: Any, t: Any, h: Any) -> Stride:
    return Stride(plus(times(h, terms.drift(t, y)), (1, terms.kick(terms.diffusion(t, y), 0))))


def _milstein(terms: Terms, y: Parts, extra: Any, t: Any, h: Any) -> Stride:
    first = terms.kick(terms.diffusion(t, y), -1)
    second = terms.kick(terms.diffusion(t, plus(y, (1, first))), 1)
    return Stride(plus(times(h, terms.drift(t, y)), (0.5, first), (0.5, second)))


def _heun(terms: Terms, y: Parts, extra: Any, t: Any, h: Any) -> Stride:
    def stage(t: Any, y: Parts, sign: int) -> Parts:
        return plus(times(h, terms.drift(t, y)), (1, terms.kick(terms.diffusion(t, y), sign)))

    k1 = stage(t, y, -1)
    k2 = stage(t + h, plus(y, (1, k1)), 1)
    return Stride(times(0.5, plus(k1, (1, k2))), error=lambda: times(0.5, minus(k2, k1)))


def _shark(terms: Terms, y: Parts, extra: Any, t: Any, h: Any) -> Stride:
    """Shifted additive-noise Runge-Kutta (Foster, dos Reis & Strange 2023)."""
    w, shifted = terms.kick({}, 0), plus(y, (1, terms.area))
    k1 = terms.drift(t, shifted)

    def stage(share: Any) -> Parts:
        return terms.drift(t + share * h, plus(shifted, (share * h, k1), (share, w)))

    def late_error(share: Any) -> Parts:
        trend = plus(k1, (share / SHARK_STAGE, minus(k2, k1)))
        return times((1 - SHARK_STAGE) * h, minus(stage(share), trend))

    k2 = stage(SHARK_STAGE)
    change = plus(times(0.4 * h, k1), (0.6 * h, k2), (1, w))
    return Stride(change, (), lambda: times(0.6 * h, minus(k2, k1)), late_error)


def _second_state(terms: Terms, t: Any, z: Parts) -> tuple[Parts, Parts, Scales]:
    return z, terms.drift(t, z), terms.diffusion(t, z)


def _reversible_heun(terms: Terms, y: Parts, extra: Any, t: Any, h: Any) -> Stride:
    """Kidger, Foster, Li & Lyons (2021). f and g are taken at z, a second estimate of the state."""
    z, f, g = extra
    next_z = plus(y, (1, minus(y, z)), (h, f), (1, terms.kick(g, 0)))
    _, next_f, next_g = extra = _second_state(terms, t + h, next_z)
    w = terms.kick(combined((0.5, g), (0.5, next_g)), 0)
    change = plus(times(h / 2, f), (h / 2, next_f), (1, w))
    return Stride(change, extra, lambda: times(h / 2, minus(next_f, f)))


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


# MERGED _stepper:
# An equation, a method and a Brownian path, joined into steps.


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


# MERGED _grid:
# The steps of a solve, and which of them end where a state is kept.
#
# A node is a time at which a step starts or ends. A stop is a node whose state is kept, as the last
# always is, and its slot is its position among the stops.


MOST_STEPS = 2**22


class Grid(NamedTuple):
    """Tables with a row per step. Past `num_steps` they hold padding."""

    times: tf.Tensor
    sizes: tf.Tensor
    path_indices: tf.Tensor  # Of each node: its tick in a tree, or else its position.
    slots: tf.Tensor  # The first stop at or after the step's end.
    is_stop: tf.Tensor  # Whether the step ends there.
    num_steps: Any
    has_early_stops: bool  # Whether there may be one before the last node.

    @classmethod
    def of(cls, steps: Span, ends: Any, stops: Any, num_steps: Any) -> Self:
        """`ends` name the node at which each step ends, as `stops` do."""
        xp = _state.library_of(ends, stops)
        slots = xp.minimum(xp.asarray(xp.searchsorted(stops, ends), np.int32), xp.size(stops) - 1)
        path_indices = xp.concatenate([steps.first[:1], steps.last])
        tables = steps.time, steps.size, path_indices, slots, xp.take(stops, slots) == ends
        return cls._make([*map(tf.convert_to_tensor, tables), num_steps, stops.shape[0] != 1])

    def span(self, index: tf.Tensor) -> Span:
        time, size, first = (
            tf.gather(t, index) for t in (self.times, self.sizes, self.path_indices)
        )
        return Span(time, size, first, tf.gather(self.path_indices, index + 1))


class Integration(NamedTuple):
    """A forward pass."""

    saved: Parts  # At the stops.
    ito_sum: tf.Tensor
    carry: Carry
    grid: Grid
    num_rejected_steps: Any
    status: tf.Tensor


def fixed_nodes(start: Any, end: Any, step_size: Any, times: Any, most: int = MOST_STEPS) -> Any:
    """Nodes `step_size` apart, with no sliver at the end, and one more for each time off them.

    A tensor is padded with `end`, and has room for `most` steps if their number is not known.
    """
    if _state.are_known(start, end, step_size):
        if (end - start) / step_size > MOST_STEPS:
            rule = f"large enough for at most {MOST_STEPS} steps"
            raise ValueError(checks.message("step_size", rule, step_size))
        most = math.ceil((end - start) / step_size)
    xp, (start, end, step_size, times) = _state.in_one_library(start, end, step_size, times)
    count, slack = (end - start) / step_size, xp.minimum(_state.rounding(start, end), step_size / 2)
    is_even = (xp.rint(count) >= 1) & (abs(count - xp.rint(count)) * step_size <= 2 * slack)
    count = xp.where(is_even, xp.rint(count), xp.ceil(count))
    spacing = xp.where(is_even, (end - start) / count, step_size)
    # With one node too many, a solve that needs more than `most` steps is seen to.
    positions = xp.arange(most + 2, dtype=np.float64)
    nodes = xp.where(positions < count, start + spacing * positions, end)
    is_off = abs(xp.take(nodes, nearest(nodes, times)) - times) > xp.minimum(slack, step_size / 100)
    return _state.distinct(xp.concatenate([nodes, xp.where(is_off, times, end)]), end)


def nearest(nodes: Any, times: Any) -> Any:
    xp, (nodes, times) = _state.in_one_library(nodes, times)
    return xp.asarray(xp.searchsorted((nodes[1:] + nodes[:-1]) / 2, times), np.int32)


def stops_and_rows(first: Any, last: Any, wanted: Any) -> tuple[Any, Any]:
    """The stops, and where each wanted node lies among the initial state and them."""
    xp = _state.library_of(first, last, wanted)
    first, last, wanted = (xp.asarray(nodes, np.int32) for nodes in (first, last, wanted))
    is_first = wanted == first
    stops = _state.distinct(xp.concatenate([xp.where(is_first, last, wanted), last[None]]), last)
    slots = xp.minimum(xp.searchsorted(stops, wanted), xp.size(stops) - 1)
    return stops, xp.where(is_first, 0, slots + 1)


def length(table: Any) -> Any:
    return table.shape[0] or tf.size(table)


def new_buffers(parts: Parts, size: Any) -> list[tf.TensorArray]:
    """A `TensorArray` of `size` per part. The first entry is filled, which tells XLA its shape."""
    buffers = [
        tf.TensorArray(part.dtype, size, element_shape=part.shape, clear_after_read=False)
        for part in parts
    ]
    return write_parts(buffers, 0, parts)


def write_parts(buffers: list[tf.TensorArray], index: Any, parts: Parts) -> list[tf.TensorArray]:
    return [buffer.write(index, part) for buffer, part in zip(buffers, parts, strict=True)]
