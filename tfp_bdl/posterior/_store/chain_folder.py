"""The files of one chain in a store. docs/store.md has the format."""

import dataclasses
import functools
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tfp_bdl._base.warning import warn
from tfp_bdl._model.blueprint import Blueprint
from tfp_bdl._model.function import ModelFunction
from tfp_bdl._model.units.wrapper import Units, units_of
from tfp_bdl._storage import files
from tfp_bdl.posterior._sources import stored
from tfp_bdl.posterior._sources.source import Chain, Draw
from tfp_bdl.posterior._store import architecture

_REQUIRED = ("id", "run", "num_draws", "variables", "model")
_OPTIONAL = (
    *("state", "dropout", "linearized", "priors", "markov", "settings", "jit_compile"),
    *("outline", "units"),
)
_DRAW = re.compile(r"draw-[0-9]{12}\.npz")


class ChainFolder:
    """Without `has_checksums` it is of format 1."""

    def __init__(self, path: Path, *, has_checksums: bool = True) -> None:
        self.path, self._has_checksums = path, has_checksums

    @functools.cached_property
    def description(self) -> dict[str, Any]:
        path = self.path / "chain.json"
        content = files.read_json(path, needs_checksum=self._has_checksums)
        check_fields(path, content, _REQUIRED, _OPTIONAL)
        return content

    @property
    def blueprint(self) -> Blueprint:
        content = self.description
        execution = {"jit_compile": False} if content.get("jit_compile") is False else {}
        parts = content["variables"], content["model"], content.get("state", [])
        return Blueprint(*parts, execution=execution, outline=content.get("outline"))

    @property
    def units(self) -> Units:
        return Units(**self.description.get("units", {}))

    @property
    def options(self) -> dict[str, Any]:
        """Those of its `ModelFunction`."""
        content = self.description
        return {
            "dropout": content.get("dropout", False),
            "linearized": tuple(content.get("linearized", ())),
        }

    def describe(
        self, chain: Chain, *, is_markov: bool, run: Any = None, num_draws: int | None = None
    ) -> None:
        model = chain.function.blueprint
        self.path.mkdir(parents=True)
        files.write_arrays(self.path / "shared.npz", chain.shared)
        description = {
            "id": chain.id,
            "run": run,
            "num_draws": num_draws,
            "variables": model.variables,
            "model": architecture.storable_model(model),
            "state": model.state,
            "jit_compile": model.execution.get("jit_compile"),
            **chain.function.options,
            "priors": chain.priors,
            "markov": is_markov,
            "settings": chain.settings,
        }
        if model.outline:
            description["outline"] = model.outline
        if units := units_of(chain.function.model):
            description["units"] = dataclasses.asdict(units)
        files.write_json(self.path / "chain.json", description)

    def write(self, number: int, chain: Chain, header: Any, values: Mapping[int, Any]) -> Draw:
        """`header` is from `stored.header_for`."""
        files.write_arrays(self._draw_path(number), values, header)
        return self._open(self._draw_path(number), chain, header)

    def remove(self, number: int) -> None:
        self._draw_path(number).unlink(missing_ok=True)

    def is_unused(self) -> bool:
        """Whether it holds nothing but what `describe` writes."""
        names = {path.name.removesuffix(".partial").lstrip(".") for path in self.path.iterdir()}
        return names <= {"shared.npz", "chain.json"}

    def read_chain(self, function: ModelFunction) -> Chain:
        shared = files.read_arrays(self.path / "shared.npz")
        priors, settings = self.description.get("priors"), self.description.get("settings", {})
        return Chain(function, shared, self.description["id"], priors, settings)

    def read_draws(self, chain: Chain, *, skip_damaged: bool = False) -> list[Draw]:
        draws, faults = [], []
        paths = sorted(path for path in self.path.iterdir() if _DRAW.fullmatch(path.name))
        for path in paths:
            try:
                header = files.read_header(path)
                if skip_damaged:
                    files.read_arrays(path)
            except FileNotFoundError:
                continue  # A live collector has thinned it away since the listing.
            except files.DamagedFileError as error:
                faults.append(str(error))
                continue
            draws.append(self._open(path, chain, header))
        expected = self.description["num_draws"]
        if expected not in (None, len(paths)):
            faults.append(f"{self.path} holds {len(paths)} of its {expected} draws.")
        report(faults, skip_damaged)
        return draws

    def _open(self, path: Path, chain: Chain, header: Any) -> Draw:
        return stored.from_header(path, chain, header, self.description.get("markov"))

    def _draw_path(self, number: int) -> Path:
        return self.path / f"draw-{number:012d}.npz"


def is_read(name: str) -> bool:
    """Whether loading needs the file of this name."""
    return name in ("chain.json", "shared.npz") or bool(_DRAW.fullmatch(name))


def check_fields(
    path: Path,
    content: Mapping[str, Any],
    required: Collection[str],
    optional: Collection[str] = (),
) -> None:
    if missing := sorted(set(required) - content.keys()):
        raise files.DamagedFileError(f"{path} lacks the fields {missing}.")
    stored.refuse_unknown(path, content.keys() - {*required, *optional})


def report(faults: list[str], skip_damaged: bool) -> None:
    if faults and not skip_damaged:
        advice = (
            "`Posterior.load(path, skip_damaged=True)` opens the draws that are whole; to resume "
            "collecting, delete the damaged files."
        )
        raise files.DamagedFileError(" ".join([*faults[:5], advice]))
    for fault in faults:
        warn(f"{fault} Going on with the other draws.")
