"""Keras's progress bar, shown only if the wait is noticeable."""

import math
import time

import keras

from tfp_bdl._base import checks
from tfp_bdl._base.types import Verbose

_SECONDS_BEFORE_PROGRESS = 2.0


def check_verbose(verbose: Verbose) -> Verbose:
    if verbose not in ("auto", 0, 1):
        raise ValueError(checks.message("verbose", "'auto', 0 or 1", verbose))
    return verbose


class Progress:
    """A bar over `total` units of work, or over an unknown number if that is None."""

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
