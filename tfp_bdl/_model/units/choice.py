"""The units for a model and its data, and the floors under its learned noise scales."""

from collections.abc import Sequence

import keras

from tfp_bdl._data.streams import Rows
from tfp_bdl._model.units import targets
from tfp_bdl._model.units.inputs import InputUnits
from tfp_bdl._model.units.outputs import OutputUnits
from tfp_bdl._model.units.problems import Problem
from tfp_bdl._model.units.wrapper import Units
from tfp_bdl.likelihoods import _units
from tfp_bdl.likelihoods._likelihood import Likelihoods

# For each likelihood in a flattened nest of them, its `min_scale` or None.
Floors = list[list[float] | None]


def choose(
    model: keras.Layer,
    heads: Sequence[targets.RealHead],
    batches: Sequence[Rows],
    *,
    may_scale: bool,
) -> tuple[Units, list[Problem]]:
    inputs = InputUnits(model, batches, may_scale=may_scale)
    outputs = OutputUnits(model, inputs.example, heads, may_scale=may_scale)
    return Units(inputs.scalings, outputs.scalings), inputs.problems + outputs.problems


def floors_for(likelihood: Likelihoods, heads: Sequence[targets.RealHead]) -> Floors:
    found = []
    for each in keras.tree.flatten(likelihood):
        served = [(head.y, head.width) for head in heads if head.likelihood is each]
        found.append(_units.floor_for(each, served))
    return found


def with_floors(likelihood: Likelihoods, floors: Floors) -> Likelihoods:
    if not any(floors):
        return likelihood
    pairs = zip(keras.tree.flatten(likelihood), floors, strict=True)
    floored = [_units.with_floor(each, floor) if floor else each for each, floor in pairs]
    return keras.tree.pack_sequence_as(likelihood, floored)
