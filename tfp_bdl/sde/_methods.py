"""One step of each method for dy = f(t, y) dt + g(t, y) dB.

A step from the far end, with -h and -W, runs backwards along the same path, if the noise is
additive or Stratonovich's: exactly for reversible Heun, and to the method's order for the others.

Milstein's and Heun's methods take g twice, and so gain the term g' g W^2 / 2 of Stratonovich's
calculus. For Ito's, the first kick has W - S in place of W and the second W + S, where S is sqrt(h)
with a random sign (Roberts 2012). That gives g' g (W^2 - h) / 2 without a derivative. The signs are
independent, so the mean is right even where an element's g depends on other elements.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tfp_bdl.sde._diffusion import Scales, combined
from tfp_bdl.sde._equation import Field
from tfp_bdl.sde._state import Parts, minus, plus, times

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
