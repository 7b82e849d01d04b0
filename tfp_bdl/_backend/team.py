"""Processes that work together. The twins in `replicas` say who they are, and carry their bytes."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import keras
import numpy as np

_Result = TypeVar("_Result")
# An error reaches the other processes as the first of these that it is.
_ERRORS = (
    *(KeyboardInterrupt, MemoryError, ImportError, FloatingPointError, NotImplementedError),
    *(FileExistsError, FileNotFoundError, NotADirectoryError, OSError, TypeError, ValueError),
)


class Team:
    """Processes that make the same calls, in the same order. As it stands, it is one process.

    Attributes:
        index: This process's number. The chief's is 0.
        are_in_step: Whether they take each training step together.
        has_parted: Whether a process is known to have left, so that nobody may wait for it.
    """

    count, index, are_in_step, has_parted = 1, 0, False, False

    @property
    def are_several(self) -> bool:
        return self.count > 1

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    def own_share(self, items: Sequence[_Result]) -> Sequence[_Result]:
        """The independent jobs that fall to this process. Processes in step all do each."""
        return items if self.are_in_step else items[self.index :: self.count]

    def exchange(self, content: bytes) -> list[bytes]:
        """Waits for every process's `content`."""
        return [content]

    def ask_to_stop(self) -> None:
        """Asks the others to end their work early. They look when they like."""

    def is_asked_to_stop(self) -> bool:
        return False

    def leave(self, error: BaseException) -> None:
        """Makes the others raise `error` in place of waiting, if the backend can tell them."""
        self.has_parted = True

    @contextlib.contextmanager
    def leaving_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.leave(error)
            raise

    def gather(self, value: Any) -> list[Any]:
        """Every process's `value`, as JSON."""
        return list(map(json.loads, self.exchange(json.dumps(value).encode())))

    def wait(self) -> None:
        """Waits for the others, unless one has left."""
        if not self.has_parted:
            self.exchange(b"")

    def wait_or_stop(self) -> bool:
        """A long wait. A first Ctrl-C in it asks the others to stop, and makes the result True."""
        self.wait()
        return False

    def from_chief(self, value: _Result) -> _Result:
        """The chief's `value`, as JSON if there are several processes."""
        return self.on_chief(lambda: value)

    def on_each(self, function: Callable[[], _Result]) -> list[_Result]:
        """Runs `function`. Every process gets all the results, as JSON, or else an error."""
        if not self.are_several:
            return [function()]
        try:
            result = json.dumps({"result": function()}).encode()
        except (Exception, KeyboardInterrupt) as error:
            self.gather(self.describe(error))
            raise
        outcomes = list(map(json.loads, self.exchange(result)))
        for outcome in outcomes:
            if "error" in outcome:
                raise self.rebuild(outcome)
        return [outcome["result"] for outcome in outcomes]

    def on_chief(self, function: Callable[[], _Result]) -> _Result:
        """Runs `function` on the chief. Every process gets its result, as JSON, or its error."""
        results: list[Any] = self.on_each(function if self.is_chief else lambda: None)
        return results[0]

    def copy_from_chief(self, variables: Iterable[keras.Variable]) -> None:
        """Gives every process the chief's values. Outside a step, `assign` changes only its own."""
        if not self.are_several:
            return
        for variable in variables:
            value = np.asarray(variable.numpy())
            chiefs = self.exchange(value.tobytes() if self.is_chief else b"")[0]
            variable.assign(np.frombuffer(chiefs, value.dtype).reshape(value.shape).copy())

    def describe(self, error: BaseException) -> dict[str, str]:
        """The JSON from which another process can `rebuild` this one's error."""
        kind = next((each for each in _ERRORS if isinstance(error, each)), RuntimeError)
        place = "the chief" if self.is_chief else f"process {self.index}"
        text = str(error) if type(error) is kind else f"{type(error).__name__}: {error}"
        return {"error": kind.__name__, "message": f"On {place}: {text}"}

    @staticmethod
    def rebuild(description: dict[str, str]) -> BaseException:
        kind = {each.__name__: each for each in _ERRORS}.get(description["error"], RuntimeError)
        return kind(description["message"])
