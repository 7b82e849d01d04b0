"""What the package tells the user while it works: warnings and progress bars."""

import contextlib
import inspect
import math
import time
import warnings
from types import FrameType

import keras

from tfp_bdl._base import checks
from tfp_bdl._base.types import Verbose

# The packages whose frames can lie between the user's code and a warning.
_NOT_THE_USERS = {
    "tfp_bdl",
    "keras",
    "jax",
    "tensorflow",
    "tensorflow_probability",
    "contextlib",
    "functools",
    "optree",
}
_SECONDS_BEFORE_PROGRESS = 2.0


class BayesWarning(UserWarning):
    """The class of all tfp_bdl's warnings, each of which says that a result may be unintended.

    Filter on it to turn these warnings into errors, or to silence them, without affecting others:

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", BayesWarning)
    """


def warn(message: str, category: type[BayesWarning] = BayesWarning) -> None:
    """Warns, pointing at the innermost line of the user's own code."""
    frame, level = inspect.currentframe(), 1
    while frame and not _is_the_users(frame):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def silenced() -> contextlib.AbstractContextManager[None]:
    """Silences the warnings of internal work, which would only puzzle the user."""
    return warnings.catch_warnings(action="ignore")


def check_verbose(verbose: Verbose) -> Verbose:
    if verbose not in ("auto", 0, 1):
        raise ValueError(checks.message("verbose", "'auto', 0 or 1", verbose))
    return verbose


class Progress:
    """Keras's progress bar over `total` units of work, or over an unknown number if that is None.

    With `verbose="auto"` it appears only once the wait has become noticeable.
    """

    def __init__(self, verbose: Verbose, total: int | None, *, unit: str, title: str = "") -> None:
        delay = {"auto": _SECONDS_BEFORE_PROGRESS, 0: math.inf, 1: 0}[check_verbose(verbose)]
        self._show_at = time.monotonic() + delay
        self._bar = keras.utils.Progbar(total, unit_name=unit)
        self._title, self._done, self._is_shown = title, 0, False

    def advance(self, units: int = 1) -> None:
        self._done += units
        if time.monotonic() < self._show_at:
            return
        if self._title and not self._is_shown:
            print(self._title)
        self._is_shown = True
        self._bar.update(self._done, finalize=False)

    def move_to(self, done: int) -> None:
        self.advance(done - self._done)

    def finish(self) -> None:
        if self._is_shown:
            self._bar.target = self._done
            self._bar.update(self._done, finalize=True)


def _is_the_users(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    # AutoGraph runs a user's `tf.function` from a temporary file, whose lines tell them nothing.
    return package not in _NOT_THE_USERS and "__autograph_generated" not in frame.f_code.co_filename
