"""How to solve: the choices of `solve` and of the SDE-BNN layer, checked once."""

import dataclasses
import math
from typing import Any, Self

from tfp_bdl._base import checks
from tfp_bdl.sde import _methods, _state
from tfp_bdl.sde._equation import Diffusion
from tfp_bdl.sde._state import Times

_GRADIENTS = ("backprop", "adjoint", "reversible")
_TOLERANCE = 1e-3
_MAX_STEPS = 4096
# Noise that depends on the state has methods of lower order.
_MAX_STEPS_OF_LOW_ORDER = 16_384


@dataclasses.dataclass(frozen=True)
class Options:
    """Checked settings.

    `is_guarded` adds what an accurate solution needs: a longest step, sums that lose nothing to
    rounding, and a test of stability. A layer goes without, since it has learned its steps.
    """

    method: str
    gradient: str
    step_size: Any  # None for adaptive steps.
    rtol: float
    atol: float
    max_steps: int | None
    max_step_size: Any
    is_additive: bool
    is_guarded: bool

    @classmethod
    def checked(
        cls,
        method: Any,
        gradient: Any,
        *,
        step_size: Any = None,
        rtol: Any = None,
        atol: Any = None,
        max_steps: Any = None,
        max_step_size: Any = None,
        diffusion: Diffusion | None = None,
        is_guarded: bool = True,
    ) -> Self:
        """Without a `diffusion`, the noise is additive."""
        gradient = checks.one_of("gradient", gradient, _GRADIENTS)
        if step_size is not None:
            if any(setting is not None for setting in (rtol, atol, max_step_size)):
                rule = "None if `rtol`, `atol` or `max_step_size` is given"
                raise ValueError(checks.message("step_size", rule, step_size))
            step_size = _state.scalar("step_size", step_size, checks.positive)
        if max_step_size is not None:
            max_step_size = checks.positive("max_step_size", _state.read(max_step_size))
        is_additive = diffusion is None or diffusion.is_additive
        method = _check_method(method, gradient, is_additive, is_adaptive=step_size is None)
        if diffusion is not None and not is_additive:
            _check_soundness(method, diffusion)
        return cls(
            method=method,
            gradient=gradient,
            step_size=step_size,
            rtol=checks.non_negative("rtol", _first_given(rtol, atol, _TOLERANCE)),
            atol=checks.positive("atol", _first_given(atol, rtol, _TOLERANCE)),
            max_steps=_check_max_steps(max_steps),
            max_step_size=max_step_size,
            is_additive=is_additive,
            is_guarded=is_guarded,
        )

    def knows_length(self, times: Times) -> bool:
        """Whether a trace can tell about how many steps there will be."""
        is_fixed = self.step_size is not None
        return is_fixed and _state.are_known(times.start, times.end, self.step_size)

    def step_limit(self, times: Times) -> int:
        if self.max_steps is not None:
            return self.max_steps
        if self.knows_length(times):
            return 2 * _methods.MOST_STEPS
        return _MAX_STEPS if self.is_additive else _MAX_STEPS_OF_LOW_ORDER

    def longest_step(self, times: Times) -> Any:
        """No estimate sees a pulse that lies between its stages, so steps must be bounded.

        The default shrinks with the tolerance, as it must for a solve to converge, but leaves
        nearly all of `max_steps` to the error estimate.
        """
        if self.max_step_size is not None:
            return self.max_step_size
        fewest = min(math.sqrt(10 / (self.rtol or self.atol)), self.step_limit(times) / 16)
        return (times.end - times.start) / fewest if self.is_guarded and fewest > 1 else math.inf


def _first_given(*values: Any) -> Any:
    return next(value for value in values if value is not None)


def _check_method(method: Any, gradient: str, is_additive: bool, is_adaptive: bool) -> str:
    if method is None and gradient == "reversible":
        return "reversible_heun"
    if method is None:
        return "shark" if is_additive else "heun"
    method = checks.one_of("method", method, _methods.BY_NAME)
    if gradient == "reversible" and not _methods.BY_NAME[method].is_reversible:
        rule = "'reversible_heun' for gradient='reversible'"
        raise ValueError(checks.message("method", rule, method))
    if is_adaptive and method == "euler":
        rule = "other than Euler's for adaptive steps, which need an error estimate"
        raise ValueError(checks.message("method", rule, method))
    return method


def _check_soundness(method: str, diffusion: Diffusion) -> None:
    """Each method converges to the solution of one calculus, and silently so in the other."""
    calculus = "ito" if diffusion.is_ito else "stratonovich"
    sound = [name for name, each in _methods.BY_NAME.items() if calculus in each.calculi]
    if diffusion.is_general:  # Without the Levy areas between motions it would not have its order.
        sound.remove("milstein")
    if method in sound:
        return
    noise = "general" if diffusion.is_general else "diagonal"
    rule = f"one of {sound} for {noise} noise that depends on the state, and {calculus=}"
    if _methods.BY_NAME[method].is_reversible:
        rule += ". gradient='reversible' needs Stratonovich's calculus; 'adjoint' takes either"
    raise ValueError(checks.message("method", rule, method))


def _check_max_steps(max_steps: Any) -> int | None:
    max_steps = checks.optional_integer("max_steps", max_steps)
    if max_steps is not None and max_steps > _methods.MOST_STEPS:
        raise ValueError(checks.message("max_steps", f"at most {_methods.MOST_STEPS}", max_steps))
    return max_steps
