"""Which of a model's outputs to shift and scale into the units of their targets.

That is decided last, on inputs that are standardised already, so `choose_units` starts here.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np

from tfp_bdl import likelihoods
from tfp_bdl._base import Nest
from tfp_bdl._data import Rows, Scaling, arrays, centre_and_spread, streams
from tfp_bdl._keras import keras_internals
from tfp_bdl._model import head_names, head_targets, head_weights, per_head
from tfp_bdl._units import probing
from tfp_bdl._units.inputs import (
    LARGEST,
    SMALLEST,
    InputUnits,
    Problem,
    is_too_fine,
    too_far,
    too_fine,
)
from tfp_bdl._units.wrapper import Units
from tfp_bdl.likelihoods import (
    HeadLayout,
    Likelihoods,
    Prediction,
    floor_for,
    head_layout,
    with_floor,
)

# For each likelihood in a flattened nest of them, its `min_scale` or None.
Floors: TypeAlias = list[list[float] | None]

_MOST_MASKED_EXAMPLES = 2048  # Finding their masks takes a pass of the model.
CLASSIFIERS = likelihoods.Categorical | likelihoods.Bernoulli | likelihoods.Ordinal
_UNKNOWN_LIKELIHOOD = "Only a built-in likelihood says how its outputs follow the targets' units."
_UNSUITED_LAYER = (
    "The model's outputs cannot be scaled: they are bounded, or start far from zero, or the model "
    "scales them itself."
)
_FIXED_PART = "The model's outputs cannot be scaled, since it adds something to its last layer's."
_OTHER_UNITS = "The model's weights are kept as they were given, and its outputs are far smaller."


class RealHead(NamedTuple):
    """An output that has a likelihood, and its targets, which are NaN where they are not read."""

    position: int
    name: str
    likelihood: likelihoods.Likelihood
    y: np.ndarray
    width: int


def real_heads(
    model: keras.Layer, likelihood: Likelihoods, batches: Sequence[Rows]
) -> list[RealHead]:
    """The heads whose targets may have units, which a classifier's have not."""
    given = [each for each in keras.tree.flatten(likelihood) if each is not None]
    if batches[0].y is None or all(isinstance(each, CLASSIFIERS) for each in given):
        return []
    outputs = probing.outputs(model, probing.example_of(batches[0]))
    names, flat = head_names(model, outputs), keras.tree.flatten(outputs)
    if is_masked := any(keras_internals.mask_of(head) is not None for head in flat):
        batches = batches[: math.ceil(_MOST_MASKED_EXAMPLES / streams.excerpt_length(batches[0]))]
    read = [_targets_of(model, rows, names, is_masked=is_masked) for rows in batches]
    return [
        RealHead(
            index, names[index], each, _joined([y[index] for y in read]), flat[index].shape[-1]
        )
        for index, each in enumerate(per_head(likelihood, names))
        if each is not None and not isinstance(each, CLASSIFIERS) and len(flat[index].shape) > 1
    ]


def choose_units(
    model: keras.Layer, heads: Sequence[RealHead], batches: Sequence[Rows], *, may_scale: bool
) -> tuple[Units, list[Problem]]:
    """The units of the inputs and of `heads`, and the data that stays far from unit scale."""
    inputs = InputUnits(model, batches, may_scale=may_scale)
    outputs = _OutputUnits(model, inputs, heads, may_scale=may_scale)
    return Units(inputs.scalings, outputs.scalings), inputs.problems + outputs.problems


def standard_targets(layout: HeadLayout | None, width: int) -> dict[str, dict[str, Any]]:
    """The `Units.outputs` that standardise the targets of one linear head, whatever their size."""
    if layout is None:
        return {}
    shift, scale = np.transpose([centre_and_spread(column) for column in layout.targets.T])
    if layout.is_log_count:
        scale = np.ones_like(scale)
    if is_too_fine(shift, scale).any():
        problem = too_fine("The targets")
        raise ValueError(f"{problem.text} {problem.cure}")
    return {"0": _for_outputs(Scaling(*map(layout.by_location, (shift, scale))), layout, width)}


def floors_for(likelihood: Likelihoods, heads: Sequence[RealHead]) -> Floors:
    """Lower bounds for learned noise scales, which tied targets would drive to zero."""
    found = []
    for each in keras.tree.flatten(likelihood):
        served = [(head.y, head.width) for head in heads if head.likelihood is each]
        found.append(floor_for(each, served) if served else None)
    return found


def with_floors(likelihood: Likelihoods, floors: Floors) -> Likelihoods:
    if not any(floors):
        return likelihood
    pairs = zip(keras.tree.flatten(likelihood), floors, strict=True)
    floored = [with_floor(each, floor) if floor else each for each, floor in pairs]
    return keras.tree.pack_sequence_as(likelihood, floored)


