"""The file system under a store: whole files, the writer's lock, and temporary copies.

A JSON or array file is written whole or not at all, has a checksum, and is never unpickled.
"""

import contextlib
import io
import json
import os
import platform
import re
import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any
from urllib.request import url2pathname

import filelock
import numpy as np

from tfp_bdl._base import checks

OR_A_BUCKET = ", or a bucket's address as a string"

_CHECKSUM = "crc32"
_COPY, _IN_USE = "copy", "in-use.lock"
# A `Path` drops one of the slashes of "gs://". A single letter is a drive.
_REMOTE = re.compile(r"://|^[A-Za-z][A-Za-z0-9+.-]+:[/\\]")
# Without `flock`, a first try may only clear away the lock file of a process that has ended.
_SECONDS_TO_TRY = 0.2
_held: weakref.WeakValueDictionary[Path, "Lock"] = weakref.WeakValueDictionary()


class DamagedFileError(ValueError):
    """A file of a store is cut short or corrupt."""


def is_address(path: Any) -> bool:
    """Whether `path` is a bucket's address. It must be a string, since a `Path` drops a slash."""
    return isinstance(path, str) and "://" in path and not _is_file_address(path)


def local_path(name: str, path: Any, *, or_else: str = "") -> Path:
    if _is_file_address(path):
        path = url2pathname(path.partition("://")[2].removeprefix("localhost"))
    if not isinstance(path, str | os.PathLike):
        raise TypeError(checks.message(name, "a path", path))
    if _REMOTE.search(str(path)) or not str(path):
        raise ValueError(
            checks.message(name, f"a directory on a local or mounted disk{or_else}", path)
        )
    return Path(path).expanduser().absolute()


def write_json(path: Path, content: dict[str, Any]) -> None:
    with _replacing(path) as file:
        file.write(json.dumps(content | {_CHECKSUM: _checksum(content)}, indent=1).encode())


def read_json(path: Path, *, needs_checksum: bool = False) -> dict[str, Any]:
    with _reading(path):
        content = json.loads(path.read_bytes())
        if needs_checksum or _CHECKSUM in content:
            stored = content.pop(_CHECKSUM)
            if stored != _checksum(content):
                raise ValueError("Its checksum is wrong.")
        return dict(content.items())


def write_arrays(path: Path, arrays: Mapping[int, Any], header: Any = None) -> None:
    """As `np.savez`, but variables are read one at a time."""
    with _replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in [("header", np.array(json.dumps(header))), *arrays.items()]:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array if name == "header" else _storable(array), allow_pickle=False)


def read_arrays(path: Path) -> dict[int, np.ndarray]:
    with _archive(path) as archive:
        members = {each.filename.removesuffix(".npy"): each for each in archive.infolist()}
        arrays = {name: _read_member(archive, member) for name, member in members.items()}
        return {int(name): array for name, array in arrays.items() if name != "header"}


def read_header(path: Path) -> Any:
    with _archive(path) as archive:
        return json.loads(_read_member(archive, archive.getinfo("header.npy")).item())


class Lock:
    """Locks a directory for one writer, or raises `FileExistsError` at once.

    A lock ends with its process, however that ends. A forked child neither keeps nor frees it.

    Args:
        path: The lock file, in that directory.
        is_abandoned: Whether the holder's work has ended without a release, as a `fit` that
            raised has. This process may then take the lock again.
    """

    def __init__(self, path: Path, *, is_abandoned: Callable[[], bool] | None = None) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path = path.resolve()
        if (holder := _held.get(path)) is not None:
            holder.release_if_abandoned()
        try:
            self._lock = _acquired(filelock.FileLock, path)
        except FileExistsError:
            raise
        except OSError:  # filelock does this itself only for ENOSYS, and NFS answers ENOLCK.
            self._lock = _acquired(filelock.SoftFileLock, path.with_name(f"{path.name}.owner"))
        self._is_abandoned, _held[path] = is_abandoned, self

    def release(self) -> None:
        self._is_abandoned = None  # Its closure may hold the training data.
        self._lock.release()

    def release_if_abandoned(self) -> None:
        if self._is_abandoned is not None and self._is_abandoned():
            self.release()


