"""A store's directory: a manifest, and a folder for each chain. docs/store.md has the format."""

import contextlib
import functools
import itertools
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras

from tfp_bdl._model import ModelFunction
from tfp_bdl._store import chain_folder, files
from tfp_bdl._store.chain_folder import ChainFolder, check_fields, report
from tfp_bdl._store.draws import Draw
from tfp_bdl._store.files import Bucket, Lock, Staging, is_address
from tfp_bdl._units import wrap_in_units
from tfp_bdl.likelihoods import Likelihoods

# MERGED directory


FORMAT = "tfp_bdl.posterior"
VERSION = 2
MANIFEST = "posterior.json"
_FIELDS = ("format", "version", "chains", "has_likelihood", "likelihood")
_START = "start.json"


class Store:
    """A directory of chains. It counts as a store only once its manifest has been written.

    If it is a temporary copy, the draws that are read from it keep its `staging` alive.
    """

    def __init__(self, path: Path, *, staging: Staging | None = None) -> None:
        if path.exists() and not path.is_dir():
            raise NotADirectoryError(f"A store is a directory, but {path} is a file.")
        self.path, self._staging = path, staging

    def exists(self) -> bool:
        return (self.path / MANIFEST).exists()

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
            "likelihood": chain_folder.storable_likelihood(likelihood),
        }
        files.write_json(self.path / MANIFEST, manifest)

    def folders(self) -> list[ChainFolder]:
        manifest = self._manifest()
        paths = [self.path / name for name in manifest["chains"]]
        return [ChainFolder(path, has_checksums=manifest["version"] > 1) for path in paths]

    def likelihood_config(self) -> Any:
        """None if there is no likelihood, or it could not be serialised."""
        return self._manifest()["likelihood"]

    def read_likelihood(self, custom_objects: dict[str, Any] | None) -> Likelihoods:
        if not self._manifest()["has_likelihood"]:
            return None
        return chain_folder.read_likelihood(self.likelihood_config(), custom_objects)

    def read_draws(
        self, model: Any, custom_objects: dict[str, Any] | None, *, skip_damaged: bool
    ) -> list[Draw]:
        folders, draws, faults = self.folders(), [], []
        function_of = functools.cache(ModelFunction)  # Chains that share a model share its trace.
        for folder, given in zip(folders, _one_each(model, len(folders)), strict=True):
            try:
                if given is None:
                    made = chain_folder.read_model(folder.blueprint, custom_objects)
                    function = function_of(made, **folder.options)
                else:
                    function = function_of(wrap_in_units(given, folder.units), **folder.options)
                    has_dropout = bool(function.dropout)
                    chain_folder.check_fit(
                        function.blueprint, folder.blueprint, has_dropout=has_dropout
                    )
                chain = folder.read_chain(function)
            except (files.DamagedFileError, FileNotFoundError) as error:
                faults.append(str(error))
            else:
                draws += folder.read_draws(chain, skip_damaged=skip_damaged)
        if faults and len(faults) == len(folders):  # There is nothing to go on with.
            raise files.DamagedFileError(" ".join(faults[:5]))
        report(faults, skip_damaged)
        for draw in draws:
            draw.source.staging = self._staging
        return draws

    def write(self, draws: Sequence[Draw], likelihood: Likelihoods, *, overwrite: bool) -> None:
        """Stores all the draws, or leaves the directory as it was."""
        lock = self.lock()
        try:
            self.write_unlocked(draws, likelihood, overwrite=overwrite)
        finally:
            lock.release()

    def write_unlocked(
        self, draws: Sequence[Draw], likelihood: Likelihoods, *, overwrite: bool
    ) -> None:
        replaced = self._to_replace(draws, overwrite) if self.exists() else []
        folders = []
        try:
            for chain, group in itertools.groupby(draws, lambda draw: draw.chain):
                members = list(group)
                folders.append(self.new_folder())
                is_markov = all(draw.source.is_markov for draw in members)
                folders[-1].describe(chain, is_markov=is_markov, num_draws=len(members))
                for number, draw in enumerate(members):
                    header = chain_folder.header_for(
                        draw.record, weight=draw.weight, key=draw.own_key
                    )
                    folders[-1].write(number, chain, header, draw.read())
            self.commit(folders, likelihood)
        except Exception:
            _delete(folders)
            raise
        _delete(replaced)

    def _to_replace(self, draws: Sequence[Draw], overwrite: bool) -> list[ChainFolder]:
        if not overwrite:
            raise occupied_error(str(self.path))
        locations = {draw.source.location for draw in draws}
        if any(location and location.resolve() == self.path.resolve() for location in locations):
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
        if manifest.get("format") != FORMAT or not isinstance(manifest.get("version"), int):
            raise ValueError(f"{path} lacks the `format` and `version` that tfp_bdl writes.")
        if manifest["version"] > VERSION:
            raise ValueError(
                f"{path} has format version {manifest['version']}, newer than the {VERSION} that "
                "this tfp_bdl reads. Upgrade tfp_bdl."
            )
        if manifest["version"] > 1:
            manifest = files.read_json(path, needs_checksum=True)
        check_fields(path, manifest, _FIELDS)
        if any(Path(name).name != name or name[:6] != "chain-" for name in manifest["chains"]):
            raise ValueError(
                f"{self.path / MANIFEST} names a folder that is not one of its chains."
            )
        return manifest


