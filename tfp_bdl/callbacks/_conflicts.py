"""A collector's checks on a `fit` that is starting, so that a mistake does not cost the run.

Several habits from optimising with Keras mean something else in a run that collects samples.
"""

import math
from pathlib import Path

import keras
import numpy as np
from keras.callbacks import EarlyStopping, LearningRateScheduler, ReduceLROnPlateau

from tfp_bdl._base import checks, warn
from tfp_bdl._data import arrays, batches_in_one_pass, count_fit_examples, fits_on_arrays
from tfp_bdl._keras import FitCall, fitting
from tfp_bdl._model import ADDED_LOSS, has_stock_loss, loss_as_object, require_compiled_likelihood
from tfp_bdl.callbacks._run import Run
from tfp_bdl.optimizers import join_fit

_OWN_RATE = "this optimizer follows a schedule, or finds its own step sizes"


def check_run(run: Run, directory: Path | None, *, trusts_loss: bool) -> None:
    """With `trusts_loss` the compiled loss goes unchecked, as the user has given a likelihood."""
    is_sampler = run.sampling.num_data is not None
    if run.fit is not None:
        _check_arrays(run.fit)
        join_fit(run.fit)
        _ = run.fit.is_weighted  # It is read now, while no thread of `fit` is reading the data.
        _check_callbacks(run)
        if is_sampler:
            _check_weights(run.fit, run.model)
    if is_sampler and not trusts_loss:
        require_compiled_likelihood(run.model)
        if has_stock_loss(run.model):
            require_compiled_likelihood(run.model, run.symbolic_outputs())
    run.sampling.check()
    if run.backup is not None:
        _check_backup(run.backup, directory)


def check_first_batch(run: Run, batch_size: float | None) -> tuple[int, int] | None:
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
    if not batch_size:
        return bounds
    if num_data and not bounds and (num_batches := batches_in_one_pass(run.fit)):
        # The last batch may be short.
        bounds = round(max(num_batches - 1, 1) * batch_size), round(num_batches * batch_size)
    run.sampling.check_batch_size(batch_size)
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


def idle_plateau_callbacks(run: Run) -> None:
    """Stops `ReduceLROnPlateau` from raising in mid-run. Its `on_train_begin` undoes this."""
    if not run.sampling.has_settable_rate:
        for callback in run.callbacks_of_type(ReduceLROnPlateau):
            callback.cooldown_counter = math.inf


def check_early_stopping(run: Run, first_epoch: int, batches_to_first_sample: int) -> None:
    """Warns if `EarlyStopping` could end the run before its first sample."""
    epochs = math.ceil(batches_to_first_sample / (run.batches_per_epoch or math.inf)) or math.inf
    for callback in run.callbacks_of_type(EarlyStopping):
        earliest = max(callback.start_from_epoch, first_epoch) + max(callback.patience, 1) + 1
        if earliest < first_epoch + epochs and batches_to_first_sample > earliest - first_epoch:
            warn(
                f"`EarlyStopping` can end this run after epoch {earliest}, but the first sample is "
                f"{batches_to_first_sample} batches away. The loss does not keep falling in a run "
                "that samples, so remove the callback, or raise its `start_from_epoch`."
            )


def _check_callbacks(run: Run) -> None:
    if any(getattr(callback, "restore_best_weights", False) for callback in run.callbacks):
        warn(
            "`restore_best_weights` rewinds the model's weights when training ends, but not the "
            "optimizer or the samples. This posterior is unaffected. A later `fit` would go on "
            "from the rewound weights, and not from where the chain stopped."
        )
    if run.callbacks_of_type(LearningRateScheduler) and not run.sampling.has_settable_rate:
        raise ValueError(f"`LearningRateScheduler` cannot set the rate: {_OWN_RATE}. Remove it.")
    if run.callbacks_of_type(ReduceLROnPlateau):
        if not run.sampling.has_settable_rate:
            warn(f"`ReduceLROnPlateau` will do nothing in this `fit`: {_OWN_RATE}.")
        elif run.sampling.num_data:
            warn(
                "A sampler's loss is on a plateau for as long as it samples, so "
                "`ReduceLROnPlateau` will shrink its steps until the draws hardly differ. Remove "
                "it, or give it a `min_lr`."
            )


def _check_weights(fit: FitCall, model: keras.Model) -> None:
    """Class and sample weights change the posterior that a sampler draws from."""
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


def _check_backup(backup: keras.callbacks.BackupAndRestore, directory: Path | None) -> None:
    if backup.save_freq != "epoch":
        rule = "'epoch': Keras would rerun the whole epoch from its middle, and cycles would slip"
        raise ValueError(checks.message("save_freq", rule, backup.save_freq))
    if directory is None:
        rule = "given if the run is backed up, or a resumed run would lack its earlier samples"
        raise ValueError(checks.message("directory", rule, directory))
    is_inside = directory.resolve().is_relative_to(Path(backup.backup_dir).resolve())
    if is_inside and backup.delete_checkpoint:
        rule = "outside the backup's, which is deleted when training ends"
        raise ValueError(checks.message("directory", rule, str(directory)))


def _check_arrays(fit: FitCall) -> None:
    if fits_on_arrays(fit.x):
        arrays.count_examples(x=arrays.as_arrays("x", fit.x), y=arrays.as_arrays("y", fit.y))