class Staging:
    """A temporary directory, which is removed with this object or as the process ends.

    That of a killed process is removed when this host next makes one.
    """

    def __init__(self) -> None:
        # On a shared disk, one host need not see another's locks.
        prefix = f"tfp_bdl-{zlib.crc32(platform.node().encode()):08x}-"
        _remove_abandoned(prefix)
        self.path = Path(tempfile.mkdtemp(prefix=prefix), _COPY)
        lock = Lock(self.path.with_name(_IN_USE))
        self.path.mkdir()  # Only now can another process find it.
        self.close = weakref.finalize(self, _remove, self.path.parent, lock, os.getpid())

    @contextlib.contextmanager
    def standing_for(self, address: str) -> Iterator[None]:
        """If the block raises, removes this directory and names the address in its place."""
        try:
            yield
        except Exception as error:
            error.args = tuple(
                each.replace(str(self.path), address) if isinstance(each, str) else each
                for each in error.args
            )
            self.close()
            raise


def _is_file_address(path: Any) -> bool:
    return isinstance(path, str) and path.startswith(("file://", "local://"))


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content).encode())


@contextlib.contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    with _reading(path), path.open("rb") as file, zipfile.ZipFile(file) as archive:
        # No CRC covers the table of contents, where a wrong length hides an entry and a wrong name
        # shadows one. The archive's last record counts the entries, which `zipfile` does not check.
        file.seek(-12, os.SEEK_END)
        if int.from_bytes(file.read(2), "little") != min(len(set(archive.namelist())), 0xFFFF):
            raise ValueError("An entry is lost.")
        yield archive


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    # The CRC is checked only at the last byte, which NumPy need not reach if its header is corrupt.
    return np.load(io.BytesIO(archive.read(member)), allow_pickle=False)


def _storable(array: Any) -> np.ndarray:
    """NumPy's format knows no bfloat16 or float8; float32 holds them exactly."""
    array = np.asarray(array.numpy() if hasattr(array, "numpy") else array)
    if array.dtype.hasobject:
        raise TypeError(f"Only numeric weights can be stored. Received: dtype={array.dtype}")
    return array if array.dtype.isbuiltin == 1 else array.astype(np.float32)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yields a hidden file, which takes the place of `path` once the block has written it."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        _flush_directory(path.parent)
    except OSError as error:
        reason = error.strerror or error
        raise OSError(
            error.errno, f"Could not write {path}: {reason}. What was stored before is intact."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _flush_directory(path: Path) -> None:
    """So that a power cut cannot keep a backup and lose the samples written before it."""
    with contextlib.suppress(OSError):  # Not every system can.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{path} is missing. If a running collector thinned it away, load the store again."
        ) from None
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # A wrong bit can select any decompressor, with errors of its own.
        raise DamagedFileError(f"{path} is truncated or corrupt.") from error


def _acquired(kind: type[filelock.BaseFileLock], path: Path) -> filelock.BaseFileLock:
    lock = kind(path, timeout=_SECONDS_TO_TRY, thread_local=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise FileExistsError(
            f"Another run is writing to {path.parent}. Give each run a directory of its own, and "
            "pool their samples with `Posterior.merge`; or end the other run's process. If that "
            f"has ended, on another machine, delete {path.name} there."
        ) from None
    return lock


def _remove(path: Path, lock: Lock, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must leave it to its parent.
        lock.release()
        shutil.rmtree(path, ignore_errors=True)


def _remove_abandoned(prefix: str) -> None:
    for copy in Path(tempfile.gettempdir()).resolve().glob(f"{prefix}*/{_COPY}"):
        if (lock := copy.with_name(_IN_USE)) not in _held:  # On NFS, a process can lock twice.
            with contextlib.suppress(OSError), filelock.FileLock(lock, timeout=0):
                shutil.rmtree(copy.parent)
