"""What variational layers have in common: `num_data`, the KL's weight and a stream of noise."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np

from tfp_bdl import priors
from tfp_bdl._backend import autodiff, compiling, ops, replicas
from tfp_bdl._base import Tensor, TensorLike, checks
from tfp_bdl._keras import FitCall, fitting, keras_internals, probes
from tfp_bdl._model import RandomLayer, Watcher, objection_to_loss, read_compiled_loss

# MERGED _kl:
# A layer's KL as a regularizer of its weights.
#
# `add_loss` would count the KL once per call of a shared layer, and in a frozen layer too. Keras
# calls a regularizer once per step, and only while its weight is trainable.


class KLRegularizer(keras.regularizers.Regularizer):
    """Adds a whole layer's KL to the loss, through the first trainable one of its `carriers`.

    The carriers are the layer's weights that have such a regularizer, one each. So freezing some of
    them neither loses the KL nor counts it twice. A regularizer that the weight already had still
    counts.
    """

    def __init__(
        self,
        variable: keras.Variable,
        carriers: Sequence[keras.Variable],
        penalty: Callable[[keras.Variable], Tensor],
    ) -> None:
        self._variable, self._carriers, self._penalty = variable, carriers, penalty
        self._users_own = variable.regularizer

    @compiling.as_written
    def __call__(self, value: Tensor) -> Tensor:
        if keras_internals.is_emptied(self._variable):
            raise ValueError(
                "In a `train_step` of your own on JAX, the KL can be had only inside the forward "
                "pass. Call `stateless_call(..., return_losses=True)` and add its losses to "
                "`self.loss(y, y_pred)`; or call `compute_loss_and_updates`."
            )
        floatx = keras.config.floatx()
        own = ops.cast(self._users_own(value), floatx) if self._users_own else ops.zeros([], floatx)
        if self._variable is not next(each for each in self._carriers if each.trainable):
            return own
        return own + ops.cast(self._penalty(self._variable), floatx)


def carries_kl(variable: keras.Variable) -> bool:
    return isinstance(variable.regularizer, KLRegularizer)


# MERGED _variational


# Replica r adds r times this to the seed. Layers often have consecutive seeds, so adding r alone
# would give one layer's second replica the noise of the next layer's first.
_REPLICA_STRIDE = 0x9E3779B9
_SAME_SEED_STRIDE = 0x85EBCA6B  # Likewise, for each earlier layer of the model with its seed.
_ONE_DRAW = np.array([0, 1], compiling.WORDS)


class VariationalLayer(RandomLayer):
    """Base class. A subclass's `build` calls `_build_state` after adding its own weights."""

    _log: Any  # An `ElboLog`.

    def __init__(self, *, num_data: int, kl_weight: float, seed: int | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_data = checks.integer("num_data", num_data)
        self.seed = checks.seed(seed)
        self._first_kl_weight = checks.non_negative("kl_weight", kl_weight)
        self._kl_weight: Any = None
        self._seed_offset = 0  # In the latest pass.

    @property
    def kl_weight(self) -> float:
        """What multiplies the KL in the loss. Setting it takes effect without recompiling."""
        if self._kl_weight is None:
            return self._first_kl_weight
        return float(self._kl_weight.numpy())

    @kl_weight.setter
    def kl_weight(self, value: float) -> None:
        self._first_kl_weight = checks.non_negative("kl_weight", value)
        if self._kl_weight is not None:
            self._kl_weight.assign(self._first_kl_weight)

    def get_config(self) -> dict[str, Any]:
        own = {"num_data": self.num_data, "kl_weight": self._first_kl_weight, "seed": self.seed}
        return super().get_config() | own

    @property
    def _trains_posterior(self) -> bool:
        """Whether training moves its posterior, so that the loss must be the ELBO."""
        return self.trainable and (not self.built or bool(self.trainable_weights))

    def _random_weights(self) -> list[keras.Variable]:
        """The variables that the layer uses with noise on them."""
        raise NotImplementedError

    def _kl_of_step(self) -> Tensor:
        """The KL in nats that goes with the forward pass just made."""
        raise NotImplementedError

    def _carry_kl(self, variables: Sequence[keras.Variable]) -> None:
        """Makes these weights add the layer's KL to the loss."""
        for variable in variables:
            variable.regularizer = KLRegularizer(variable, variables, self._penalty)

    def _penalty(self, carrier: keras.Variable) -> Tensor:
        per_example = self._log.noting(self._kl_of_step()) / self.num_data
        self._log.record(per_example, carrier)
        return per_example * ops.cast(self._kl_weight.value, per_example.dtype)

    def _build_state(self) -> None:
        self._kl_weight = self._add_setting("kl_weight", self._first_kl_weight)
        # The seed and the number of draws made. A `SeedGenerator` would not be saved.
        self._noise_state = self.add_weight(
            name="noise_state",
            shape=(2,),
            dtype=compiling.WORDS,
            initializer=lambda shape, dtype: ops.namespace().cast([self.seed, 0], compiling.WORDS),
            trainable=False,
        )

    def _add_setting(self, name: str, value: float) -> keras.Variable:
        """A variable, because a traced function would not see an attribute change."""
        return self.add_weight(
            name=name,
            shape=(),
            initializer=keras.initializers.Constant(value),
            trainable=False,
            autocast=False,
        )

    def _fresh_key(self) -> Tensor:
        """A `uint32[2]` key that is new in each call, and differs between layers and replicas."""
        if self._trains_posterior:
            self._log.note_forward_pass()
        self._seed_offset = self._count_earlier_with_seed() * _SAME_SEED_STRIDE % 2**32
        state = ops.convert(self._noise_state)
        self._noise_state.assign(state + _ONE_DRAW)
        return self._key_from(state)

    def _last_key(self) -> Tensor:
        """What `_fresh_key` last returned."""
        return self._key_from(ops.convert(self._noise_state) - _ONE_DRAW)

    def _key_from(self, state: Tensor) -> Tensor:
        if self._seed_offset:
            state += np.array([self._seed_offset, 0], compiling.WORDS)
        if (replica := replicas.number()) is not None:
            state += ops.cast(replica, state.dtype) * np.array([_REPLICA_STRIDE, 0])
        return ops.cast(state, "uint32")

    def _count_earlier_with_seed(self) -> int:
        """In the model that is running. With one seed they would otherwise share their noise."""
        notes = keras_internals.notes_of_pass()
        if variational_layers not in notes:
            notes[variational_layers] = variational_layers(probes.outermost_layer() or self)
        # A layer is known by its log, which its shallow copies share.
        alike = [e._log for e in notes[variational_layers] if e.seed == self.seed]
        return alike.index(self._log) if self._log in alike else 0


def variational_layers(model: keras.Layer) -> list[VariationalLayer]:
    layers = keras_internals.all_layers(model)
    return [layer for layer in layers if isinstance(layer, VariationalLayer)]


# MERGED _types:
# The forms in which Keras takes a layer's options.


# A name, a config or a function, as the `get` of `keras.activations` and the others reads them.
Activation: TypeAlias = str | dict[str, Any] | Callable[[Tensor], Tensor] | None
Initializer: TypeAlias = str | dict[str, Any] | Callable[..., TensorLike]
Constraint: TypeAlias = str | dict[str, Any] | Callable[[Tensor], Tensor]
# One number for every spatial axis of a convolution, or one for each.
PerAxis: TypeAlias = int | Sequence[int]


# MERGED _training_checks:
# Refusing to train variational layers towards anything but the posterior that they state.

# ruff: noqa: SLF001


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
    if layers and (found := objection_to_loss(call.model, call.y_pred, trusts_own=True)):
        raise ValueError(f"{found.problem} Received: {found.received}")


# MERGED _elbo_log:
# The two terms of the ELBO in Keras's logs, without the user adding a metric.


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
        check_fit(probes.running_fit(), self)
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
                check_fit(probes.running_fit(), self, is_reading=True)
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
            check_loss(call)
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
        likelihoods = keras.tree.flatten(read_compiled_loss(call.model))
        self._logged = ("kl",)
        with probes.skipping("Logging `nll`"):
            if None not in likelihoods and (loss := call.compiled_loss()) is not None:
                self.add(nll=size * replicas.in_sync() * ops.cast(loss, self.dtype))
                self._logged = ("kl", "nll")

    def add(self, **amounts: Any) -> None:
        for name, amount in amounts.items():
            self._totals[name].assign_add(amount)
