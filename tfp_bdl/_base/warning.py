"""The package's one warning, which points at the user's own line."""

import contextlib
import inspect
import warnings
from types import FrameType

# A warning from a callback or a training step has these between it and the user's code.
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


class BayesWarning(UserWarning):
    """A result may not be what was meant. Every warning of this package is one.

    A filter makes them errors, or silences them, and leaves other packages' warnings alone:

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", BayesWarning)
    """


def warn(message: str, category: type[BayesWarning] = BayesWarning) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and not _is_the_users(frame):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def silenced() -> contextlib.AbstractContextManager[None]:
    """For work that the user has not asked for, whose warnings would only puzzle them."""
    return warnings.catch_warnings(action="ignore")


def _is_the_users(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    # AutoGraph runs a user's `tf.function` from a temporary file, whose lines tell them nothing.
    return package not in _NOT_THE_USERS and "__autograph_generated" not in frame.f_code.co_filename
