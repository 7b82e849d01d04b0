"""A store's directory: a manifest, and a folder for each chain. docs/store.md has the format."""

import functools
import itertools
import shutil
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras

from tfp_bdl._base.warning import warn
from tfp_bdl._model.function import ModelFunction
from tfp_bdl._storage import files
from tfp_bdl._storage.lock import Lock
from tfp_bdl.likelihoods._likelihood import Likelihoods
from tfp_bdl.posterior._sources import stored
from tfp_bdl.posterior._sources.source import Chain, Draw
from tfp_bdl.posterior._store import architecture

FORMAT = "tfp_bdl.posterior"
VERSION = 1
_MANIFEST = "posterior.json"
_START = "start.json"


class ChainFolder:
    """The files of one chain."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @functools.cached_property
    def description(self) -> dict[str, Any]:
        return files.read_json(self.path / "chain.json")

    def describe(
        self, chain: Chain, *, is_markov: bool, run: Any = None, num_draws: int | None = None
    ) -> None:
        model = chain.function.model
        self.path.mkdir(parents=True)
        files.write_arrays(self.path / "shared.npz", chain.shared)
        description = {
            "id": chain.id,
            "run": run,
            "num_draws": num_draws,
            "variables": architecture.describe_variables(model),
            "model": architecture.serialize(model),
            "dropout": chain.function.dropout,
            "priors": chain.priors,
            "markov": is_markov,
            "settings": chain.settings,
        }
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
        architecture.check_variables(function.model, self.description["variables"])
        shared = files.read_arrays(self.path / "shared.npz")
        priors, settings = self.description.get("priors"), self.description.get("settings", {})
        return Chain(function, shared, self.description["id"], priors, settings)

    def read_draws(self, chain: Chain, *, skip_damaged: bool = False) -> list[Draw]:
        draws, faults = [], []
        paths = sorted(self.path.glob("draw-*.npz"))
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
        _report(faults, skip_damaged)
        return draws

    def _open(self, path: Path, chain: Chain, header: Any) -> Draw:
        return stored.from_header(path, chain, header, self.description.get("markov"))

    def _draw_path(self, number: int) -> Path:
        return self.path / f"draw-{number:012d}.npz"


class Store:
    """A directory of chains. It counts as a store only once its manifest has been written."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise NotADirectoryError(f"A store is a directory, but {path} is a file.")
        self.path = path

    def exists(self) -> bool:
        return (self.path / _MANIFEST).exists()

    def lock(self, *, is_abandoned: Callable[[], bool] | None = None) -> Lock:
        return Lock(self.path / ".lock", is_abandoned=is_abandoned)

    def write_start(self, note: dict[str, Any]) -> None:
        files.write_json(self.path / _START, note)

    def read_start(self) -> dict[str, Any]:
        return files.read_json(self.path / _START) if (self.path / _START).exists() else {}

    def remove_empty_folders(self) -> None:
        """Removes the folders that a collector leaves if it is killed while creating the store."""
        folders = map(ChainFolder, self.path.glob("chain-" + "[0-9a-f]" * 12))
        _delete([folder for folder in folders if folder.is_unused()])

    def new_folder(self) -> ChainFolder:
        # A fresh name: a posterior that still points at a replaced store must fail, not misread.
        return ChainFolder(self.path / f"chain-{uuid.uuid4().hex[:12]}")

    def commit(self, folders: Sequence[ChainFolder], likelihood: Likelihoods) -> None:
        manifest = {
            "format": FORMAT,
            "version": VERSION,
            "chains": [folder.path.name for folder in folders],
            "has_likelihood": likelihood is not None,
            "likelihood": architecture.serialize(likelihood),
        }
        files.write_json(self.path / _MANIFEST, manifest)

    def folders(self) -> list[ChainFolder]:
        return [ChainFolder(self.path / name) for name in self._manifest()["chains"]]

    def read_likelihood(self, custom_objects: dict[str, Any] | None) -> Likelihoods:
        manifest = self._manifest()
        if not manifest["has_likelihood"]:
            return None
        return architecture.deserialize("likelihood", manifest["likelihood"], custom_objects)

    def read_draws(
        self, model: Any, custom_objects: dict[str, Any] | None, *, skip_damaged: bool
    ) -> list[Draw]:
        folders = self.folders()
        functions = _functions(folders, model, custom_objects)
        return [
            draw
            for folder, function in zip(folders, functions, strict=True)
            for draw in folder.read_draws(folder.read_chain(function), skip_damaged=skip_damaged)
        ]

    def write(self, draws: Sequence[Draw], likelihood: Likelihoods, *, overwrite: bool) -> None:
        """Stores all the draws, or leaves the directory as it was."""
        lock = self.lock()
        try:
            self._write(draws, likelihood, overwrite)
        finally:
            lock.release()

    def _write(self, draws: Sequence[Draw], likelihood: Likelihoods, overwrite: bool) -> None:
        replaced = self._to_replace(draws, overwrite) if self.exists() else []
        folders = []
        try:
            for chain, group in itertools.groupby(draws, lambda draw: draw.chain):
                members = list(group)
                folders.append(self.new_folder())
                is_markov = all(draw.source.is_markov for draw in members)
                folders[-1].describe(chain, is_markov=is_markov, num_draws=len(members))
                for number, draw in enumerate(members):
                    header = stored.header_for(draw.record, weight=draw.weight, key=draw.own_key)
                    folders[-1].write(number, chain, header, draw.read())
            self.commit(folders, likelihood)
        except Exception:
            _delete(folders)
            raise
        _delete(replaced)

    def _to_replace(self, draws: Sequence[Draw], overwrite: bool) -> list[ChainFolder]:
        if not overwrite:
            raise FileExistsError(
                f"`path` already holds a posterior. Choose another, or pass `overwrite=True`. "
                f"Received: path={str(self.path)!r}"
            )
        locations = {draw.source.location for draw in draws}
        if any(location and location.resolve() == self.path.resolve() for location in locations):
            raise ValueError(
                "`path` must not be the store that this posterior reads its draws from. "
                f"Received: path={str(self.path)!r}"
            )
        return self.folders()

    def _manifest(self) -> dict[str, Any]:
        if not self.exists():
            raise FileNotFoundError(f"{self.path} holds no samples: it has no {_MANIFEST}.")
        manifest = files.read_json(self.path / _MANIFEST)
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise ValueError(f"{self.path / _MANIFEST} was not written by tfp_bdl.")
        if manifest["version"] > VERSION:
            raise ValueError(
                f"{self.path} has format version {manifest['version']}, newer than the {VERSION} "
                "that this tfp_bdl reads. Upgrade tfp_bdl."
            )
        if any(Path(name).name != name or name[:6] != "chain-" for name in manifest["chains"]):
            raise ValueError(
                f"{self.path / _MANIFEST} names a folder that is not one of its chains."
            )
        return manifest


