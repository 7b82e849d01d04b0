"""A store: a manifest and a folder for each chain, on a disk or in a bucket.

A store in a bucket is written and read through a temporary local copy.
docs/reference/store.md defines the format.
"""

import contextlib
import itertools
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from tfp_bdl._base import warn
from tfp_bdl._model import ModelFunction, model_from_config
from tfp_bdl._store import chain_folder, files, migrations
from tfp_bdl._store.bucket import Bucket
from tfp_bdl._store.chain_folder import ChainFolder, StoredValues
from tfp_bdl._store.draws import Draw, serialize_for_store
from tfp_bdl._store.files import Lock, Staging, is_address
from tfp_bdl.likelihoods import Likelihoods

_FORMAT = "tfp_bdl.posterior"
_VERSION = 2
MANIFEST = "posterior.json"
_FIELDS = ("format", "version", "chains", "has_likelihood", "likelihood")
START = "start.json"


class Calibration(NamedTuple):
    """What held-out data have added to a posterior. `header` is JSON."""

    header: dict[str, Any]
    arrays: Sequence[np.ndarray]


class Store:
    """A directory of chains. It counts as a store only once its manifest has been written.

    If the directory is a temporary copy, the draws that are read from it keep `staging` alive.
    """

    def __init__(self, path: Path, *, staging: Staging | None = None) -> None:
        if path.exists() and not path.is_dir():
            raise NotADirectoryError(f"A store is a directory, but {path} is a file.")
        self.path, self._staging = path, staging

    def exists(self) -> bool:
        return (self.path / MANIFEST).exists()

    def lock(self, writer: int = 0, *, is_abandoned: Callable[[], bool] | None = None) -> Lock:
        """A run's further writers lock after its first, and may outlive it if that is killed."""
        if writer:
            return Lock(self.path / f".lock-{writer}")
        lock = Lock(self.path / ".lock", is_abandoned=is_abandoned)
        with contextlib.ExitStack() as stack:
            stack.callback(lock.release)
            for name in {path.name.removesuffix(".owner") for path in self.path.glob(".lock-*")}:
                Lock(self.path / name).release()
            stack.pop_all()
        return lock

    def copy(self) -> "Store":
        """A temporary copy, which lasts as long as the draws that are read from it."""
        staging = Staging()
        shutil.copy(self.path / MANIFEST, staging.path)
        for folder in self.folders():
            shutil.copytree(folder.path, staging.path / folder.path.name)
        return Store(staging.path, staging=staging)

    def write_start(self, note: dict[str, Any]) -> None:
        files.write_json(self.path / START, note)

    def read_start(self) -> dict[str, Any]:
        return files.read_json(self.path / START) if (self.path / START).exists() else {}

    def remove_empty_folders(self) -> None:
        """Removes the folders that a collector leaves if it is killed while creating the store."""
        folders = map(ChainFolder, self.path.glob("chain-" + "[0-9a-f]" * 12))
        _delete([folder for folder in folders if folder.is_unused()])

    def new_folder(self) -> ChainFolder:
        # Names are never reused, so that a posterior of a replaced store cannot read the new draws.
        return ChainFolder(self.path / f"chain-{uuid.uuid4().hex[:12]}")

    def commit(self, folders: Sequence[ChainFolder], likelihood: Likelihoods) -> None:
        """Writes the manifest, which makes the directory a store of these folders."""
        config = serialize_for_store(likelihood)
        if config is None and likelihood is not None:
            warn(
                "`Posterior.load` will need `likelihood=`. This likelihood holds a Python lambda, "
                "or does not keep its arguments in attributes of the same names."
            )
        manifest = {
            "format": _FORMAT,
            "version": _VERSION,
            "chains": [folder.path.name for folder in folders],
            "has_likelihood": likelihood is not None,
            "likelihood": config,
        }
        files.write_json(self.path / MANIFEST, manifest)

    def folders(self) -> list[ChainFolder]:
        manifest = self._manifest()
        has_checksums = migrations.has_checksums(manifest)
        return [
            ChainFolder(self.path / name, has_checksums=has_checksums, staging=self._staging)
            for name in manifest["chains"]
        ]

    def likelihood_config(self) -> Any:
        """None if there is no likelihood, or it could not be serialised."""
        return self._manifest()["likelihood"]

    def read_likelihood(self, custom_objects: dict[str, Any] | None) -> Likelihoods:
        if not self._manifest()["has_likelihood"]:
            return None
        config = self.likelihood_config()
        with chain_folder.explaining_failed_rebuild("likelihood", config):
            return model_from_config(config, custom_objects, safe_mode=True)

    def read_draws(
        self, model: Any, custom_objects: dict[str, Any] | None, *, skip_damaged: bool
    ) -> list[Draw]:
        folders, draws, faults = self.folders(), [], []
        functions: dict[Any, ModelFunction] = {}
        for folder, given in zip(folders, _model_per_chain(model, len(folders)), strict=True):
            try:
                chain = folder.read_chain(folder.read_function(given, custom_objects, functions))
            except (files.DamagedFileError, FileNotFoundError) as error:
                faults.append(str(error))
            else:
                draws += folder.read_draws(chain, skip_damaged=skip_damaged)
        if faults and len(faults) == len(folders):  # No chain is left to open.
            raise files.DamagedFileError(" ".join(faults[:5]))
        chain_folder.report_damage(faults, skip_damaged)
        return draws

    def read(
        self,
        model: Any,
        likelihood: Likelihoods,
        custom_objects: dict[str, Any] | None,
        *,
        skip_damaged: bool = False,
    ) -> tuple[list[Draw], Likelihoods]:
        """A posterior's arguments. A given `model` or `likelihood` replaces the stored one."""
        if likelihood is None:
            likelihood = self.read_likelihood(custom_objects)
        if not (draws := self.read_draws(model, custom_objects, skip_damaged=skip_damaged)):
            raise ValueError(f"{self.path} holds no samples yet.")
        return draws, likelihood

    def read_calibration(self) -> Calibration | None:
        path = self.folders()[0].path / chain_folder.CALIBRATION
        if not path.exists():
            return None
        return Calibration(files.read_header(path), list(files.read_arrays(path).values()))

    def write(
        self,
        draws: Sequence[Draw],
        likelihood: Likelihoods,
        calibration: Calibration | None = None,
        *,
        overwrite: bool,
    ) -> None:
        """Stores all the draws, or leaves the directory as it was. The caller holds the lock."""
        replaced = self._to_replace(draws, overwrite) if self.exists() else []
        folders = []
        try:
            for chain, group in itertools.groupby(draws, lambda draw: draw.chain):
                members = list(group)
                folders.append(self.new_folder())
                is_markov = all(draw.is_markov for draw in members)
                folders[-1].describe(chain, is_markov=is_markov, num_draws=len(members))
                for number, draw in enumerate(members):
                    folders[-1].add(number, draw)
            if calibration:  # In a chain's folder, it is replaced together with the draws.
                path = folders[0].path / chain_folder.CALIBRATION
                files.write_arrays(path, dict(enumerate(calibration.arrays)), calibration.header)
            self.commit(folders, likelihood)
        except Exception:
            _delete(folders)
            raise
        _delete(replaced)

    def _to_replace(self, draws: Sequence[Draw], overwrite: bool) -> list[ChainFolder]:
        if not overwrite:
            raise _occupied_error(str(self.path))
        stored = [draw.values for draw in draws if isinstance(draw.values, StoredValues)]
        if self.path.resolve() in {values.path.parent.parent.resolve() for values in stored}:
            raise ValueError(
                "`path` must not be the store that this posterior reads its draws from. "
                f"Received: path={str(self.path)!r}"
            )
        return self.folders()

    def _manifest(self) -> dict[str, Any]:
        if not self.exists():
            raise FileNotFoundError(f"{self.path} holds no samples: it has no {MANIFEST}.")
        path = self.path / MANIFEST
        manifest = files.read_json(path)
        if manifest.get("format") != _FORMAT or not isinstance(manifest.get("version"), int):
            raise ValueError(f"{path} lacks the `format` and `version` that tfp_bdl writes.")
        if manifest["version"] > _VERSION:
            raise ValueError(
                f"{path} has format version {manifest['version']}, newer than the {_VERSION} that "
                "this tfp_bdl reads. Upgrade tfp_bdl."
            )
        if migrations.has_checksums(manifest):
            manifest = files.read_json(path, needs_checksum=True)
        chain_folder.check_fields(path, manifest, _FIELDS)
        if any(Path(name).name != name or name[:6] != "chain-" for name in manifest["chains"]):
            raise ValueError(f"{path} names a folder that is not one of its chains.")
        return manifest


