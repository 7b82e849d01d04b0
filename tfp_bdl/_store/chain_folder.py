"""One chain's folder in a store: its model, its shared weights, and a file for each draw.

docs/reference/store.md defines the format.
"""

import contextlib
import dataclasses
import functools
import random
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import keras

from tfp_bdl._backend import replicas
from tfp_bdl._base import silenced, warn
from tfp_bdl._model import (
    Blueprint,
    ModelFunction,
    change_between,
    holds_code,
    outline_in_inference,
    shorten_keras_error,
)
from tfp_bdl._store import files, migrations
from tfp_bdl._store.draws import Chain, Draw, Record, Values
from tfp_bdl._units import Units, units_of, wrap_in_units

_CHAIN_FIELDS = (
    *("id", "run", "num_draws", "variables", "model", "state", "outline", "units", "jit_compile"),
    *("dropout", "linearized", "priors", "settings", "markov"),
)
_RECORD_FIELDS = {field.name for field in dataclasses.fields(Record)}
DESCRIPTION = ("chain.json", "shared.npz")  # The files that never change.
CHECKPOINT = "backup.npz"
CALIBRATION = "calibration.npz"
_DRAW_FILE = re.compile(r"draw-[0-9]{12}\.npz")
_OPTIMIZED = "optimized.npz"
_MOST_WEIGHTS_TO_REBUILD = 2**24  # A trial rebuild allocates all the weights again.


@dataclasses.dataclass(frozen=True)
class StoredValues:
    """Reads a draw's weights from their file at each call.

    Attributes:
        staging: If the store is a temporary copy, the object whose lifetime that copy shares.
    """

    path: Path
    staging: files.Staging | None

    def __call__(self) -> Values:
        return files.read_arrays(self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the weights themselves, since it may be opened without the store."""
        return dict, (self(),)

    def __deepcopy__(self, memo: Any) -> Self:
        return self


class ChainFolder:
    """Writes and reads the files of one chain."""

    def __init__(
        self, path: Path, *, has_checksums: bool = True, staging: files.Staging | None = None
    ) -> None:
        self.path, self._has_checksums, self._staging = path, has_checksums, staging

    @functools.cached_property
    def description(self) -> dict[str, Any]:
        """The content of `chain.json`, with every field of the current format."""
        path = self.path / "chain.json"
        content = migrations.upgrade_chain(
            files.read_json(path, needs_checksum=self._has_checksums)
        )
        check_fields(path, content, _CHAIN_FIELDS)
        return content

    @property
    def blueprint(self) -> Blueprint:
        content = self.description
        execution = {"jit_compile": False} if content["jit_compile"] is False else {}
        parts = content["variables"], content["model"], content["state"]
        return Blueprint(*parts, execution=execution, outline=content["outline"])

    def describe(
        self, chain: Chain, *, is_markov: bool, run: Any = None, num_draws: int | None = None
    ) -> None:
        """Creates the folder, with everything but the draws."""
        model = chain.function.blueprint
        self.path.mkdir(parents=True)
        files.write_arrays(self.path / "shared.npz", chain.shared)
        description = {
            "id": chain.id,
            "run": run,
            "num_draws": num_draws,
            "variables": model.variables,
            "model": _storable_config(model),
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
        if chain.optimized is not None:
            self.write_optimized(Draw(chain, Record(), chain.optimized).read())
        files.write_json(self.path / "chain.json", description)

    def write_optimized(self, values: Mapping[int, Any]) -> StoredValues:
        """Writes `Chain.optimized`, and returns what reads it back."""
        files.write_arrays(self.path / _OPTIMIZED, values)
        return StoredValues(self.path / _OPTIMIZED, self._staging)

    def add(self, number: int, draw: Draw) -> Draw:
        """Writes a draw's file, and returns the same draw with its weights left on disk.

        The draw's values may be variables, which are then copied one at a time.
        """
        path = self._draw_path(number)
        header = dataclasses.asdict(draw.record) | {"weight": draw.weight, "key": draw.own_key}
        files.write_arrays(path, draw.read(), header)
        return dataclasses.replace(draw, values=StoredValues(path, self._staging))

    def remove(self, number: int) -> None:
        self._draw_path(number).unlink(missing_ok=True)

    def is_unused(self) -> bool:
        """Whether the folder holds nothing but what `describe` writes."""
        names = {path.name.removesuffix(".partial").lstrip(".") for path in self.path.iterdir()}
        return names <= {*DESCRIPTION, _OPTIMIZED}

    def read_function(
        self,
        model: keras.Model | None,
        custom_objects: dict[str, Any] | None,
        known: dict[Any, ModelFunction],
    ) -> ModelFunction:
        """The function of the user's `model`, or else of the stored architecture.

        `known` caches the functions, so that chains which share a model share its trace.
        """
        content, stored = self.description, self.blueprint
        if model is None:
            with explaining_failed_rebuild("model", stored.config):
                blueprint = dataclasses.replace(stored, custom_objects=custom_objects or {})
                network = blueprint.build(safe_mode=True)
        else:
            network = wrap_in_units(model, Units(**content["units"]))
        dropout, linearized = content["dropout"], tuple(content["linearized"])
        if (key := (network, dropout, linearized)) not in known:
            known[key] = ModelFunction(network, dropout=dropout, linearized=linearized)
        if model is not None:
            _check_same_model(known[key].blueprint, stored, has_dropout=bool(dropout))
        return known[key]

    def read_chain(self, function: ModelFunction) -> Chain:
        content, shared = self.description, files.read_arrays(self.path / "shared.npz")
        chain = Chain(function, shared, content["id"], content["priors"], content["settings"])
        chain.optimized = self.read_optimized()
        return chain

    def read_optimized(self) -> StoredValues | None:
        path = self.path / _OPTIMIZED
        return StoredValues(path, self._staging) if path.exists() else None

    def read_draws(self, chain: Chain, *, skip_damaged: bool = False) -> list[Draw]:
        """The draws in the order of their numbers, with their weights left on disk."""
        draws, faults = [], []
        paths = sorted(path for path in self.path.iterdir() if _DRAW_FILE.fullmatch(path.name))
        for path in paths:
            try:
                header = files.read_header(path)
                if skip_damaged:
                    files.read_arrays(path)
            except FileNotFoundError:
                continue  # A running collector has thinned this draw away since the listing.
            except files.DamagedFileError as error:
                faults.append(str(error))
                continue
            draws.append(self._stored_draw(path, chain, migrations.upgrade_draw(header)))
        if skip_damaged and callable(chain.optimized):
            try:
                chain.optimized()
            except files.DamagedFileError as error:
                faults.append(str(error))
                chain.optimized = None
        expected = self.description["num_draws"]
        if expected not in (None, len(paths)):
            faults.append(f"{self.path} holds {len(paths)} of its {expected} draws.")
        report_damage(faults, skip_damaged)
        return draws

    def _stored_draw(self, path: Path, chain: Chain, header: dict[str, Any]) -> Draw:
        is_markov = migrations.is_markov(self.description, header)
        key, weight = header.pop("key"), header.pop("weight")
        _refuse_unknown(path, header.keys() - _RECORD_FIELDS)
        values = StoredValues(path, self._staging)
        return Draw(chain, Record(**header), values, key, weight, is_markov)

    def _draw_path(self, number: int) -> Path:
        return self.path / f"draw-{number:012d}.npz"


def is_needed_to_load(name: str) -> bool:
    """Whether a `load` reads a file of this name in a chain's folder."""
    return name in (*DESCRIPTION, _OPTIMIZED, CALIBRATION) or bool(_DRAW_FILE.fullmatch(name))


def check_fields(path: Path, content: Mapping[str, Any], fields: Collection[str]) -> None:
    """Refuses a JSON file that does not have exactly these fields."""
    if missing := sorted(set(fields) - content.keys()):
        raise files.DamagedFileError(f"{path} lacks the fields {missing}.")
    _refuse_unknown(path, content.keys() - set(fields))


def report_damage(faults: list[str], skip_damaged: bool) -> None:
    """Raises an error for the faults or, with `skip_damaged`, warns of each."""
    if faults and not skip_damaged:
        advice = (
            "`Posterior.load(path, skip_damaged=True)` opens the draws that are whole; to resume "
            "collecting, delete the damaged files."
        )
        raise files.DamagedFileError(" ".join([*faults[:5], advice]))
    for fault in faults:
        warn(f"{fault} Going on with the other draws.")


@contextlib.contextmanager
def explaining_failed_rebuild(argument: str, config: Any) -> Iterator[None]:
    """Turns a failure to rebuild `config` into a request for `argument` of `Posterior.load`."""
    if config is None:
        raise ValueError(
            f"`{argument}` must be given, because Keras could not serialise this store's "
            f"{argument}. Received: {argument}=None"
        )
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`{argument}` must be given, or else `custom_objects`: Keras could not rebuild this "
            f"store's {argument}. {shorten_keras_error(error)}"
        ) from error


