"""One writer at a time. The system drops the lock when its process ends, however it ends."""

import contextlib
import os
import weakref
from collections.abc import Callable
from pathlib import Path

from tfp_bdl._base.warning import warn

with contextlib.suppress(ImportError):
    import fcntl

_held: weakref.WeakValueDictionary[Path, "Lock"] = weakref.WeakValueDictionary()


class Lock:
    """Takes an empty file as a lock on its directory, or raises `FileExistsError` at once.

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
        self._is_abandoned, file = is_abandoned, path.open("ab")
        self._close = weakref.finalize(self, file.close)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.release()
            raise FileExistsError(
                f"Another run is writing to {path.parent}. Give each run a directory of its own, "
                "and pool their samples with `Posterior.merge`; or end the other run's process."
            ) from None
        except (NameError, OSError):
            message = f"{path.parent} cannot be locked here, so let only one run write to it."
            warn(message)
        _held[path] = self

    def release(self) -> None:
        self._is_abandoned = None  # It may hold the training data.
        self._close()

    def release_if_abandoned(self) -> None:
        if self._is_abandoned is not None and self._is_abandoned():
            self.release()


def _release_in_child() -> None:
    """A forked child shares the parent's open files, and would hold its locks after it ended."""
    for lock in list(_held.values()):
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)
