"""The units for a model and its data, and the floors under its learned noise scales."""

from collections.abc import Sequence

import keras

from tfp_bdl._data import Rows
from tfp_bdl._units import outputs
from tfp_bdl._units.inputs import InputUnits
from tfp_bdl._units.outputs import OutputUnits
from tfp_bdl._units.wrapper import Problem, Units
from tfp_bdl.likelihoods import Likelihoods, floor_for, with_floor

# For each likelihood in a flattened nest of them, its `min_scale` or None.
Floors = list[list[float] | None]


def choose_units(
    model: keras.Layer,
    heads: Sequence[outputs.RealHead],
    batches: Sequence[Rows],
    *,
    may_scale: bool,
) -> tuple[Units, list[Problem]]:
    inputs = InputUnits(model, batches, may_scale=may_scale)
    outputs = OutputUnits(model, inputs.example, heads, may_scale=may_scale)
    return Units(inputs.scalings, outputs.scalings), inputs.problems + outputs.problems


def floors_for(likelihood: Likelihoods, heads: Sequence[outputs.RealHead]) -> Floors:
    found = []
    for each in keras.tree.flatten(likelihood):
        served = [(head.y, head.width) for head in heads if head.likelihood is each]
        found.append(floor_for(each, served))
    return found


def with_floors(likelihood: Likelihoods, floors: Floors) -> Likelihoods:
    if not any(floors):
        return likelihood
    pairs = zip(keras.tree.flatten(likelihood), floors, strict=True)
    floored = [with_floor(each, floor) if floor else each for each, floor in pairs]
    return keras.tree.pack_sequence_as(likelihood, floored)
