"""Checks on a `fit` that is starting, so that a mistake costs seconds and not the run."""

from typing import Any

import keras
import numpy as np

from tfp_bdl._backend import fitting
from tfp_bdl._backend.probes import FitCall
from tfp_bdl._base.warning import warn
from tfp_bdl._data import arrays, fitted
from tfp_bdl._model import compiled_loss
from tfp_bdl._model.substitution import ADDED_LOSS
from tfp_bdl.callbacks._collector import habits
from tfp_bdl.callbacks._run import Run
from tfp_bdl.optimizers import _in_fit


def check_run(run: Run, *, trusts_loss: bool) -> None:
    """With `trusts_loss` the compiled loss goes unchecked, as the user has given a likelihood."""
    is_sampler = run.sampling.num_data is not None
    if run.fit is not None:
        _check_arrays(run.fit)
        _in_fit.join(run.fit)
        _ = run.fit.is_weighted  # Now, while no thread of `fit` is reading the data.
        habits.check_callbacks(run)
        if is_sampler:
            habits.check_weights(run.fit, run.model)
    if is_sampler and not trusts_loss:
        compiled_loss.require_likelihood(run.model)
        if compiled_loss.has_stock_loss(run.model):
            compiled_loss.require_likelihood(run.model, _symbolic_outputs(run.model, run.fit))
    run.sampling.check()


def check_first_batch(run: Run) -> tuple[int, int] | None:
    """Warns of a sampler that does not suit the data or the loss, once the first call is over.

    Returns the least and the most examples that the data can hold, if they are known.
    """
    num_data, bounds = run.sampling.num_data, None
    if num_data and fitting.has_added_loss(run.model):
        warn(ADDED_LOSS)
    if run.fit is None:
        return None
    if num_data and (count := fitted.count_examples(run.fit)):
        bounds = count, count
    if not (size := run.measure_batch_size()):
        return bounds
    run.batch_size = round(size)
    if num_data and not bounds and (num_batches := fitted.batches_in_one_pass(run.fit)):
        # The last batch may be short.
        bounds = round(max(num_batches - 1, 1) * size), round(num_batches * size)
    run.sampling.check_batch_size(size)
    return bounds


def check_alignment(offsets: np.ndarray, steps_per_epoch: int | None, steps_per_call: int) -> None:
    """Refuses samples, `offsets` steps from now, that fall inside a call of several steps."""
    within_epoch = offsets % steps_per_epoch if steps_per_epoch else offsets
    missed = offsets[within_epoch % steps_per_call != 0]
    if missed.size:
        raise ValueError(
            "With `steps_per_execution` a sample can only be taken that many steps apart, counted "
            f"from the start of an epoch, but samples are planned after {missed[:3].tolist()} "
            "steps. Lower it or `samples_per_cycle`, so that each sample has a call of its own; "
            "or make `every` and `burn_in` multiples of it. "
            f"Received: steps_per_execution={steps_per_call}"
        )


def _check_arrays(fit: FitCall) -> None:
    if fitted.are_arrays(fit.x):
        arrays.count_examples(x=arrays.as_arrays("x", fit.x), y=arrays.as_arrays("y", fit.y))


def _symbolic_outputs(model: keras.Model, fit: FitCall | None) -> Any:
    if getattr(model, "outputs", None):
        return model.outputs[0] if isinstance(model, keras.Sequential) else model.output
    return None if fit is None else fitting.output_specs(model, fit)
