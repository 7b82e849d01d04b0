"""What a run keeps on disk so that it can resume: `backup.npz`, and a store's `start.json`.

`sample`, `SampleCollector` and `BackupAndRestore` share these. docs/reference/store.md has the
format.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfp_bdl._base import checks
from tfp_bdl._model import Identity, change_between
from tfp_bdl._store import (
    CHECKPOINT,
    Chain,
    ChainFolder,
    Store,
    read_arrays,
    read_header,
    write_arrays,
)
from tfp_bdl.likelihoods import Likelihoods

_VERSION = 1


class Checkpoint:
    """A directory's `backup.npz`: a JSON header and a list of arrays, replaced as a whole."""

    def __init__(self, directory: Path, *, after_write: Callable[[], None] = lambda: None) -> None:
        self.path, self._after_write = directory / CHECKPOINT, after_write

    def read_header(self) -> dict[str, Any] | None:
        """None if there is no checkpoint yet."""
        if not self.path.exists():
            return None
        header = read_header(self.path)
        if header.get("version", 1) > _VERSION:
            raise ValueError(f"{self.path} is from a newer version. Upgrade tfp_bdl.")
        return header

    def read_arrays(self) -> list[np.ndarray]:
        arrays = read_arrays(self.path)
        return [arrays[number] for number in range(len(arrays))]

    def write(self, header: dict[str, Any], values: Sequence[Any]) -> None:
        """`values` may be variables or tensors, which are copied one at a time."""
        write_arrays(self.path, dict(enumerate(values)), header | {"version": _VERSION})
        self._after_write()


class RunStore:
    """The store that a run streams its draws to.

    A run first notes its identity in `start.json`, with `begin`. The directory becomes a store only
    with `create`, so a run that is killed between the two leaves nothing to load.
    """

    def __init__(self, store: Store) -> None:
        self.store = store

    def begin(self, start: dict[str, Any]) -> None:
        self.store.remove_empty_folders()
        self.store.write_start(start)

    def create(
        self,
        chains: Sequence[Chain],
        likelihood: Likelihoods,
        run: Any = None,
        *,
        after: Sequence[ChainFolder] = (),
    ) -> list[ChainFolder]:
        """Makes a folder for each chain, `after` the kept ones. `run` is a collector's run."""
        folders = [self.store.new_folder() for _ in chains]
        for folder, chain in zip(folders, chains, strict=True):
            folder.describe(chain, is_markov=True, run=run)
        self.store.commit([*after, *folders], likelihood)
        return folders

    def require_same(self, stored: Identity, current: Identity, rule: str) -> None:
        """Refuses a run that differs from the stored one. What differs is appended to `rule`."""
        if change := change_between(stored, current):
            raise self.refusal(f"{rule} {change}")

    def refusal(self, rule: str) -> FileExistsError:
        return FileExistsError(checks.message("directory", rule, str(self.store.path)))


class RunDirectory(RunStore):
    """A run's store with one writer. It is locked until it is closed.

    Args:
        path: The directory.
        has_ended: Tells whether the run is over, if it can end without a call of `close`.
    """

    def __init__(self, path: Path, *, has_ended: Callable[[], bool] | None = None) -> None:
        super().__init__(Store(path))
        self._lock = self.store.lock(is_abandoned=has_ended)

    def close(self) -> None:
        self._lock.release()