def _functions(
    folders: list[ChainFolder], model: Any, custom_objects: dict[str, Any] | None
) -> list[ModelFunction]:
    if isinstance(model, keras.Layer):
        model = [model] * len(folders)
    elif model is None:
        model = [architecture.rebuild(folder.description, custom_objects) for folder in folders]
    if not isinstance(model, list | tuple) or len(model) != len(folders):
        raise ValueError(
            f"`model` must be a Keras model, or a list with one for each of the {len(folders)} "
            f"chains. Received: model={model!r}"
        )
    function = functools.cache(ModelFunction)  # Chains that share a model share its trace.
    return [
        function(one, dropout=folder.description.get("dropout", False))
        for one, folder in zip(model, folders, strict=True)
    ]


def _report(faults: list[str], skip_damaged: bool) -> None:
    if faults and not skip_damaged:
        advice = (
            "`Posterior.load(path, skip_damaged=True)` opens the draws that are whole; to resume "
            "collecting, delete the damaged files."
        )
        raise files.DamagedFileError(" ".join([*faults[:5], advice]))
    for fault in faults:
        warn(f"{fault} Going on with the other draws.")


def _delete(folders: Sequence[ChainFolder]) -> None:
    for folder in folders:
        shutil.rmtree(folder.path, ignore_errors=True)
