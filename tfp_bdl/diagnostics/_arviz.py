"""A posterior as ArviZ's data."""

import itertools
from typing import Any, TypeAlias

import numpy as np

from tfp_bdl._backend import late
from tfp_bdl._base import Inputs, Nest, Targets
from tfp_bdl._data import arrays, streams
from tfp_bdl._posterior import (
    BATCH_SIZE,
    Posterior,
    chain_labels,
    draws_of,
    read_draws,
)
from tfp_bdl._store import Record
from tfp_bdl.diagnostics._temperatures import mean_kinetic_temperature
from tfp_bdl.likelihoods import Scorer

# An `arviz.InferenceData`, or from ArviZ 1.0 on an `xarray.DataTree`. Both packages are optional.
ArvizData: TypeAlias = Any


def to_arviz(
    posterior: Posterior,
    x: Inputs,
    y: Targets = None,
    *,
    sample_weight: Nest = None,
    include_weights: bool = False,
    batch_size: int = BATCH_SIZE,
) -> ArvizData:
    """Each draw's predictions and log-likelihoods, for ArviZ. It needs the extra `diagnostics`.

    | group | holds |
    |---|---|
    | `posterior` | `prediction`: each draw's means or class probabilities; one per head, by name |
    | `log_likelihood` | `y`: each example's, jointly over its outputs, if there are targets |
    | `sample_stats` | `step`, `cycle`, `step_size` and `kinetic_temperature`, where recorded |

    Args:
        posterior: A posterior whose draws have equal shares, in chains of equal length.
        x: The inputs, or a dataset. For `az.loo`, the training data of a run at temperature 1.
        y: Their targets, for the log-likelihoods; None with a dataset.
        sample_weight: What multiplies each log-likelihood, as in training.
        include_weights: Whether `posterior` also holds the trainable weights, by their paths, with
            `.` for `/`. A network's weights have symmetries, which make their R-hat meaningless.
        batch_size: Examples per pass of the model.

    Returns:
        An `InferenceData`, or from ArviZ 1.0 on a `DataTree`, with the groups above.

    Raises:
        ValueError: If the draws' shares or the chains' lengths are unequal.
        ImportError: If ArviZ is not installed.
    """
    arviz = late.require_extra("arviz", "diagnostics")
    draws, grid = draws_of(posterior), _grid(posterior)
    x, has_targets = _peek_for_targets(posterior, x, y, batch_size)
    data_set = x, y, sample_weight
    heads = read_draws(posterior, *data_set, batch_size=batch_size, targets=has_targets).heads
    names = ["prediction"] if len(heads) == 1 else [_name(head.name) for head in heads]
    groups = {
        "posterior": {name: head.values for name, head in zip(names, heads, strict=True)}
        | (_weights(posterior) if include_weights else {}),
        "sample_stats": _statistics([draw.record for draw in draws]),
    }
    if has_targets:
        scorers = [Scorer(h.prediction, h.y, h.sample_weight) for h in heads if h.prediction]
        groups["log_likelihood"] = {"y": np.sum([s.log_likelihoods() for s in scorers], axis=0)}
    data = {
        group: {name: values[grid] for name, values in variables.items()}
        for group, variables in groups.items()
        if variables
    }
    dims = {"y": ["example"]} | {
        name: ["example", *(f"{name}_dim_{axis}" for axis in range(1, head.values.ndim - 1))]
        for name, head in zip(names, heads, strict=True)
    }
    if arviz.__version__.startswith("0."):
        return arviz.from_dict(**data, dims=dims)
    return arviz.from_dict(data, dims=dims)


def _grid(posterior: Posterior) -> np.ndarray:
    """The draws' positions, `[chains, draws]`."""
    if not np.allclose(posterior.weights, posterior.weights[0], atol=0):
        raise ValueError(
            "`posterior` must have equal weights, as ArviZ knows no others: pass "
            f"`posterior.reweight('equal')`. Received: weights up to {posterior.weights.max():.3g}"
        )
    chains = chain_labels(posterior)
    lengths = [len(chain) for chain in chains]
    if len(set(lengths)) > 1:
        raise ValueError(
            "`posterior` must have chains of equal length for ArviZ: cut them before merging, as "
            f"in `chain[-{min(lengths)}:]`. Received: lengths {lengths}"
        )
    return np.stack(chains)


def _peek_for_targets(
    posterior: Posterior, x: Inputs, y: Targets, batch_size: int
) -> tuple[Any, bool]:
    """The data, still whole, and whether it has targets."""
    if not arrays.is_stream(x):
        return x, y is not None
    batches = streams.weighted(x, y, None, batch_size, draws_of(posterior).columns)
    first = next(batches)
    return itertools.chain([first], batches), first.y is not None


def _weights(posterior: Posterior) -> dict[str, np.ndarray]:
    draws = [draw.weights() for draw in draws_of(posterior)]
    layouts = {tuple(value.shape for value in draw) for draw in draws}
    if len(layouts) > 1 or any(draw.own_key for draw in draws_of(posterior)):
        raise ValueError(
            "`include_weights` needs draws that are weights of one architecture, as a sampler's "
            f"are. Received: posterior={posterior!r}"
        )
    variables = draws_of(posterior)[0].chain.function.variables
    paths = [variable.path for variable in variables]
    return {
        _name(path if paths.count(path) == 1 else f"{path}/{i}"): np.stack([d[i] for d in draws])
        for i, path in enumerate(paths)
        if variables[i].trainable
    }


def _statistics(records: list[Record]) -> dict[str, np.ndarray]:
    columns: dict[str, list[Any]] = {
        name: [getattr(record, name) for record in records]
        for name in ("step", "cycle", "step_size")
    }
    columns["kinetic_temperature"] = [mean_kinetic_temperature([each]) for each in records]
    return {name: np.array(values) for name, values in columns.items() if None not in values}


def _name(path: str) -> str:
    return path.replace("/", ".")  # xarray and netCDF read a slash as a group.
