"""Where the processes of a run keep their store: on a disk, or in a bucket.

A run reads and writes only local files. For a bucket they are a temporary copy, which it `fetch`es
from the bucket and `publish`es to it. On a disk there is nothing to copy.
"""

import collections
import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any, TypeAlias

from tfp_bdl._store import files
from tfp_bdl._store.bucket import Bucket
from tfp_bdl._store.chain_folder import CHECKPOINT, DESCRIPTION, ChainFolder, is_needed_to_load
from tfp_bdl._store.directory import MANIFEST, START, Store

_WRITER = ".writer"
_SNAPSHOT = ".uploading"
_Version: TypeAlias = tuple[int, int]  # A file that is written again gets another.


class Place:
    """A directory on a disk.

    Attributes:
        name: What the user calls it.
    """

    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name = store, name

    def add_mark(self, name: str) -> None:
        """An empty file, by which other processes can tell that they see the same directory."""
        (self.store.path / name).touch()

    def has_mark(self, name: str) -> bool:
        _list_again([self.store.path])
        return (self.store.path / name).exists()

    def remove_mark(self, name: str) -> None:
        (self.store.path / name).unlink()

    def take_over(self, call: str, *, is_chief: bool) -> None:
        """Makes `call` the only writer. On a disk, the locks have done so."""

    def fetch_outline(self) -> None:
        """Gets what says which run this is, and which chains it has."""
        _list_again([self.store.path])

    def fetch_chains(self, folders: Sequence[ChainFolder]) -> None:
        """Gets these chains' draws and checkpoints."""
        _list_again([folder.path for folder in folders])

    def publish_outline(self, added: Sequence[ChainFolder]) -> None:
        """Follows a new manifest."""

    def publish_soon(self, folder: ChainFolder) -> None:
        """Follows a chain's checkpoint."""

    def flush(self, folders: Sequence[ChainFolder]) -> None:
        """Returns once other processes can fetch these chains as they now are."""


