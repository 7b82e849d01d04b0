"""The two terms of the ELBO in Keras's logs, without the user adding a metric."""

from typing import Any

import keras

from tfp_bdl._backend import autodiff, fitting, ops, probes, replicas
from tfp_bdl._base import checks
from tfp_bdl._base.types import Tensor
from tfp_bdl._base.warning import warn
from tfp_bdl._data import fitted
from tfp_bdl._model import compiled_loss
from tfp_bdl.layers._kl import carries_kl
from tfp_bdl.layers._variational import variational_layers


class ElboLog(keras.Metric):
    """Logs a model's `nll` and its `kl`, both per example: `loss = nll + kl_weight * kl`.

    Keras collects the metrics of all layers, and of two with one name logs only the later. So each
    layer owns one of these, and all add their KL to the model's last.
    """

    def __init__(self, num_data: int) -> None:
        super().__init__(name="elbo")
        self._num_data = num_data
        self._totals = {
            name: self.add_variable(shape=(), initializer="zeros", name=name)
            for name in ("kl", "nll", "examples", "steps")
        }
        self._logged: tuple[str, ...] = ()
        self._owes_kl = self._has_given_kl = False

    def update_state(self, *args: Any, **kwargs: Any) -> None:
        """A user's `train_step` calls it on every metric. This one is fed by `record`."""

    def note_forward_pass(self) -> None:
        """Called by a layer with weights to train."""
        self._owes_kl = self._owes_kl or fitting.is_in_train_step()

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
        logs = [metric for metric in call.model.metrics if isinstance(metric, ElboLog)]
        outputs = [part for part in keras.tree.flatten(call.y_pred) if ops.is_tensor(part)]
        if not logs or not outputs or outputs[0].ndim == 0:
            return
        size = ops.cast(ops.dynamic_shape(outputs[0])[0], self.dtype)
        logs[-1].add(kl=size * ops.cast(kl, self.dtype))
        # Every layer gets here once a step. Only the first counts the examples and the NLL.
        if variable is next(filter(carries_kl, call.model.trainable_weights)):
            logs[-1].record_step(call, size)

    def result(self) -> dict[str, Tensor]:
        if self._owes_kl and not self._has_given_kl:
            warn(
                "The training loss leaves out the KL of the variational layers, so their posterior "
                "will shrink to a point. In your `compute_loss` or `train_step`, add "
                "`sum(self.losses)`."
            )
        if self._logged and ops.has_value(self._totals["steps"].value + 0):
            self._check_num_data()
        examples = self._totals["examples"]
        return {
            name: keras.ops.divide_no_nan(self._totals[name], examples) for name in self._logged
        }

    def record_step(self, call: probes.LossCall, size: Tensor) -> None:
        self.add(examples=size, steps=1 / replicas.in_sync())
        if not self._logged:
            _warn_of_stock_loss(call.model)
            _warn_of_misuse(call.model)
        likelihoods = keras.tree.flatten(compiled_loss.read(call.model))
        self._logged = ("kl",)
        with probes.skipping("Logging `nll`"):
            if None not in likelihoods and (loss := call.compiled_loss()) is not None:
                self.add(nll=size * replicas.in_sync() * ops.cast(loss, self.dtype))
                self._logged = ("kl", "nll")

    def add(self, **amounts: Any) -> None:
        for name, amount in amounts.items():
            self._totals[name].assign_add(amount)

    def _check_num_data(self) -> None:
        """At the end of an epoch of `fit`, when the size of the data has become known."""
        if (fit := probes.running_fit()) is None:
            return
        with probes.skipping("The check of `num_data`"):
            if fitted.check_exact_size(fit, self._num_data):
                return
            if fitted.batches_in_one_pass(fit) == round(float(self._totals["steps"].numpy())):
                seen = round(float(self._totals["examples"].numpy()))
                checks.warn_of_num_data(self._num_data, seen, seen)


def _warn_of_misuse(model: keras.Model) -> None:
    layers = variational_layers(model)
    seeds = [layer.seed for layer in layers]
    if alike := [layer.name for layer in layers if seeds.count(layer.seed) > 1]:
        warn(
            f"The layers {alike} share a `seed`, and so their noise, which biases training. Give "
            "each its own, or use `keras.utils.set_random_seed`."
        )


def _warn_of_stock_loss(model: keras.Model) -> None:
    """Warns of a Keras loss, such as `mse`, that is not on the scale of a log-likelihood.

    A loss function of the user's own may be scaled correctly, so it gets no warning.
    """
    losses = keras.tree.flatten(model.loss)
    if any(isinstance(s, str) or getattr(s, "__module__", "").startswith("keras.") for s in losses):
        outputs = getattr(model, "outputs", None)
        if found := compiled_loss.objection(model, outputs if len(outputs or ()) == 1 else None):
            warn(found.problem)
