"""Checks on a `fit` that is starting, so that a mistake costs seconds and not the run."""

import math
from typing import Any

import keras
import numpy as np
from keras.callbacks import EarlyStopping, LearningRateScheduler, ReduceLROnPlateau

from tfp_bdl._base import warn
from tfp_bdl._data import arrays, batches_in_one_pass, count_fit_examples, fits_on_arrays
from tfp_bdl._keras import FitCall, fitting
from tfp_bdl._model import ADDED_LOSS, has_stock_loss, loss_as_object, require_compiled_likelihood
from tfp_bdl.callbacks._run import Run
from tfp_bdl.optimizers import join_fit

# MERGED habits:
# Habits from optimising with Keras that mean something else in a run that collects samples.


_OWN_RATE = "this optimizer follows a schedule, or finds its own step sizes"


def check_callbacks(run: Run) -> None:
    if any(getattr(callback, "restore_best_weights", False) for callback in _callbacks(run)):
        warn(
            "`restore_best_weights` rewinds the model's weights when training ends, but not the "
            "optimizer or the samples. This posterior is unaffected. A later `fit` would go on "
            "from the rewound weights, and not from where the chain stopped."
        )
    if _callbacks(run, LearningRateScheduler) and not run.sampling.has_settable_rate:
        raise ValueError(f"`LearningRateScheduler` cannot set the rate: {_OWN_RATE}. Remove it.")
    if _callbacks(run, ReduceLROnPlateau):
        if not run.sampling.has_settable_rate:
            warn(f"`ReduceLROnPlateau` will do nothing in this `fit`: {_OWN_RATE}.")
        elif run.sampling.num_data:
            warn(
                "A sampler's loss is on a plateau for as long as it samples, so "
                "`ReduceLROnPlateau` will shrink its steps until the draws hardly differ. Remove "
                "it, or give it a `min_lr`."
            )


def idle_plateau_callbacks(run: Run) -> None:
    """Keeps them from raising in mid-run. Each `on_train_begin` of theirs undoes it."""
    if not run.sampling.has_settable_rate:
        for callback in _callbacks(run, ReduceLROnPlateau):
            callback.cooldown_counter = math.inf


def check_early_stopping(run: Run, first_epoch: int, batches_to_first_sample: int) -> None:
    epochs = math.ceil(batches_to_first_sample / (run.batches_per_epoch or math.inf)) or math.inf
    for callback in _callbacks(run, EarlyStopping):
        earliest = max(callback.start_from_epoch, first_epoch) + max(callback.patience, 1) + 1
        if earliest < first_epoch + epochs and batches_to_first_sample > earliest - first_epoch:
            warn(
                f"`EarlyStopping` can end this run after epoch {earliest}, but the first sample is "
                f"{batches_to_first_sample} batches away. The loss does not keep falling in a run "
                "that samples, so remove the callback, or raise its `start_from_epoch`."
            )


def check_weights(fit: FitCall, model: keras.Model) -> None:
    """Of a sampler's examples."""
    if any(weight != 1 for weight in (fit.class_weight or {}).values()):
        warn(
            "`class_weight` counts each example that many times, so the posterior predicts for "
            "other class frequencies than the data's, and its probabilities are not calibrated. "
            "Leave it out, and weigh the classes when you decide, by moving the threshold."
        )
    losses = map(loss_as_object, keras.tree.flatten(model.loss))
    reductions = [getattr(loss, "reduction", None) for loss in losses]
    if fit.is_weighted and "mean_with_sample_weight" in reductions:
        raise ValueError(
            "`reduction='mean_with_sample_weight'` divides by each batch's total weight, so the "
            "weights do not count examples, and the posterior would have another width. Use the "
            "default reduction, or a loss from `tfp_bdl.likelihoods`."
        )


def _callbacks(run: Run, kind: type = object) -> list[Any]:
    return [each for each in (run.fit.callbacks if run.fit else []) if isinstance(each, kind)]


# MERGED preflight


def check_run(run: Run, *, trusts_loss: bool) -> None:
    """With `trusts_loss` the compiled loss goes unchecked, as the user has given a likelihood."""
    is_sampler = run.sampling.num_data is not None
    if run.fit is not None:
        _check_arrays(run.fit)
        join_fit(run.fit)
        _ = run.fit.is_weighted  # Now, while no thread of `fit` is reading the data.
        check_callbacks(run)
        if is_sampler:
            check_weights(run.fit, run.model)
    if is_sampler and not trusts_loss:
        require_compiled_likelihood(run.model)
        if has_stock_loss(run.model):
            require_compiled_likelihood(run.model, _symbolic_outputs(run.model, run.fit))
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
    if num_data and (count := count_fit_examples(run.fit)):
        bounds = count, count
    if not (size := run.measure_batch_size()):
        return bounds
    run.batch_size = round(size)
    if num_data and not bounds and (num_batches := batches_in_one_pass(run.fit)):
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
    if fits_on_arrays(fit.x):
        arrays.count_examples(x=arrays.as_arrays("x", fit.x), y=arrays.as_arrays("y", fit.y))


def _symbolic_outputs(model: keras.Model, fit: FitCall | None) -> Any:
    if getattr(model, "outputs", None):
        return model.outputs[0] if isinstance(model, keras.Sequential) else model.output
    return None if fit is None else fitting.output_specs(model, fit)
