"""The user's drift and diffusion, checked, as functions of flat states."""

import copy
import functools
import inspect
import numbers
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import keras

from tfp_bdl._backend import ops
from tfp_bdl._base import Nest, Tensor, checks
from tfp_bdl.sde import _state
from tfp_bdl.sde._backend import primitives
from tfp_bdl.sde._state import Parts, Structure

# A factor or a matrix, a nest with one per part, or a function to either from t or (t, state).
DiffusionLike: TypeAlias = Nest | Callable[..., Nest]
# The diffusion's value for each part of the state that has noise, by the part's position.
Scales = dict[int, Tensor]
# From a scalar time and a state to a nest like the state.
DriftFn: TypeAlias = Callable[[Tensor, Nest], Nest]
# The same, on flat states.
Field: TypeAlias = Callable[[Any, Parts], Parts]

_NOISES = ("additive", "diagonal", "general")
_CALCULI = ("ito", "stratonovich")


class Equation:
    """dy = drift dt + diffusion dB.

    `totals` are further parts of the state, after the user's: integrals along the path, such as a
    KL, on which nothing depends.

    `integrands(t, parts)`, if given, returns a tensor or None for each part. The solver sums its
    product with dB, always at a step's start: any other point would bias an Ito integral.
    """

    def __init__(
        self,
        drift: Field,
        diffusion: "Diffusion",
        initial: Parts,
        *,
        totals: Parts | None = None,
        integrands: Field | None = None,
    ) -> None:
        self.drift, self.diffusion, self._integrands = drift, diffusion, integrands
        self.initial, self.dtype = [*initial, *(totals or [])], ops.dtype_of(initial[0])
        self._size = len(initial)

    def without_totals(self, parts: Parts) -> Parts:
        return parts[: self._size]

    def scales(self, t: Any, parts: Parts) -> Any:
        return self.diffusion.at(t, self.without_totals(parts))

    def ito_term(self, t: Tensor, parts: Parts, changes: Parts) -> Tensor:
        total = ops.zeros([], self.dtype)
        if self._integrands is not None:
            for integrand, change in zip(self._integrands(t, parts), changes, strict=True):
                total += 0 if integrand is None else ops.sum(integrand * change)
        return total

    def traced(self) -> "TracedEquation":
        """Traces the functions now, since what they close over can change before a gradient."""
        time, integrands = ops.zeros([], self.dtype), self._integrands
        calls = [(self.drift, self.initial), (self.diffusion.at, self.without_totals(self.initial))]
        calls += [] if integrands is None else [(integrands, self.initial)]
        parameters, constants, bind = primitives.hoist_captures(
            [(function, (time, parts)) for function, parts in calls]
        )

        def rebuild(initial: Parts, parameters: Parts, constants: Parts) -> Equation:
            diffusion = copy.copy(self.diffusion)
            drift, diffusion.at, *integrands = bind(parameters, constants)
            return Equation(
                drift,
                diffusion,
                self.without_totals(initial),
                totals=initial[self._size :],
                integrands=next(iter(integrands), None),
            )

        return TracedEquation(parameters, constants, rebuild)


class TracedEquation(NamedTuple):
    """An equation as a pure function of its initial state and of the tensors that it reads."""

    parameters: Parts  # The real ones.
    constants: Parts
    rebuild: Callable[[Parts, Parts, Parts], Equation]


class Diffusion:
    """The user's diffusion, and how it turns Brownian increments into changes of the state.

    Attributes:
        at: A function from `(t, parts)` to the diffusion's scales.
        is_general: Whether the scales are matrices, which all multiply one Brownian motion.
        is_additive: Whether the scales are independent of the state, whatever `noise` says. The two
            calculi then agree, and every method converges.
    """

    def __init__(
        self, given: Any, structure: Structure, noise: str = "additive", calculus: str = "ito"
    ) -> None:
        self.is_general = checks.one_of("noise", noise, _NOISES) == "general"
        self.is_ito = checks.one_of("calculus", calculus, _CALCULI) == "ito"
        self.is_constant = not callable(given)
        self.is_additive = self.is_constant or not _reads_state(given, noise)
        self._structure = structure
        self.at: Callable[[Any, Parts], Scales]
        if self.is_constant:
            constant = self._checked(given)
            self.at = lambda t, parts: constant
        elif self.is_additive:
            self.at = lambda t, parts: self._checked(given(t))
        else:
            self.at = lambda t, parts: self._checked(given(t, structure.pack(parts)))

    def motion(self, position: int, part: Tensor, scale: Tensor) -> tuple[int, Tensor]:
        """Which stream of the path drives a part, and a tensor of that stream's shape."""
        if not self.is_general:
            return position, part
        width = ops.shape(scale)[-1]
        return 0, ops.zeros_like(part[..., :1]) + ops.zeros([width], part.dtype)

    def apply(self, scales: Scales, draws: Parts) -> Parts:
        product = _matrix_times if self.is_general else operator.mul
        return [
            None if draw is None or position not in scales else product(scales[position], draw)
            for position, draw in enumerate(draws)
        ]

    def stddevs(self, scales: Scales, parts: Parts) -> Parts:
        """The standard deviation that each element of the state gains in unit time."""
        sizes = {i: _state.row_lengths(g) if self.is_general else g for i, g in scales.items()}
        return [
            sizes.get(position, 0) + ops.zeros_like(part) for position, part in enumerate(parts)
        ]

    def _checked(self, value: Any) -> Scales:
        parts = self._structure.initial
        if self._structure.is_nested and keras.tree.is_nested(value):
            values = self._structure.flatten("diffusion", value)
        else:
            values = [value] * len(parts)
        scales = {
            position: _state.as_type(scale, self._structure.dtype)
            for position, scale in enumerate(values)
            if not _is_zero(scale)
        }
        for position, scale in scales.items():
            (_check_matrix if self.is_general else _check_factor)(scale, parts[position])
        if self.is_general:
            _check_one_motion([(*parts[i].shape[:-1], g.shape[-1]) for i, g in scales.items()])
        return scales


