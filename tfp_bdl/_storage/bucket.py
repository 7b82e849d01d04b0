"""A directory at an address that fsspec knows, and a local one to stage its files in."""

import contextlib
import os
import shutil
import tempfile
import uuid
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfp_bdl._base import checks, extras
from tfp_bdl._storage import files

_OBJECT_STORES = ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "oci", "oss")


def is_address(path: Any) -> bool:
    """Only a string can be one: a `Path` drops one of the slashes."""
    return isinstance(path, str) and "://" in path and not files.is_file_address(path)


class Bucket:
    """Names are relative to the address, with forward slashes."""

    def __init__(self, address: str) -> None:
        fsspec = extras.require("fsspec", "remote")
        try:
            self._system, root = fsspec.core.url_to_fs(address)
        except ValueError as error:
            rule = f"a local directory, or an address that fsspec knows ({error})"
            raise ValueError(checks.message("path", rule, address)) from error
        if not address.partition("://")[2].strip("/"):
            raise ValueError(checks.message("path", "an address with a name after `://`", address))
        self.address, self._root = address.rstrip("/"), root.rstrip("/")
        self._has_folders = address.partition("://")[0] not in _OBJECT_STORES
        self._system.invalidate_cache()
        if self._system.isfile(self._root):
            raise NotADirectoryError(f"A store is a directory, but {address} is a file.")

    def has(self, name: str) -> bool:
        self._system.invalidate_cache()  # Another process may have written it since.
        return self._system.exists(self._at(name))

    def files_in(self, folder: str) -> list[str]:
        """Their names within it; none if it is missing."""
        try:
            entries = self._system.ls(self._at(folder), detail=True)
        except FileNotFoundError:
            return []
        return [each["name"].rpartition("/")[2] for each in entries if each["type"] == "file"]

    def download(self, name: str, directory: Path) -> None:
        """A missing file is passed over, for its reader to report."""
        target = directory / name
        target.parent.mkdir(exist_ok=True)
        try:
            self._system.get_file(self._at(name), str(target))
        except FileNotFoundError:
            target.unlink(missing_ok=True)

    def upload_folder(self, folder: Path) -> None:
        if self._has_folders:  # In an object store, `makedirs` would create a misspelt bucket.
            self._system.makedirs(self._at(folder.name), exist_ok=True)
        for file in sorted(folder.iterdir()):
            self._system.put_file(str(file), self._at(f"{folder.name}/{file.name}"))

    def upload_whole(self, file: Path) -> None:
        """Under a hidden name first, since not every system hides a file that is half written."""
        partial = f".{file.name}.{uuid.uuid4().hex[:12]}.partial"
        try:
            self._system.put_file(str(file), self._at(partial))
            try:  # fsspec's own `mv`, like its `rm`, reads a name with brackets as a pattern.
                self._system.cp_file(self._at(partial), self._at(file.name))
            except NotImplementedError:  # A system that cannot copy, as SFTP, has a true rename.
                self._system.mv(self._at(partial), self._at(file.name))
        finally:
            self.discard(partial)

    def discard(self, name: str) -> None:
        """Removes a file or a folder that nothing names, if it can."""
        with contextlib.suppress(Exception):  # Each system has errors of its own.
            for path in self._system.find(self._at(name)):
                self._system.rm_file(path)
            if self._has_folders:
                self._system.rmdir(self._at(name))

    def _at(self, name: str) -> str:
        return f"{self._root}/{name}"


class Staging:
    """A temporary directory, which is removed with this object or as the process ends."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="tfp_bdl-"))
        self.close = weakref.finalize(self, _remove, self.path, os.getpid())

    @contextlib.contextmanager
    def standing_for(self, address: str) -> Iterator[None]:
        """An error inside it names the address in place of this directory, and removes that."""
        try:
            yield
        except Exception as error:
            error.args = tuple(
                each.replace(str(self.path), address) if isinstance(each, str) else each
                for each in error.args
            )
            self.close()
            raise


def _remove(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child must leave it to its parent.
        shutil.rmtree(path, ignore_errors=True)
