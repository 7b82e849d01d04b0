"""The two terms of the ELBO in Keras's logs, without the user adding a metric."""

import weakref
from typing import Any

import keras

from tfp_bdl._backend import autodiff, fitting, ops, probes, replicas
from tfp_bdl._base.types import Tensor
from tfp_bdl._model import compiled_loss
from tfp_bdl.layers import _training_checks
from tfp_bdl.layers._kl import carries_kl


class ElboLog(keras.Metric):
    """Logs a model's `nll` and its `kl`, both per example: `loss = nll + kl_weight * kl`.

    Keras collects the metrics of all layers, and of two with one name logs only the later. So each
    layer owns one of these, and all add their KL to the model's last. Each also follows whether its
    own layer's KL reaches the training loss.
    """

    def __init__(self) -> None:
        super().__init__(name="elbo")
        self._totals = {
            name: self.add_variable(shape=(), initializer="zeros", name=name)
            for name in ("kl", "nll", "examples", "steps")
        }
        self._logged: tuple[str, ...] = ()
        self._owes_kl = self._has_given_kl = False
        self._trained_model: weakref.ref[keras.Model] | None = None

    def update_state(self, *args: Any, **kwargs: Any) -> None:
        """A user's `train_step` calls it on every metric. This one is fed by `record`."""

    def reset_state(self) -> None:
        """It is a layer's only hook before the first step of every `fit`."""
        _training_checks.check_fit(probes.running_fit(), self)
        super().reset_state()

    def begin_fit(self, model: keras.Model, *, owes_kl: bool) -> None:
        """What an earlier trace showed still holds, since Keras may use that trace again."""
        if self._trained_model is not None and self._trained_model() is not model:
            self._owes_kl = self._has_given_kl = False
        self._trained_model = weakref.ref(model)
        self._owes_kl &= owes_kl

    def note_forward_pass(self) -> None:
        """Called by a layer whose posterior is trained."""
        if fitting.is_in_train_step():
            if self._trained_model is None:  # The step itself may have made the layer.
                _training_checks.check_fit(probes.running_fit(), self, is_reading=True)
            self._owes_kl = True

    def require_kl(self) -> None:
        if self._owes_kl and not self._has_given_kl:
            raise ValueError(
                "The training loss leaves out the KL of the variational layers, so their posterior "
                "would shrink to a point. In your `compute_loss` or `train_step`, add "
                "`sum(self.losses)`. Freeze any such layer that the step does not train."
            )

    def noting(self, kl: Tensor) -> Tensor:
        """The KL, which is noted as given if it reaches the loss of a training step."""
        if not fitting.is_in_train_step():
            return kl
        return autodiff.noting_use(kl, lambda: setattr(self, "_has_given_kl", True))

    def record(self, kl: Tensor, variable: keras.Variable) -> None:
        """Called by the regularizer of `variable`. It does nothing outside `compute_loss`."""
        fitting.while_scoring(lambda: self._record(kl, variable))

    def _record(self, kl: Tensor, variable: keras.Variable) -> None:
        call = probes.running_loss()
        if call is None:
            return
        # Every layer gets here once a step. Only the first does what is needed once.
        is_first = variable is next(filter(carries_kl, call.model.trainable_weights), None)
        if is_first and call.is_training:
            _training_checks.check_loss(call)
        logs = [metric for metric in call.model.metrics if isinstance(metric, ElboLog)]
        outputs = [part for part in keras.tree.flatten(call.y_pred) if ops.is_tensor(part)]
        if not logs or not outputs or outputs[0].ndim == 0:
            return
        size = ops.cast(ops.dynamic_shape(outputs[0])[0], self.dtype)
        logs[-1].add(kl=size * ops.cast(kl, self.dtype))
        if is_first:
            logs[-1].record_step(call, size)

    def result(self) -> dict[str, Tensor]:
        if fitting.is_in_train_step() or probes.running_fit():
            self.require_kl()
        examples = self._totals["examples"]
        return {
            name: keras.ops.divide_no_nan(self._totals[name], examples) for name in self._logged
        }

    def record_step(self, call: probes.LossCall, size: Tensor) -> None:
        self.add(examples=size, steps=1 / replicas.in_sync())
        likelihoods = keras.tree.flatten(compiled_loss.read(call.model))
        self._logged = ("kl",)
        with probes.skipping("Logging `nll`"):
            if None not in likelihoods and (loss := call.compiled_loss()) is not None:
                self.add(nll=size * replicas.in_sync() * ops.cast(loss, self.dtype))
                self._logged = ("kl", "nll")

    def add(self, **amounts: Any) -> None:
        for name, amount in amounts.items():
            self._totals[name].assign_add(amount)
