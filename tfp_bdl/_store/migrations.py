"""Upgrades what earlier releases stored, so that the rest of the package reads one format.

Each function is pure: it takes dicts and arrays, and returns new ones. Nothing on disk is changed.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfp_bdl._backend import ops
from tfp_bdl._rules import Automatic, Step

_SAMPLER_FIELDS_OF_0_2 = (
    *("num_data", "steps", "cycles", "exploration", "tolerance"),
    *("excess_loss", "restart", "momentum", "full_batch"),
)


def has_checksums(manifest: Mapping[str, Any]) -> bool:
    """Whether a store's JSON files must have a checksum. Those of format 1 have none."""
    return manifest["version"] > 1


def upgrade_chain(description: Mapping[str, Any]) -> dict[str, Any]:
    """The content of a `chain.json`, with the default for each field that it may lack."""
    defaults: dict[str, Any] = {
        "state": [],
        "outline": None,
        "units": {},
        "jit_compile": None,
        "dropout": False,
        "linearized": [],
        "priors": None,
        "settings": {},
        "markov": None,
    }
    return defaults | dict(description)


def upgrade_draw(header: Mapping[str, Any]) -> dict[str, Any]:
    """A draw's header, with a `weight` and a `key`. `Record` has the other fields' defaults."""
    return {"weight": 1.0, "key": None} | dict(header)


def is_markov(description: Mapping[str, Any], header: Mapping[str, Any]) -> bool:
    """Whether a draw is a state of a Markov chain, from its upgraded chain and header.

    Format 1 does not record this. Its only independent draws were those with a key.
    """
    return header["key"] is None if description["markov"] is None else description["markov"]


def upgrade_sample_start(
    start: Mapping[str, Any], models: Sequence[Any], *, is_weighted: bool
) -> dict[str, Any]:
    """The `start.json` of version 0.2's `sample`, in the current form but for the noise floors.

    `models` has the identity of each stored chain's model. Version 0.2 stored one hash of the
    arrays. It did not say which settings had been given, so they all move to the plan.
    """
    old, temperature = start["call"], start["chosen"]["temperature"]
    values, draw_steps = old["sampler"]
    sampler = dict(zip(_SAMPLER_FIELDS_OF_0_2, values, strict=True))
    if not sampler["full_batch"]:  # The stored tolerance is from before any pilot chains.
        sampler["tolerance"] = min(max(5 / old["epochs"], 0.05), 0.2) / min(temperature, 1)
    plan = {
        "batch_size": old["batch_size"],
        "epochs": old["epochs"],
        "steps_per_epoch": sampler["steps"] // old["epochs"],
        "temperature": temperature,
        "sampler": sampler,
        "draw_steps": draw_steps,
        "is_weighted": is_weighted,
    }
    call = {key: old[key] for key in ("seed", "likelihood", "num_data", "columns") if key in old}
    given_weights = [each[2] for each in old["model"]]
    by_chain = {"prior": old["prior"], "model": models, "given weights": given_weights}
    for key, each in by_chain.items():
        call[key] = {f"chain {index}": value for index, value in enumerate(each)}
    call |= {"data's hash": old["data"]} if old["data"] else {"data": {}}
    return {"call": call, "chosen": {"seed": start["chosen"]["seed"], "plan": plan}}


def settings_of_older_weights(saved: Mapping[str, Any]) -> dict[str, Any] | None:
    """The defaults of the sampler of 0.1 or 0.2 that saved these variables; None if none did.

    Those versions saved no settings with the weights. Of optimizers, only samplers have a seed.
    """
    if "2" not in saved or np.asarray(saved["2"]).dtype.kind not in "iu":
        return None
    return {**Automatic._field_defaults, "prior": "default"}


def upgrade_auto_sghmc(
    values: Sequence[np.ndarray], count: int, settings: Automatic
) -> list[np.ndarray]:
    """The saved variables of version 0.1's `AutoSGHMC`, for a model with `count` variables.

    `values` end with the step count, the temperature and the seed; then each variable's momenta,
    last gradient and origin; then each variable's mean roughness and step size, as scalars. Those
    scalars become a roughness for each weight, at which the weight keeps its variable's step size.
    """
    first_slot, first_scalar = len(values) - 5 * count, len(values) - 2 * count
    upgraded = list(values[:first_slot])
    index, temperature, _ = upgraded[-3:]
    arrays, scalars = values[first_slot:first_scalar], values[first_scalar:]
    sizes = [momenta.size for momenta in arrays[::3]]
    for number in range(count):
        momenta, last_gradient, origin = arrays[3 * number : 3 * number + 3]
        roughness, step_size = scalars[2 * number : 2 * number + 2]
        # Without the run's length the allowance is unknown, so the mean roughness has to serve.
        if index and settings.steps is not None:
            rule = settings.rule(sizes)
            step = Step(index, None, np.asarray(temperature, momenta.dtype) / settings.num_data)
            with ops.in_numpy():
                if rule.cycles.is_sampling(index):
                    step_size = step_size / 2  # Version 0.1 sampled at half the saved step size.
                roughness = rule.allowance(step, momenta) / step_size
        upgraded += [momenta, last_gradient, origin, np.full_like(momenta, roughness)]
    return upgraded


def upgrade_backup(
    header: Mapping[str, Any], arrays: Sequence[np.ndarray], count: int
) -> tuple[dict[str, Any], list[np.ndarray]]:
    """A backup of `fit`, for a model with `count` trainable variables.

    Only a backup of version 0.1's `AutoSGHMC` changes. Its settings lack `per_weight`.
    """
    run, shapes = header["run"], header["run"]["shapes"]
    is_old = "excess_loss" in run and "per_weight" not in run
    # The backup of another model stays as it is, and is refused for its shapes.
    fits = len(shapes) >= 6 * count + 3 and not any(shapes[len(shapes) - 2 * count :])
    if not (is_old and fits):
        return dict(header), list(arrays)
    settings = Automatic(**{name: run[name] for name in Automatic._fields if name in run})
    values = upgrade_auto_sghmc(arrays[: len(shapes)], count, settings)
    run = run | {"full_batch": False, "per_weight": True, "shapes": [[*v.shape] for v in values]}
    callbacks = [
        [state, [position - count for position in positions]]
        for state, positions in header.get("callbacks", [])
    ]
    return {**header, "run": run, "callbacks": callbacks}, [*values, *arrays[len(shapes) :]]
