"""A store on a disk or in a bucket. One in a bucket is staged as a local one, and copied."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from tfp_bdl._storage import files
from tfp_bdl._storage.bucket import Bucket, Staging, is_address
from tfp_bdl.likelihoods._likelihood import Likelihoods
from tfp_bdl.posterior._sources.source import Draw
from tfp_bdl.posterior._store import chain_folder
from tfp_bdl.posterior._store.directory import MANIFEST, Store, occupied_error


def write(path: Any, draws: Sequence[Draw], likelihood: Likelihoods, *, overwrite: bool) -> None:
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
def opened(path: Any) -> Iterator[Store]:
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