def checked_drift(name: str, function: DriftFn, structure: Structure) -> Field:
    if not callable(function):
        raise TypeError(checks.message(name, "a function of (t, state)", function))
    call = f"{name}(t, state)"

    def drift(t: Any, parts: Parts) -> Parts:
        rates = structure.flatten(call, function(t, structure.pack(parts)))
        return list(map(functools.partial(_like, call), parts, rates))

    return drift


def combined(*terms: tuple[Any, Scales]) -> Scales:
    """The sum of each `factor * scales`."""
    positions = sorted({position for _, scales in terms for position in scales})
    return {
        i: sum(factor * scales[i] for factor, scales in terms if i in scales) for i in positions
    }


def _like(name: str, part: Tensor, rate: Any) -> Tensor:
    rate = _state.as_type(rate, part.dtype)
    if ops.static_shape(rate) == () != ops.static_shape(part):
        rate = rate + ops.zeros_like(part)
    if not checks.can_be_equal(ops.static_shape(rate), ops.static_shape(part)):
        raise ValueError(checks.message(name, f"of the state's shape, {part.shape}", rate.shape))
    return rate if rate.shape == part.shape else ops.ensure_shape(rate, part.shape)


def _matrix_times(matrix: Tensor, draws: Tensor) -> Tensor:
    if matrix.ndim == 2:
        return ops.tensordot(draws, matrix, [[-1], [-1]])
    return ops.sum(matrix * draws[..., None, :], -1)


def _reads_state(function: Callable[..., Any], noise: str) -> bool:
    signature = inspect.signature(function)
    of_time, of_state = (_accepts(signature, count) for count in (1, 2))
    if noise == "additive":
        if of_time:
            return False
        rule = (
            "constant or a function of time alone, since the noise is additive. For a function of "
            "(t, state), set `noise` to 'diagonal' or 'general'"
        )
    else:
        is_variadic = any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values())
        if noise == "diagonal" and not of_state and of_time:
            rule = (
                "a function of (t, state) for diagonal noise, since a single argument would be the "
                "time. For a function of time alone, leave `noise` at 'additive'"
            )
            raise TypeError(checks.message("diffusion", rule, function))
        if of_time != of_state or (of_state and is_variadic):
            return of_state
        rule = "a function of (t, state) or of t alone, with no default for a second argument"
    raise TypeError(checks.message("diffusion", rule, function))


def _accepts(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*[0.0] * count)
    except TypeError:
        return False
    return True


def _is_zero(scale: Any) -> bool:
    is_number = isinstance(scale, numbers.Number)
    return scale is None or (is_number and checks.number("diffusion", scale) == 0)


def _check_factor(scale: Tensor, part: Tensor) -> None:
    if not checks.broadcasts_to(scale.shape, part.shape):
        rule = (
            f"a factor for each element, which broadcasts to the state's shape, {part.shape}; a "
            "matrix needs noise='general'"
        )
        raise ValueError(checks.message("diffusion", rule, scale.shape))


def _check_matrix(scale: Tensor, part: Tensor) -> None:
    has_rows = part.ndim >= 1 and scale.ndim >= 2
    has_rows = has_rows and checks.can_be_equal(scale.shape[-2:-1], part.shape[-1:])
    if not has_rows or not checks.broadcasts_to(scale.shape[:-1], part.shape):
        rule = f"a matrix [..., d, m] for noise='general', where the state [..., d] is {part.shape}"
        raise ValueError(checks.message("diffusion", rule, scale.shape))


def _check_one_motion(shapes: list[tuple[Any, ...]]) -> None:
    if not all(checks.can_be_equal(shape, shapes[0]) for shape in shapes):
        rule = "matrices with the same batch axes and columns, since the parts share their noise"
        raise ValueError(checks.message("diffusion", rule, shapes))