def _refuse_unknown(path: Path, fields: Collection[str]) -> None:
    if fields:
        raise ValueError(
            f"{path} has the fields {sorted(fields)}, which this tfp_bdl does not know and which "
            "may change what its draws mean. Upgrade tfp_bdl."
        )


def _storable_config(model: Blueprint) -> Any:
    """The model's config, or None if that holds code. Warns if `load` cannot rebuild the model."""
    if problem := model.problem or _problem_in_rebuilding(model):
        warn(f"The weights are stored, but `Posterior.load` will need `model=`. {problem}")
    return None if holds_code(model.config) else model.config


def _problem_in_rebuilding(model: Blueprint) -> str | None:
    if holds_code(model.config):
        return "The model holds a Python lambda, and a store holds no code."
    # In a strategy's scope, new variables would wait for the other workers to create theirs.
    if model.size > _MOST_WEIGHTS_TO_REBUILD or replicas.is_in_scope():
        return None
    state = random.getstate()  # Initializers draw their seeds from Python's generator.
    try:
        with silenced():
            model.build(safe_mode=True)
    except Exception as error:  # An error in the user's layers must not end their run.
        return f"Or `custom_objects=` may do. Keras cannot rebuild it: {shorten_keras_error(error)}"
    finally:
        random.setstate(state)
    return None


def _check_same_model(model: Blueprint, stored: Blueprint, *, has_dropout: bool) -> None:
    """Refuses a model that would compute something else with the stored weights."""
    if len(model.variables) != len(stored.variables):
        raise ValueError(
            f"`model` must be built, with the {len(stored.variables)} weights that were stored. "
            f"Received: a model with {len(model.variables)}"
        )
    for given, wanted in zip(model.variables, stored.variables, strict=True):
        if (given["shape"], given["dtype"]) != (wanted["shape"], wanted["dtype"]):
            raise ValueError(
                f"`model` must have the weights that were stored, such as {wanted}. "
                f"Received: {given} in its place"
            )
    ours, theirs = (
        {"model": outline_in_inference(each.identity(), has_dropout=has_dropout)}
        for each in (model, stored)
    )
    if change := change_between(theirs, ours):
        raise ValueError(
            f"`model` must be the one that the stored weights were fitted in, but {change}."
        )
