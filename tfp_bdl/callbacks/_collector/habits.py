"""Habits from optimising with Keras that mean something else in a run that collects samples."""

import math
from typing import Any

import keras
from keras.callbacks import EarlyStopping, LearningRateScheduler, ReduceLROnPlateau

from tfp_bdl._backend.probes import FitCall
from tfp_bdl._base.warning import warn
from tfp_bdl._model import compiled_loss
from tfp_bdl.callbacks._run import Run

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
    losses = map(compiled_loss.as_object, keras.tree.flatten(model.loss))
    reductions = [getattr(loss, "reduction", None) for loss in losses]
    if fit.is_weighted and "mean_with_sample_weight" in reductions:
        raise ValueError(
            "`reduction='mean_with_sample_weight'` divides by each batch's total weight, so the "
            "weights do not count examples, and the posterior would have another width. Use the "
            "default reduction, or a loss from `tfp_bdl.likelihoods`."
        )


def _callbacks(run: Run, kind: type = object) -> list[Any]:
    return [each for each in (run.fit.callbacks if run.fit else []) if isinstance(each, kind)]
