"""Which of a model's outputs to shift and scale into the units of their targets."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from tfp_bdl._base.types import Nest
from tfp_bdl._data import scaling
from tfp_bdl._model.units import probing
from tfp_bdl._model.units.problems import LARGEST, SMALLEST, Problem, too_far
from tfp_bdl._model.units.targets import RealHead
from tfp_bdl.likelihoods import _units
from tfp_bdl.likelihoods._prediction import Prediction

_UNKNOWN_LIKELIHOOD = "Only a built-in likelihood says how its outputs follow the targets' units."
_UNSUITED_LAYER = "The model's last layer cannot be scaled: it is bounded, or starts far from zero."
_OTHER_UNITS = "The model's weights are kept as they were given, and its outputs are far smaller."


class _End(NamedTuple):
    """The last layer that makes some of a head's locations, and how far they follow it."""

    layer: keras.Layer
    columns: np.ndarray
    gains: np.ndarray  # Upwards and downwards, for each location.
    outputs: tuple[np.ndarray, np.ndarray]


class OutputUnits:
    """`x` is an example as the network gets it.

    Attributes:
        scalings: For `Units.outputs`.
    """

    def __init__(
        self, model: keras.Layer, x: Nest, heads: Sequence[RealHead], *, may_scale: bool
    ) -> None:
        self._model, self._x, self._may_scale = model, x, may_scale
        self.scalings: dict[str, dict[str, Any]] = {}
        self.problems: list[Problem] = []
        for head in heads:
            layout = _units.layout(head.likelihood, head.y, head.width)
            if layout is None:
                self._check_reach(head)
            elif (found := layout.scaling()).changes.any():
                self._add(head, layout, found)

    def _add(self, head: RealHead, layout: _units.HeadLayout, found: scaling.Scaling) -> None:
        start, count = self._start_of(head), len(found.scale)
        ends = list(_last_layers(self._model, self._x, head.position, start, count))
        up, down, has_bias = np.zeros((3, count))
        for end in ends:
            up[end.columns], down[end.columns] = end.gains[:, end.columns]
            has_bias[end.columns] = probing.has_bias(end.layer)
        is_linear = np.isclose(up, 1, 0.05) & np.isclose(down, 1, 0.05)
        is_rectified = (up > 0.5) & (up < 1.05) & (down < 0.5)  # It must stay positive.
        may_shift = is_linear & (has_bias > 0)
        can_scale = may_shift if layout.is_log_count else is_linear | is_rectified
        starts_near_zero = np.abs(start).max() < 10 * LARGEST
        is_scaled = found.changes & can_scale & (self._are_ours(ends) and starts_near_zero)
        if is_scaled.any():
            scaled = found.only(is_scaled, may_shift)
            self.scalings[str(head.position)] = _for_outputs(scaled, layout, head.width)
        # An output with a gain of its own, as from a `Rescaling`, has been scaled by the user.
        sizes = np.hypot(found.shift, found.scale) / np.clip(np.maximum(up, down), 1e-6, None)
        is_far = (sizes > LARGEST) | (can_scale & (sizes < SMALLEST))
        if not (ends and (is_stuck := found.changes & is_far & ~is_scaled).any()):
            return
        falls_short = LARGEST * np.abs(start[..., :count]).max() < sizes[is_stuck].max()
        if self._may_scale and falls_short and not self._are_ours(ends):
            self.problems.append(too_far(_subject(head), _size_of(head), _OTHER_UNITS, False))
        else:
            self._report(head, _UNSUITED_LAYER, ends)

    def _check_reach(self, head: RealHead) -> None:
        """Whether large outputs of the last layer give predictions of the targets' size."""
        if (size := _size_of(head)) <= LARGEST:
            return
        ends = list(_last_layers(self._model, self._x, head.position, self._start_of(head), 1))
        outputs = [each[np.newaxis] for end in ends for each in end.outputs]
        try:
            means = [Prediction(each, head.likelihood).mean() for each in outputs]
        except (ValueError, NotImplementedError):  # It has no mean there, so nothing can be said.
            return
        if means and np.abs(means).max() < size / 2:
            self._report(head, _UNKNOWN_LIKELIHOOD, ends)

    def _start_of(self, head: RealHead) -> np.ndarray:
        return np.asarray(probing.outputs(self._model, self._x)[head.position]).astype(np.float64)

    def _are_ours(self, ends: list[_End]) -> bool:
        return self._may_scale and all(probing.is_untrained(end.layer) for end in ends)

    def _report(self, head: RealHead, obstacle: str, ends: list[_End]) -> None:
        is_by_choice = not self._are_ours(ends)
        self.problems.append(too_far(_subject(head), _size_of(head), obstacle, is_by_choice))


def _subject(head: RealHead) -> str:
    return "The targets" + f" of {head.name!r}" * (head.name != "output")


def _size_of(head: RealHead) -> float:
    known = head.y[np.isfinite(head.y)]
    return float(np.sqrt(np.mean(known**2))) if known.size else 0.0


def _last_layers(
    model: keras.Layer, x: Nest, position: int, start: np.ndarray, count: int
) -> Iterator[_End]:
    is_open = np.ones(count, bool)
    for layer, raised, lowered in probing.responses(model, x):
        moves = np.stack([raised[position] - start, start - lowered[position]])[..., :count]
        gains = np.median(moves.reshape(2, -1, count), axis=1) / probing.NUDGE
        if (columns := is_open & (gains != 0).any(axis=0)).any():
            yield _End(layer, columns, gains, (raised[position], lowered[position]))
        if not (is_open := is_open & ~columns).any():
            return


def _for_outputs(found: scaling.Scaling, layout: _units.HeadLayout, width: int) -> dict[str, Any]:
    count, used = len(found.scale), len(found.scale) + len(layout.spreads)
    shift, scale, is_softplus = np.zeros(width), np.ones(width), np.zeros(width, bool)
    shift[:count], scale[:used] = found.shift, [*found.scale, *found.scale[layout.spreads]]
    is_softplus[count : count + layout.num_softplus] = True
    is_softplus &= scale != 1
    return scaling.Scaling(shift, scale).as_json() | {"is_softplus": is_softplus.tolist()}
