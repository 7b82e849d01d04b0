"""Preparing batches beside the steps, on a pool's thread or on the one that called `sample`."""

import contextlib
import queue
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent import futures
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_SECONDS_BETWEEN_REPORTS = 0.2


def prefetched(items: Iterator[_Item], reader: futures.Executor) -> Iterator[_Item]:
    """`reader` gets each item while the one before it is used. They end early if it shuts down."""
    coming = reader.submit(next, items, None)
    while (item := coming.result()) is not None:
        coming = reader.submit(next, items, None)
        yield item


class CallersThread(futures.Executor):
    """Runs other threads' tasks on the thread that calls `work_until`.

    A task's error is raised on that thread. Its future's result is then None, as is that of any
    task that has not run by `shutdown`.
    """

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], Any]] = queue.SimpleQueue()
        self._open: set[futures.Future[Any]] = set()
        self._lock, self._is_shut = threading.Lock(), False

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        future: futures.Future[Any] = futures.Future()

        def task() -> None:
            future.set_result(function(*args, **kwargs))
            self._open.discard(future)

        with self._lock:
            if self._is_shut:
                future.set_result(None)
            else:
                self._open.add(future)
                self._tasks.put(task)
        return future

    def work_until(self, jobs: Collection[futures.Future[Any]], report: Callable[[], None]) -> None:
        """Returns once all the jobs are done, or raises the first one's error."""
        for job in jobs:
            job.add_done_callback(lambda done: self._tasks.put(done.result))
        while not all(job.done() for job in jobs):
            try:
                task = self._tasks.get(timeout=_SECONDS_BETWEEN_REPORTS)
            except queue.Empty:
                pass
            else:
                task()
            report()
        for job in jobs:
            job.result()
        report()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._is_shut = True
        for future in list(self._open):
            with contextlib.suppress(futures.InvalidStateError):  # Ctrl-C came just after its end.
                future.set_result(None)