class _InBucket(Place):
    """A chain's files are uploaded beside its next steps, with the checkpoint last.

    So at any moment the bucket has all the draws that its checkpoints count. A bucket has no locks.
    Instead the latest call names itself in `.writer`, and any other ends at its next upload.
    """

    def __init__(self, bucket: Bucket, staging: files.Staging, pool: futures.Executor) -> None:
        super().__init__(Store(staging.path, staging=staging), bucket.address)
        self._bucket, self._pool, self._call = bucket, pool, b""
        # By folder, the files that are in the bucket, and the versions that they are of.
        self._uploaded: dict[Path, dict[str, _Version | None]] = {}
        self._locks: dict[Path, threading.Lock] = collections.defaultdict(threading.Lock)
        self._queued: set[Path] = set()
        self._failure: BaseException | None = None

    def add_mark(self, name: str) -> None:
        self._bucket.write(name, b"")

    def has_mark(self, name: str) -> bool:
        return self._bucket.has(name)

    def remove_mark(self, name: str) -> None:
        self._bucket.remove(name)

    def take_over(self, call: str, *, is_chief: bool) -> None:
        self._call = call.encode()
        if is_chief:
            fetched = (self.store.path / MANIFEST).read_bytes() if self.store.exists() else None
            if self._bucket.read(MANIFEST) != fetched:
                raise self._taken()
            self._bucket.write(_WRITER, self._call)

    def fetch_outline(self) -> None:
        self._bucket.download([MANIFEST], self.store.path)
        if self.store.exists():
            new = [each.path.name for each in self.store.folders() if not each.path.exists()]
            names = [f"{folder}/{name}" for folder in new for name in DESCRIPTION]
            self._bucket.download([START, *names], self.store.path)

    def fetch_chains(self, folders: Sequence[ChainFolder]) -> None:
        names = self._bucket.list_folders(
            [folder.path.name for folder in folders],
            lambda name: _can_change(name) or name.endswith(".partial"),  # A kill leaves those.
        )
        self._bucket.download([n for n in names if not n.endswith(".partial")], self.store.path)
        self._uploaded |= {folder.path: {} for folder in folders}
        for path in (self.store.path / name for name in names):
            self._uploaded[path.parent][path.name] = _version(path) if path.exists() else None

    def publish_outline(self, added: Sequence[ChainFolder]) -> None:
        self._require_to_be_writer()
        self._bucket.upload_folders([folder.path for folder in added])
        for name in (START, MANIFEST):
            self._bucket.upload_whole(self.store.path / name, name)

    def publish_soon(self, folder: ChainFolder) -> None:
        """Raises the error of an earlier upload, since the run could not survive a kill."""
        if folder.path not in self._queued:  # A slow line skips checkpoints, and never the steps.
            self._queued.add(folder.path)
            self._pool.submit(self._upload, folder.path).add_done_callback(self._note_failure)
        if self._failure is not None:
            raise self._failure

    def flush(self, folders: Sequence[ChainFolder]) -> None:
        """It tries once more after a failure."""
        paths = [folder.path for folder in folders if (folder.path / CHECKPOINT).exists()]
        uploads = [self._pool.submit(self._upload, path) for path in paths]
        futures.wait(uploads)
        self._failure = None
        for upload in uploads:
            upload.result()

    def _upload(self, folder: Path) -> None:
        with self._locks[folder]:
            self._queued.discard(folder)
            uploaded, present = self._uploaded[folder], _snapshot(folder)
            if uploaded == present:
                return
            self._require_to_be_writer()
            for name in sorted(present, key=CHECKPOINT.__eq__):
                if uploaded.get(name) != present[name]:
                    source = folder / (_SNAPSHOT if name == CHECKPOINT else name)
                    try:
                        self._bucket.upload_whole(source, f"{folder.name}/{name}")
                    except FileNotFoundError:
                        if source.exists():
                            raise
                        return  # The chain has been dropped, and a later checkpoint says so.
                    uploaded[name] = present[name]
            for name in uploaded.keys() - present.keys():
                self._bucket.remove(f"{folder.name}/{name}")
                del uploaded[name]

    def _note_failure(self, upload: futures.Future[None]) -> None:
        if not upload.cancelled():
            self._failure = upload.exception() or self._failure

    def _require_to_be_writer(self) -> None:
        if self._bucket.read(_WRITER) != self._call:
            raise self._taken()

    def _taken(self) -> FileExistsError:
        return FileExistsError(
            f"Another run has begun to write to {self.name}. Give each run a directory of its own, "
            "and pool their samples with `Posterior.merge`."
        )


@contextlib.contextmanager
def place_of(directory: Any) -> Iterator[Place]:
    """Errors in the block name a bucket's address, and not its copy."""
    if not files.is_address(directory):
        path = files.local_path("directory", directory, or_else=files.OR_A_BUCKET)
        yield Place(Store(path), str(path))
        return
    bucket, staging = Bucket(directory, "directory"), files.Staging()
    with staging.standing_for(bucket.address), contextlib.ExitStack() as stack:
        pool = futures.ThreadPoolExecutor(bucket.threads)
        stack.callback(pool.shutdown, cancel_futures=True)
        yield _InBucket(bucket, staging, pool)


def _snapshot(folder: Path) -> dict[str, _Version]:
    """Links `_SNAPSHOT` to the checkpoint, and lists the files of a moment when it was the latest.

    A chain that runs on may replace its checkpoint, or be dropped and remove its draws.
    """
    checkpoint, link = folder / CHECKPOINT, folder / _SNAPSHOT
    while True:
        link.unlink(missing_ok=True)
        link.hardlink_to(checkpoint)
        with contextlib.suppress(FileNotFoundError):
            found = {p.name: _version(p) for p in folder.iterdir() if _can_change(p.name)}
            if link.samefile(checkpoint):
                return found


def _can_change(name: str) -> bool:
    return name == CHECKPOINT or (is_needed_to_load(name) and name not in DESCRIPTION)


def _version(path: Path) -> _Version:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns


def _list_again(directories: Sequence[Path]) -> None:
    """Makes a network disk forget that a file was missing, which it remembers for a while."""
    for directory in directories:
        with contextlib.suppress(FileNotFoundError):
            os.scandir(directory).close()
