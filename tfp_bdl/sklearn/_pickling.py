"""A fitted estimator's posterior, pickled as the files of its store, which later versions open."""

import dataclasses
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tfp_bdl._base import silenced
from tfp_bdl._data import ENCODED, Schema
from tfp_bdl._model import ModelFunction
from tfp_bdl._posterior import Posterior, draws_of, held_in_memory
from tfp_bdl._tables import OneHotModel, schema_of
from tfp_bdl._units import Units, wrap_in_units

State = dict[str, Any]
# Makes the user's network for so many features; it gives None if the estimator has no `model`.
MakeNetwork = Callable[[int], keras.Model | None]


def pack(posterior: Posterior) -> State:
    schema = schema_of(draws_of(posterior).functions[0].model)
    assert schema is not None
    with tempfile.TemporaryDirectory() as folder, silenced():  # Loading gives `model=`.
        posterior.save(folder)
        paths = (path for path in Path(folder).rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    return {
        "posterior_": files,
        "_likelihood": posterior.likelihood,
        "_schema": schema.as_json(),
        "_probed": _probe(posterior, _some_rows(schema)),
    }


def unpack(state: State, make_network: MakeNetwork) -> Posterior:
    """Takes what `pack` gave out of `state`."""
    if "_scaler" in state:
        return _from_version_0_2(state, make_network)
    schema = Schema.from_json(state.pop("_schema"))
    network = make_network(OneHotModel.count_features(schema))
    model = None if network is None else OneHotModel(schema, network)
    return _load(state, model, _some_rows(schema))


def _load(state: State, model: keras.Model | None, rows: Any) -> Posterior:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in state.pop("posterior_").items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(content)
        stored = Posterior.load(folder, model=model, likelihood=state.pop("_likelihood"))
        posterior = held_in_memory(stored)
    if not np.allclose(_probe(posterior, rows), state.pop("_probed"), rtol=1e-2, atol=1e-3):
        raise ValueError(
            "`model` now makes another function than in `fit`. It must make the same each time, "
            "and keep any random constant in a weight that is not trainable."
        )
    return posterior


def _probe(posterior: Posterior, rows: Any) -> np.ndarray:
    """The outputs of each chain's last draw."""
    lasts = list({chain: i for i, chain in enumerate(posterior.chains)}.values())
    return posterior[lasts].predict_draws(rows, verbose=0)


def _some_rows(schema: Schema) -> dict[str, np.ndarray]:
    others = schema.width - len(schema.numbers)
    return {ENCODED: np.pad(_some_numbers(len(schema.numbers)), [(0, 0), (0, others)])}


def _some_numbers(count: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(4, count)).astype(keras.config.floatx())


def _from_version_0_2(state: State, make_network: MakeNetwork) -> Posterior:
    """That posterior was in standard units, and the estimator kept the scalings beside it."""
    count, scaler = state["n_features_in_"], state.pop("_scaler")
    posterior = _load(state, make_network(count), _some_numbers(count))
    schema = Schema.of_scaled_numbers(state.get("feature_names_in_"), scaler.mean_, scaler.scale_)
    model = OneHotModel(schema, draws_of(posterior).functions[0].model)
    likelihood: Any = posterior.likelihood
    if "_unit" in state:
        centre, unit, outputs = state.pop("_centre"), state.pop("_unit"), state["_num_outputs"]
        head = {"shift": [centre, 0], "scale": [unit, unit], "is_softplus": [False, True]}
        model = wrap_in_units(model, Units(outputs={"0": {k: head[k][:outputs] for k in head}}))
        if likelihood.scale is not None:
            config = likelihood.get_config() | {"scale": likelihood.scale * unit}
            likelihood = type(likelihood).from_config(config)
    function, draws = ModelFunction(model), draws_of(posterior)
    chains = {chain: dataclasses.replace(chain, function=function) for chain in draws.chains}
    return Posterior([dataclasses.replace(d, chain=chains[d.chain]) for d in draws], likelihood)
