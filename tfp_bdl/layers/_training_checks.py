"""Refusing to train variational layers towards anything but the posterior that they state."""

# ruff: noqa: SLF001

import keras

from tfp_bdl import priors
from tfp_bdl._backend import probes
from tfp_bdl._backend.probes import FitCall
from tfp_bdl._model import compiled_loss
from tfp_bdl._model.watching import Watcher
from tfp_bdl.layers._variational import variational_layers


def check_fit(fit: FitCall | None, asking: keras.Metric, *, is_reading: bool = False) -> None:
    """Checks all the model's layers, the first time that the log of one is `asking` in this `fit`.

    `is_reading` is that of `Watcher.check_num_data`.
    """
    if fit is None or (watcher := Watcher.of(fit)) is None or not watcher.is_first(asking):
        return
    for layer in variational_layers(fit.model):
        if layer._log is not asking and not watcher.is_first(layer._log):
            continue
        layer._log.begin_fit(fit.model, owes_kl=layer._trains_posterior)
        if layer._trains_posterior:
            if not is_reading and getattr(layer, "use_mean", False):  # A trace cannot read it.
                raise ValueError(
                    f"The layer {layer.name!r} uses its means, so training would leave its scales "
                    "at the prior's. Set `use_mean = False`, or freeze it."
                )
            watcher.check_num_data(layer.num_data, is_reading=is_reading)
            # A `train_step` of the user's need not ask its metrics for their results.
            watcher.after_first_call.append(layer._log.require_kl)


def check_loss(call: probes.LossCall) -> None:
    layers = [layer for layer in variational_layers(call.model) if layer._trains_posterior]
    for layer in layers:
        priors.require_unconstrained(layer._random_weights())
    if layers and (found := compiled_loss.objection(call.model, call.y_pred, trusts_own=True)):
        raise ValueError(f"{found.problem} Received: {found.received}")