class _LastLayer(NamedTuple):
    """The last layer that makes some of a head's locations, and how far they follow it."""

    layer: keras.Layer
    columns: np.ndarray
    gains: np.ndarray  # Upwards and downwards, for each row and location.
    outputs: tuple[np.ndarray, np.ndarray]


class _OutputUnits:
    """Chooses the units of the heads, from how each follows a change in its last layer.

    Attributes:
        scalings: For `Units.outputs`.
        problems: The targets that stay far from unit scale.
    """

    def __init__(
        self, model: keras.Layer, inputs: InputUnits, heads: Sequence[RealHead], *, may_scale: bool
    ) -> None:
        self._model, self._may_scale = model, may_scale
        self._x = inputs.first_rows() if heads else None
        self.scalings: dict[str, dict[str, Any]] = {}
        self.problems: list[Problem] = []
        for head in heads:
            layout = head_layout(head.likelihood, head.y, head.width)
            if layout is None:
                self._check_reach(head)
            elif (found := layout.scaling()).changes.any():
                self._add(head, layout, found)

    def _add(self, head: RealHead, layout: HeadLayout, found: Scaling) -> None:
        """`found` is the scaling that the targets call for."""
        start, count = self._outputs_of(head), len(found.scale)
        last_layers = list(_last_layers(self._model, self._x, head.position, start, count))
        gains, has_bias = np.zeros((2, start[..., 0].size, count)), np.zeros(count, bool)
        for last in last_layers:
            gains[..., last.columns] = last.gains[..., last.columns]
            has_bias[last.columns] = probing.has_bias(last.layer)
        up, down = np.median(gains, axis=1)
        is_linear = np.isclose(gains, 1, 0.05).all(axis=(0, 1))
        is_rectified = (up > 0.5) & (up < 1.05) & (down < 0.5)  # It must stay positive.
        # An input, such as a quantity or a mask, multiplies the last layer.
        is_product = np.isclose(gains[0], gains[1], 0.05).all(axis=0)
        is_product &= (np.ptp(gains[0], axis=0) > 0.05) & (np.abs(gains[0]).max(axis=0) < LARGEST)
        may_shift = is_linear & has_bias

        # What the weights do not control, such as a baseline or noise, must keep its size.
        fixed = self._outputs_of(head, zeroed=self._model.trainable_weights)
        fixed = fixed[..., :count].reshape(-1, count)
        has_fixed_part = np.ptp(fixed, axis=0) > 1e-6 * np.abs(fixed).max(axis=0)
        has_fixed_part |= ~(may_shift | is_rectified) & (is_linear | is_product) & fixed.any(axis=0)
        offset = np.nan_to_num(fixed.mean(axis=0))
        if layout.is_log_count:
            can_scale, has_fixed_part = may_shift, np.zeros(count, bool)
        else:
            can_scale = (is_linear | is_rectified | is_product) & ~has_fixed_part

        starts_near_zero = np.abs(start).max() < 10 * LARGEST
        is_scaled = (
            found.changes & can_scale & (self._may_rescale(last_layers) and starts_near_zero)
        )
        if is_scaled.any():
            shift, scale = found.only(is_scaled, may_shift)
            if is_too_fine(shift, scale).any():
                self.problems.append(too_fine(_subject(head)))
            shift = shift - np.where(is_scaled & may_shift, scale * offset, 0)
            scaled = Scaling(shift, scale)
            self.scalings[str(head.position)] = _for_outputs(scaled, layout, head.width)
        if has_fixed_part.any():
            targets = layout.by_location(layout.targets)
            self._check_residuals(head, targets, fixed, has_fixed_part, last_layers)

        # An output with a gain of its own, as from a `Rescaling`, has been scaled by the user.
        sizes = np.hypot(found.shift, found.scale) / np.clip(np.maximum(up, down), 1e-6, None)
        is_far = ((sizes > LARGEST) | (can_scale & (sizes < SMALLEST))) & ~has_fixed_part
        if not (last_layers and (stays_far := found.changes & is_far & ~is_scaled).any()):
            return
        falls_short = LARGEST * np.abs(start[..., :count]).max() < sizes[stays_far].max()
        if self._may_scale and falls_short and not self._may_rescale(last_layers):
            self.problems.append(too_far(_subject(head), _size_of(head), _OTHER_UNITS, False))
        else:
            self._report(head, _UNSUITED_LAYER, last_layers)

    def _check_residuals(
        self,
        head: RealHead,
        targets: np.ndarray,
        fixed: np.ndarray,
        columns: np.ndarray,
        last_layers: list[_LastLayer],
    ) -> None:
        """The weights must fit what is left of the targets after the outputs' fixed part."""
        rest = np.ma.masked_invalid(targets[: len(fixed)] - fixed[: len(targets)])
        sizes = np.sqrt(np.mean(rest**2, axis=0)).filled(1.0)
        for last in last_layers:
            gains = np.abs(last.gains).max(axis=(0, 1))
            far = sizes[columns & last.columns] / gains[columns & last.columns]
            if (far := far[(far > LARGEST) | ((far > 0) & (far < SMALLEST))]).size:
                subject = f"{_subject(head)}, less the part that no weight controls,"
                self.problems.append(
                    too_far(subject, far.max(), _FIXED_PART, not self._may_rescale(last_layers))
                )

    def _check_reach(self, head: RealHead) -> None:
        """Whether large outputs of the last layer give predictions of the targets' size."""
        if (size := _size_of(head)) <= LARGEST:
            return
        last_layers = list(
            _last_layers(self._model, self._x, head.position, self._outputs_of(head), 1)
        )
        outputs = [each[np.newaxis] for last in last_layers for each in last.outputs]
        try:
            means = [Prediction(each, head.likelihood).mean() for each in outputs]
        except (ValueError, NotImplementedError):  # It has no mean there, so nothing can be said.
            return
        if means and np.abs(means).max() < size / 2:
            self._report(head, _UNKNOWN_LIKELIHOOD, last_layers)

    def _outputs_of(self, head: RealHead, zeroed: Sequence[keras.Variable] = ()) -> np.ndarray:
        return probing.heads(self._model, self._x, zeroed=zeroed)[head.position]

    def _may_rescale(self, last_layers: list[_LastLayer]) -> bool:
        return self._may_scale and all(probing.is_untrained(last.layer) for last in last_layers)

    def _report(self, head: RealHead, obstacle: str, last_layers: list[_LastLayer]) -> None:
        is_by_choice = not self._may_rescale(last_layers)
        self.problems.append(too_far(_subject(head), _size_of(head), obstacle, is_by_choice))