def occupied_error(path: str) -> FileExistsError:
    return FileExistsError(
        "`path` already holds a posterior. Choose another, or pass `overwrite=True`. "
        f"Received: path={path!r}"
    )


def _one_each(model: Any, chains: int) -> Sequence[keras.Model | None]:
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


# MERGED places:
# A store on a disk or in a bucket. One in a bucket is staged as a local one, and copied.


def write_store(
    path: Any, draws: Sequence[Draw], likelihood: Likelihoods, *, overwrite: bool
) -> None:
    """To a local directory or an address: all the draws, or none."""
    if not is_address(path):
        _local(path).write(draws, likelihood, overwrite=overwrite)
        return
    bucket = Bucket(path)
    _to_replace(bucket, overwrite)  # Refuses before the work is done.
    with contextlib.closing(Staging()) as staging:
        store = Store(staging.path)
        store.write_unlocked(draws, likelihood, overwrite=False)
        _upload(store, bucket, overwrite)


@contextlib.contextmanager
def open_store(path: Any) -> Iterator[Store]:
    """The store in a local directory, or a copy of the one at an address."""
    if not is_address(path):
        yield _local(path)
        return
    bucket, staging = Bucket(path), Staging()
    with staging.standing_for(bucket.address):
        for folder in _chains(bucket, staging):
            for name in filter(chain_folder.is_read, bucket.files_in(folder)):
                bucket.download(f"{folder}/{name}", staging.path)
        yield Store(staging.path, staging=staging)


def _local(path: Any) -> Store:
    return Store(files.local_path("path", path, or_else=", or a bucket's address as a string"))


def _upload(store: Store, bucket: Bucket, overwrite: bool) -> None:
    folders = [folder.path for folder in store.folders()]
    try:
        for folder in folders:
            bucket.upload_folder(folder)
        replaced = _to_replace(bucket, overwrite)  # There is no lock, so look again.
    except Exception:
        for folder in folders:
            bucket.discard(folder.name)
        raise
    # The folders stay if this fails: a request can fail after the manifest has arrived.
    bucket.upload_whole(store.path / MANIFEST)
    for name in replaced:
        bucket.discard(name)


def _to_replace(bucket: Bucket, overwrite: bool) -> list[str]:
    if not bucket.has(MANIFEST):
        return []
    if not overwrite:
        raise occupied_error(bucket.address)
    with contextlib.closing(Staging()) as staging, staging.standing_for(bucket.address):
        return _chains(bucket, staging)


def _chains(bucket: Bucket, staging: Staging) -> list[str]:
    """Fetches the manifest, and gives the folders that it names."""
    bucket.download(MANIFEST, staging.path)
    return [folder.path.name for folder in Store(staging.path).folders()]
