"""What a `fit` needs at its start if it has one of our optimizers or callbacks."""

import functools
from typing import Any

import keras

from tfp_bdl._backend import fitting, probes
from tfp_bdl._backend.probes import FitCall
from tfp_bdl._backend.variables import steps_taken
from tfp_bdl._base import seeding
from tfp_bdl._base.warning import warn
from tfp_bdl._model.watching import Watcher


def join(fit: FitCall | None, *, is_reading: bool = False) -> None:
    """Protects the weights; for a sampler, also checks `num_data` and gives it fresh batches.

    It acts once in each `fit`. `is_reading` is that of `Watcher.check_num_data`.
    """
    if fit is None or (watcher := Watcher.of(fit)) is None or not watcher.is_first(join):
        return
    optimizer = unwrapped(fit.model.optimizer)
    if (num_data := getattr(optimizer, "num_data", None)) is None:
        return
    _join_later_fits(fit.model)
    watcher.check_num_data(num_data, is_reading=is_reading)
    if fit.has_arrays and (fit.num_batches or 0) > 1:
        _shuffle_afresh(fit, optimizer)


def unwrapped(optimizer: keras.Optimizer) -> keras.Optimizer:
    """The optimizer itself, also inside the wrapper that `mixed_float16` puts around it."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def _shuffle_afresh(fit: FitCall, sampler: Any) -> None:
    """One order in every epoch would shift the posterior's mean.

    Each order is a function of the seed and the step, so a resumed run has the same ones.
    """
    if fit.shuffle and fit.shuffle != "batch":
        fitting.reshuffle(fit, lambda: seeding.derive(sampler.seed, steps_taken(sampler)))
    else:
        warn(
            f"With `shuffle={fit.shuffle!r}` every epoch has the same batches of the arrays, which "
            "biases a sampler. Leave `shuffle` out."
        )


def _join_later_fits(model: keras.Model) -> None:
    """A step that is already traced does not call its optimizer, but each epoch calls this."""
    vars(model).setdefault("reset_metrics", functools.partial(_reset_metrics, model))


def _reset_metrics(model: keras.Model) -> None:
    join(probes.running_fit())
    type(model).reset_metrics(model)
