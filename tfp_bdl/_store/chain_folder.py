"""The files of one chain in a store. docs/store.md has the format."""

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
    model_config,
    model_from_config,
    outline_in_inference,
    shorten_keras_error,
)
from tfp_bdl._store import files
from tfp_bdl._store.draws import Chain, Draw, Key, Record, Snapshot, Source, Values
from tfp_bdl._units import Units, units_of
from tfp_bdl.likelihoods import Likelihoods

# MERGED stored:
# A draw whose weights stay on disk, and the header that describes it there.


class StoredDraw(Source):
    def __init__(
        self, path: Path, chain: Chain, record: Record, key: Key | None, *, is_markov: bool
    ) -> None:
        super().__init__(chain, [record], keys=None if key is None else [key], is_markov=is_markov)
        self._path, self.location = path, path.parent.parent

    def read(self, index: int) -> Values:
        return files.read_arrays(self._path)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the weights, since it may be opened where the store is not."""
        key = self.keys and self.keys[0]
        return Snapshot, (self.chain, self.records[0], self.read(0), key, self.is_markov)

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # It never changes.


def header_for(record: Record, *, weight: float = 1.0, key: Key | None = None) -> dict[str, Any]:
    return dataclasses.asdict(record) | {"weight": weight, "key": key}


def from_header(path: Path, chain: Chain, header: dict[str, Any], is_markov: bool | None) -> Draw:
    """If the store does not record `is_markov`, draws without a key count as a Markov chain."""
    fields = dict(header)
    weight, key = fields.pop("weight", 1.0), fields.pop("key", None)
    refuse_unknown(path, fields.keys() - {field.name for field in dataclasses.fields(Record)})
    is_markov = key is None if is_markov is None else is_markov
    return Draw(StoredDraw(path, chain, Record(**fields), key, is_markov=is_markov), 0, weight)


def refuse_unknown(path: Path, fields: Collection[str]) -> None:
    if fields:
        raise ValueError(
            f"{path} has the fields {sorted(fields)}, which this tfp_bdl does not know and which "
            "may change what its draws mean. Upgrade tfp_bdl."
        )


# MERGED architecture:
# Models, likelihoods and priors as a store holds them: configs that are free of code.


_MOST_WEIGHTS_TO_TRY = 2**24  # A trial allocates them all again.


def serialize_for_store(value: Any) -> Any:
    """The config of a likelihood or a prior, or None if there is none that is free of code."""
    try:
        config = model_config(value)
    except (NotImplementedError, TypeError, ValueError):
        return None
    return None if holds_code(config) else config


def storable_model(model: Blueprint) -> Any:
    """Its config, unless that holds code. It warns if the config alone will not bring it back."""
    if problem := model.problem or _problem_with(model):
        warn(f"The weights are stored, but `Posterior.load` will need `model=`. {problem}")
    return None if holds_code(model.config) else model.config


def storable_likelihood(likelihood: Likelihoods) -> Any:
    config = serialize_for_store(likelihood)
    if config is None and likelihood is not None:
        warn(
            "`Posterior.load` will need `likelihood=`. This one holds a Python lambda, or does not "
            "keep its arguments in attributes of the same names."
        )
    return config


def read_likelihood(config: Any, custom_objects: dict[str, Any] | None) -> Likelihoods:
    with _rebuilding("likelihood", config):
        return model_from_config(config, custom_objects, safe_mode=True)


def read_model(stored: Blueprint, custom_objects: dict[str, Any] | None) -> keras.Model:
    with _rebuilding("model", stored.config):
        return dataclasses.replace(stored, custom_objects=custom_objects or {}).build(
            safe_mode=True
        )


def check_fit(model: Blueprint, stored: Blueprint, *, has_dropout: bool) -> None:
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


def _problem_with(model: Blueprint) -> str | None:
    if holds_code(model.config):
        return "The model holds a Python lambda, and a store holds no code."
    # In a strategy's scope, new variables would wait for the other workers to make theirs.
    if model.size > _MOST_WEIGHTS_TO_TRY or replicas.is_in_scope():
        return None
    state = random.getstate()  # Initializers draw their seeds from it.
    try:
        with silenced():
            model.build(safe_mode=True)
    except Exception as error:  # It is the user's code, and must not end their run.
        return f"Or `custom_objects=` may do. Keras cannot rebuild it: {shorten_keras_error(error)}"
    finally:
        random.setstate(state)
    return None


@contextlib.contextmanager
def _rebuilding(argument: str, config: Any) -> Iterator[None]:
    """Explains why `Posterior.load` needs `argument`."""
    if config is None:
        raise ValueError(
            f"`{argument}` must be given: Keras could not serialise this store's. "
            f"Received: {argument}=None"
        )
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`{argument}` must be given, or else `custom_objects`: Keras could not rebuild this "
            f"store's {argument}. {shorten_keras_error(error)}"
        ) from error


# MERGED chain_folder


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
            "model": storable_model(model),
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
        return from_header(path, chain, header, self.description.get("markov"))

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
    refuse_unknown(path, content.keys() - {*required, *optional})


def report(faults: list[str], skip_damaged: bool) -> None:
    if faults and not skip_damaged:
        advice = (
            "`Posterior.load(path, skip_damaged=True)` opens the draws that are whole; to resume "
            "collecting, delete the damaged files."
        )
        raise files.DamagedFileError(" ".join([*faults[:5], advice]))
    for fault in faults:
        warn(f"{fault} Going on with the other draws.")