def write_store(
    path: Any,
    draws: Sequence[Draw],
    likelihood: Likelihoods,
    calibration: Calibration | None = None,
    *,
    overwrite: bool,
) -> None:
    """Writes all the draws, or none, to a local directory or a bucket's address."""
    if not is_address(path):
        store = _local(path)
        with contextlib.ExitStack() as stack:
            stack.callback(store.lock().release)
            store.write(draws, likelihood, calibration, overwrite=overwrite)
        return
    bucket = Bucket(path)
    _to_replace(bucket, overwrite)  # Refuses before the work is done.
    with contextlib.closing(Staging()) as staging:
        store = Store(staging.path)
        store.write(draws, likelihood, calibration, overwrite=False)
        _upload(store, bucket, overwrite)


@contextlib.contextmanager
def open_store(path: Any) -> Iterator[Store]:
    """The store in a local directory, or a copy of the one at an address."""
    if not is_address(path):
        yield _local(path)
        return
    bucket, staging = Bucket(path), Staging()
    with staging.standing_for(bucket.address):
        found = bucket.list_folders(_chains(bucket, staging), chain_folder.is_needed_to_load)
        bucket.download(found, staging.path)
        yield Store(staging.path, staging=staging)


def _occupied_error(path: str) -> FileExistsError:
    return FileExistsError(
        "`path` already holds a posterior. Choose another, or pass `overwrite=True`. "
        f"Received: path={path!r}"
    )


