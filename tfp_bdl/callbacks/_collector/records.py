"""What the collector notes of a sampler: in the logs, and with each draw for the diagnostics."""

import math
from typing import Any

import keras

from tfp_bdl.optimizers._sampling import Report
from tfp_bdl.posterior._sources.source import Record
from tfp_bdl.posterior._store import architecture
from tfp_bdl.priors import Prior


def of_draw(
    step: int,
    cycle: int | None,
    report: Report,
    examples: tuple[int, int] | None,
    *,
    is_weighted: bool,
) -> Record:
    """`examples` bounds the size of the data that `fit` was given."""
    kinetic = [each for each in report.kinetic if each.size and math.isfinite(each.total)]
    return Record(
        step,
        cycle,
        report.step_size,
        report.temperature,
        report.num_data,
        examples,
        kinetic or None,
        report.seed,
        is_weighted,
    )


def kinetic_logs(report: Report) -> dict[str, float]:
    if not (size := sum(each.size for each in report.kinetic)):
        return {}
    return {"kinetic_temperature": sum(each.total for each in report.kinetic) / size}


def priors_of(
    model: keras.Model, pairs: list[tuple[keras.Variable, Prior | None]] | None
) -> list[Any] | None:
    """For each sampled weight, its position and its prior's config; None if they are not known."""
    if pairs is None:
        return None
    position_of = {id(variable): position for position, variable in enumerate(model.weights)}
    entries = []
    for variable, prior in pairs:
        config = architecture.serialize(prior)
        if id(variable) not in position_of or (config is None and prior is not None):
            return None
        entries.append([position_of[id(variable)], config])
    return entries
