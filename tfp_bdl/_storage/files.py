"""JSON and array files that are written whole or not at all, and never unpickled."""

import contextlib
import io
import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any
from urllib.request import url2pathname

import numpy as np

from tfp_bdl._base import checks

_CHECKSUM = "crc32"
# A `Path` drops one of the slashes of "gs://". A single letter is a drive.
_REMOTE = re.compile(r"://|^[A-Za-z][A-Za-z0-9+.-]+:[/\\]")


class DamagedFileError(ValueError):
    """A file of a store is cut short or corrupt."""


def is_file_address(path: Any) -> bool:
    return isinstance(path, str) and path.startswith(("file://", "local://"))


def local_path(name: str, path: Any, *, or_else: str = "") -> Path:
    if is_file_address(path):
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
        if (needs_checksum or _CHECKSUM in content) and content.pop(_CHECKSUM) != _checksum(
            content
        ):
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


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content).encode())


@contextlib.contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    with _reading(path), path.open("rb") as file, zipfile.ZipFile(file) as archive:
        # No CRC covers the table of contents, where a wrong length hides an entry and a wrong name
        # shadows one. The archive's last record counts them, in 16 bits.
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
