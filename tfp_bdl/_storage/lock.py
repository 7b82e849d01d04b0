"""One writer at a time. A lock ends with its process, however that ends."""

import weakref
from collections.abc import Callable
from pathlib import Path

import filelock

# Without `flock`, a first try may only clear away the lock file of a process that has ended.
_SECONDS_TO_TRY = 0.2

_held: weakref.WeakValueDictionary[Path, "Lock"] = weakref.WeakValueDictionary()


class Lock:
    """Takes a file as a lock on its directory, or raises `FileExistsError` at once.

    Args:
        path: The file.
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
        self._is_abandoned = None  # It may hold the training data.
        self._lock.release()

    def release_if_abandoned(self) -> None:
        if self._is_abandoned is not None and self._is_abandoned():
            self.release()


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
