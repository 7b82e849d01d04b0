"""Upgrades what earlier releases stored, so that the rest of the package reads one format.

Each function is pure: it takes dicts and arrays, and returns new ones. Nothing on disk is changed.
"""

from collections.abc import Mapping, Sequence
from typing import Any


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


def upgrade_sample_call(
    old: Mapping[str, Any], new: Mapping[str, Any], models: Sequence[Any]
) -> dict[str, Any]:
    """The `call` in the `start.json` of version 0.2's `sample`, in the current form.

    `new` is the current call, and `models` has the identity of each stored chain's model. Version
    0.2 stored the temperature that it chose, and one hash of the arrays.
    """
    dropped = {"sampler", "data", "validation_data"}
    if new["temperature"] == "auto":
        dropped.add("temperature")
    call = {key: value for key, value in old.items() if key not in dropped}
    given_weights = [each[2] for each in old["model"]]
    by_chain = {"prior": old["prior"], "model": models, "given weights": given_weights}
    for key, values in by_chain.items():
        call[key] = {f"chain {index}": value for index, value in enumerate(values)}
    return call | ({"data's hash": old["data"]} if old["data"] else {"data": {}})
