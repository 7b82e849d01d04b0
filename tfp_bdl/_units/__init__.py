"""Standardising a model's inputs and outputs, so that it can be sampled on raw data."""

from tfp_bdl._units.outputs import (
    CLASSIFIERS,
    Floors,
    choose_units,
    floors_for,
    real_heads,
    standard_targets,
    with_floors,
)
from tfp_bdl._units.probing import Work, trained_weights, work_of_an_example
from tfp_bdl._units.wrapper import (
    Units,
    network_of,
    units_of,
    weights_in_users_model,
    wrap_in_units,
)
