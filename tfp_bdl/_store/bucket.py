"""Copying files to and from an address that fsspec knows."""

import contextlib
import uuid
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any

from tfp_bdl._backend import late
from tfp_bdl._base import checks

_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oci", "oss")
_REQUESTS_AT_ONCE = 16


class Bucket:
    """A directory at an address. Names are relative to it, with forward slashes.

    Files are copied singly. fsspec's recursive `get` and `put` would read an address with brackets
    as a pattern, and would buffer over a hundred files at once.

    Args:
        address: Where it is.
        argument: What the user calls the address, for errors.

    Attributes:
        threads: How many may use it at once. A system such as SFTP has a single connection.
    """

    def __init__(self, address: str, argument: str = "path") -> None:
        fsspec = late.require_extra("fsspec", "remote")
        try:
            self._system, root = fsspec.core.url_to_fs(address)
        except ValueError as error:
            rule = f"a local directory, or an address that fsspec knows ({error})"
            raise ValueError(checks.message(argument, rule, address)) from error
        if not address.partition("://")[2].strip("/"):
            rule = "an address with a name after `://`"
            raise ValueError(checks.message(argument, rule, address))
        self.address, self._root = address.rstrip("/"), root.rstrip("/")
        self.threads = _REQUESTS_AT_ONCE if self._system.async_impl else 1
        self._has_folders = address.partition("://")[0] not in _OBJECT_STORES
        # fsspec's own `mv` is a copy and an `rm`, which reads a name with brackets as a pattern.
        self._can_rename = type(self._system).mv is not fsspec.AbstractFileSystem.mv
        self._system.invalidate_cache()
        if self._system.isfile(self._root):
            raise NotADirectoryError(f"A store is a directory, but {address} is a file.")

    def has(self, name: str) -> bool:
        self._system.invalidate_cache()  # Another process may have written it since.
        return self._system.exists(self._at(name))

    def read(self, name: str) -> bytes | None:
        self._system.invalidate_cache()
        try:
            return self._system.cat_file(self._at(name))
        except FileNotFoundError:
            return None

    def write(self, name: str, content: bytes) -> None:
        self._make_folder(self._root)
        self._system.pipe_file(self._at(name), content)

    def list_folders(self, folders: Iterable[str], is_wanted: Callable[[str], bool]) -> list[str]:
        """The files of these folders whose own names are wanted. A folder need not exist."""

        def files_in(folder: str) -> list[str]:
            try:  # `find` would take a folder that cannot be listed for an empty one.
                entries = self._system.ls(self._at(folder), detail=True)
            except FileNotFoundError:
                return []
            names = [each["name"].rpartition("/")[2] for each in entries if each["type"] == "file"]
            return [f"{folder}/{name}" for name in filter(is_wanted, names)]

        self._system.invalidate_cache()
        return [name for names in self._map(files_in, folders) for name in names]

    def download(self, names: Iterable[str], directory: Path) -> None:
        """Skips a missing file, which the store's reader then reports."""

        def download_file(name: str) -> None:
            target = directory / name
            target.parent.mkdir(exist_ok=True)
            try:
                self._system.get_file(self._at(name), str(target))
            except FileNotFoundError:
                target.unlink(missing_ok=True)

        self._system.invalidate_cache()
        self._map(download_file, names)

    def upload_folders(self, folders: Sequence[Path]) -> None:
        """For folders that no manifest names yet."""

        def upload(file: Path) -> None:
            self._system.put_file(str(file), self._at(f"{file.parent.name}/{file.name}"))

        for folder in folders:
            self._make_folder(self._at(folder.name))
        self._map(upload, [file for folder in folders for file in sorted(folder.iterdir())])

    def upload_whole(self, file: Path, name: str) -> None:
        """Only an object store never shows a half-written file. Others get a hidden one first."""
        if not self._has_folders:
            self._system.put_file(str(file), self._at(name))
            return
        folder, slash, own = name.rpartition("/")
        partial = f"{folder}{slash}.{own}.{uuid.uuid4().hex[:12]}.partial"
        try:
            self._system.put_file(str(file), self._at(partial))
            move = self._system.mv if self._can_rename else self._system.cp_file
            move(self._at(partial), self._at(name))
        finally:
            with contextlib.suppress(Exception):  # Each system has errors of its own.
                self.remove(partial)

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._system.rm_file(self._at(name))

    def discard(self, folder: str) -> None:
        """Removes a folder that the manifest does not name. A failure is harmless."""
        with contextlib.suppress(Exception):
            for path in self._system.find(self._at(folder)):
                self._system.rm_file(path)
            if self._has_folders:
                self._system.rmdir(self._at(folder))

    def _make_folder(self, path: str) -> None:
        if self._has_folders:  # In an object store, `makedirs` would create a misspelt bucket.
            self._system.makedirs(path, exist_ok=True)

    def _map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        with futures.ThreadPoolExecutor(self.threads) as pool:
            return list(pool.map(function, items))

    def _at(self, name: str) -> str:
        return f"{self._root}/{name}"
