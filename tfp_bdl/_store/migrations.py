"""Upgrades what earlier releases stored, so that the rest of the package reads one format.

Each function is pure: it takes dicts and arrays, and returns new ones. Nothing on disk is changed.
"""

from collections.abc import Mapping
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