def _model_per_chain(model: Any, chains: int) -> Sequence[keras.Model | None]:
    if model is None or isinstance(model, keras.Layer):
        return [model] * chains
    if not isinstance(model, list | tuple) or len(model) != chains:
        raise ValueError(
            f"`model` must be a Keras model, or a list with one for each of the {chains} chains. "
            f"Received: model={model!r}"
        )
    return model


def _delete(folders: Sequence[ChainFolder]) -> None:
    for folder in folders:
        shutil.rmtree(folder.path, ignore_errors=True)


def _local(path: Any) -> Store:
    return Store(files.local_path("path", path, or_else=files.OR_A_BUCKET))


def _upload(store: Store, bucket: Bucket, overwrite: bool) -> None:
    folders = [folder.path for folder in store.folders()]
    try:
        bucket.upload_folders(folders)
        replaced = _to_replace(bucket, overwrite)  # A bucket has no lock, so look again.
    except Exception:
        for folder in folders:
            bucket.discard(folder.name)
        raise
    # The folders stay if this fails: a request can fail after the manifest has arrived.
    bucket.upload_whole(store.path / MANIFEST, MANIFEST)
    for name in replaced:
        bucket.discard(name)


def _to_replace(bucket: Bucket, overwrite: bool) -> list[str]:
    if not bucket.has(MANIFEST):
        return []
    if not overwrite:
        raise _occupied_error(bucket.address)
    with contextlib.closing(Staging()) as staging, staging.standing_for(bucket.address):
        return _chains(bucket, staging)


def _chains(bucket: Bucket, staging: Staging) -> list[str]:
    """Downloads the manifest, and returns the names of the chains' folders."""
    if not bucket.has(MANIFEST):
        raise FileNotFoundError(f"{bucket.address} holds no samples: it has no {MANIFEST}.")
    bucket.download([MANIFEST], staging.path)
    return [folder.path.name for folder in Store(staging.path).folders()]