def _subject(head: RealHead) -> str:
    return "The targets" if head.name == "output" else f"The targets of {head.name!r}"


def _size_of(head: RealHead) -> float:
    known = head.y[np.isfinite(head.y)]
    return float(np.sqrt(np.mean(known**2))) if known.size else 0.0


def _last_layers(
    model: keras.Layer, x: Nest, position: int, start: np.ndarray, count: int
) -> Iterator[_LastLayer]:
    is_unexplained = np.ones(count, bool)
    for layer, raised, lowered in probing.responses(model, x):
        moves = np.stack([raised[position] - start, start - lowered[position]])[..., :count]
        gains = moves.reshape(2, -1, count) / probing.NUDGE
        if (columns := is_unexplained & (np.abs(gains) > 0).any(axis=(0, 1))).any():
            yield _LastLayer(layer, columns, gains, (raised[position], lowered[position]))
        if not (is_unexplained := is_unexplained & ~columns).any():
            return


def _for_outputs(found: Scaling, layout: HeadLayout, width: int) -> dict[str, Any]:
    count, used = len(found.scale), len(found.scale) + len(layout.spreads)
    shift, scale, is_softplus = np.zeros(width), np.ones(width), np.zeros(width, bool)
    shift[:count], scale[:used] = found.shift, [*found.scale, *found.scale[layout.spreads]]
    is_softplus[count : count + layout.num_softplus] = True
    is_softplus &= scale != 1
    return Scaling(shift, scale).as_json() | {"is_softplus": is_softplus.tolist()}


def _targets_of(
    model: keras.Layer, rows: Rows, names: list[str], *, is_masked: bool
) -> list[np.ndarray]:
    targets = head_targets(rows.y, names, [False] * len(names))
    masks = [None] * len(names)
    if is_masked:
        heads = keras.tree.flatten(probing.outputs(model, rows.x))
        masks = list(map(keras_internals.mask_of, heads))
    found = []
    for y, *weights in zip(targets, head_weights(rows.sample_weight, names), masks, strict=True):
        y = np.array(np.nan if y is None else y, np.float64)
        for each in (np.asarray(each) for each in weights if each is not None and y.ndim):
            y = np.ma.filled(arrays.without_missing(y, each), np.nan)
        found.append(y)
    return found


def _joined(parts: list[np.ndarray]) -> np.ndarray:
    """Batches of sequences can differ in length, so the steps become rows."""
    if len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate(parts)
    return np.concatenate([part.reshape(-1, *part.shape[2:]) for part in parts])
