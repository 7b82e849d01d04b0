"""The base of all variational layers: their noise, and how their KL reaches the loss and the logs.

A layer's KL is a regularizer of its weights. Keras calls a regularizer once per step, and only
while its weight is trainable. `add_loss` would count the KL once per call of a shared layer, and
would count it in a frozen layer too.
"""

# The layer, its log and the checks of a `fit` work together, and none of it is public API.
# ruff: noqa: SLF001

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np

from tfp_bdl import priors
from tfp_bdl._backend import autodiff, compiling, ops, replicas
from tfp_bdl._base import Tensor, TensorLike, checks, configs
from tfp_bdl._keras import fitting, keras_internals, probes
from tfp_bdl._model import RandomLayer, Watcher, objection_to_loss, read_compiled_loss

# A name, a config or a function, as the `get` of `keras.activations` and the others reads them.
Activation: TypeAlias = str | dict[str, Any] | Callable[[Tensor], Tensor] | None
Initializer: TypeAlias = str | dict[str, Any] | Callable[..., TensorLike]
Constraint: TypeAlias = str | dict[str, Any] | Callable[[Tensor], Tensor]

# Replica r adds r times this to the seed. Layers often have consecutive seeds, so adding r alone
# would give one layer's second replica the noise of the next layer's first.
_REPLICA_STRIDE = 0x9E3779B9
# A layer adds this to its seed once for each earlier layer of the model that has the same seed.
_SAME_SEED_STRIDE = 0x85EBCA6B
_ONE_DRAW = np.array([0, 1], compiling.KEY_DTYPE)


class VariationalLayer(RandomLayer):
    """A layer with a posterior over its weights, whose KL from the prior is a part of the loss.

    A subclass defines `_kl_of_step` and `_random_weights`. Its `build` adds its own weights, and
    then calls `_build_state`.
    """

    def __init__(self, *, num_data: int, kl_weight: float, seed: int | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.num_data = checks.integer("num_data", num_data)
        self.seed = checks.seed(seed)
        self._configured_kl_weight = checks.non_negative("kl_weight", kl_weight)
        self._kl_weight: Any = None  # A variable, once the layer is built.
        self._seed_offset = 0  # The offset in the latest forward pass.
        self._log = ElboLog()  # Saved files name this attribute.

    @property
    def kl_weight(self) -> float:
        """The factor on the KL in the loss. Setting it takes effect without recompiling."""
        if self._kl_weight is None:
            return self._configured_kl_weight
        return float(self._kl_weight.numpy())

    @kl_weight.setter
    def kl_weight(self, value: float) -> None:
        self._configured_kl_weight = checks.non_negative("kl_weight", value)
        if self._kl_weight is not None:
            self._kl_weight.assign(self._configured_kl_weight)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "num_data": self.num_data,
            "kl_weight": self._configured_kl_weight,
            "seed": self.seed,
        }

    def __repr__(self) -> str:
        return configs.describe(self, **self._shown_arguments())

    def _shown_arguments(self) -> dict[str, Any]:
        """The arguments that `repr` shows in another form than the config has them."""
        return {}

    def _random_weights(self) -> list[keras.Variable]:
        """The variables to which the layer adds noise."""
        raise NotImplementedError

    def _kl_of_step(self) -> Tensor:
        """The KL in nats that belongs to the latest forward pass."""
        raise NotImplementedError

    @property
    def _trains_posterior(self) -> bool:
        """Whether training moves the layer's posterior, so that the loss must be the ELBO."""
        return self.trainable and (not self.built or bool(self.trainable_weights))

    def _require_built(self) -> None:
        if not self.built:
            raise ValueError(f"The layer {self.name!r} must be built first: call it on some data.")

    def _build_state(self, kl_carriers: Sequence[keras.Variable]) -> None:
        """Adds the untrained variables, and makes the `kl_carriers` add the KL to the loss."""
        for variable in kl_carriers:
            variable.regularizer = _KLRegularizer(variable, kl_carriers, self._penalty)
        self._kl_weight = self._add_setting("kl_weight", self._configured_kl_weight)
        # The seed and the number of draws made. A `SeedGenerator` would not be saved.
        self._noise_state = self.add_weight(
            name="noise_state",
            shape=(2,),
            dtype=compiling.KEY_DTYPE,
            initializer=lambda shape, dtype: ops.namespace().cast(
                [self.seed, 0], compiling.KEY_DTYPE
            ),
            trainable=False,
        )

    def _add_setting(self, name: str, value: float) -> keras.Variable:
        """A setting is a variable, because a traced function would not see an attribute change."""
        return self.add_weight(
            name=name,
            shape=(),
            initializer=keras.initializers.Constant(value),
            trainable=False,
            autocast=False,
        )

    def _penalty(self, carrier: keras.Variable) -> Tensor:
        per_example = self._log.watch_use(self._kl_of_step()) / self.num_data
        fitting.while_scoring(lambda: _log_kl(per_example, carrier))
        return per_example * ops.cast(self._kl_weight.value, per_example.dtype)

    def _fresh_key(self) -> Tensor:
        """A `uint32[2]` key that is new in each call, and differs between layers and replicas."""
        if self._trains_posterior:
            self._log.note_forward_pass()
        self._seed_offset = self._count_earlier_with_seed() * _SAME_SEED_STRIDE % 2**32
        state = ops.convert(self._noise_state)
        following = state + _ONE_DRAW
        if not fitting.can_assign(following):
            raise ValueError(
                f"The layer {self.name!r} draws new noise in each call, which `jax.jit` or a loop "
                "of JAX's cannot do with a plain call. Use `model.predict`, `stateless_call`, or "
                "`Posterior.from_model(model).as_model()`."
            )
        self._noise_state.assign(following)
        return self._key_from(state)

    def _key_of_pass(self, trace: Hashable) -> Tensor:
        """A fresh key that all the layer's calls share, within one forward pass and one `trace`."""
        notes = keras_internals.notes_of_pass()
        if (self._token, trace) not in notes:
            notes[self._token, trace] = self._fresh_key()
        return notes[self._token, trace]

    def _last_key(self) -> Tensor:
        """The key that `_fresh_key` last returned."""
        return self._key_from(ops.convert(self._noise_state) - _ONE_DRAW)

    def _key_from(self, state: Tensor) -> Tensor:
        if self._seed_offset:
            state += np.array([self._seed_offset, 0], compiling.KEY_DTYPE)
        if (replica := replicas.index()) is not None:
            state += ops.cast(replica, state.dtype) * np.array([_REPLICA_STRIDE, 0])
        return ops.cast(state, "uint32")

    def _count_earlier_with_seed(self) -> int:
        """How many earlier layers of the running model have this layer's seed."""
        notes = keras_internals.notes_of_pass()
        if variational_layers not in notes:
            notes[variational_layers] = variational_layers(probes.outermost_layer() or self)
        # The model may be a shallow copy, whose layers share the logs of the originals.
        logs = [layer._log for layer in notes[variational_layers] if layer.seed == self.seed]
        return logs.index(self._log) if self._log in logs else 0


def variational_layers(model: keras.Layer) -> list[VariationalLayer]:
    layers = keras_internals.all_layers(model)
    return [layer for layer in layers if isinstance(layer, VariationalLayer)]


def carries_kl(variable: keras.Variable) -> bool:
    return isinstance(variable.regularizer, _KLRegularizer)


class _KLRegularizer(keras.regularizers.Regularizer):
    """Adds a whole layer's KL to the loss, through the first trainable one of its `carriers`.

    Each carrier has one of these regularizers, so freezing some carriers neither loses the KL nor
    counts it twice. A regularizer that the variable already had still counts.
    """

    def __init__(
        self,
        variable: keras.Variable,
        carriers: Sequence[keras.Variable],
        penalty: Callable[[keras.Variable], Tensor],
    ) -> None:
        self._variable, self._carriers, self._penalty = variable, carriers, penalty
        self._original = variable.regularizer

    @compiling.without_autograph
    def __call__(self, value: Tensor) -> Tensor:
        if keras_internals.is_emptied(self._variable):
            raise ValueError(
                "In a `train_step` of your own on JAX, the KL is available only inside the forward "
                "pass. Call `stateless_call(..., return_losses=True)` and add its losses to "
                "`self.loss(y, y_pred)`; or call `compute_loss_and_updates`."
            )
        floatx = keras.config.floatx()
        loss = ops.cast(self._original(value), floatx) if self._original else ops.zeros([], floatx)
        if self._variable is not next(each for each in self._carriers if each.trainable):
            return loss
        return loss + ops.cast(self._penalty(self._variable), floatx)


class ElboLog(keras.Metric):
    """Logs a model's `nll` and its `kl`, both per example: `loss = nll + kl_weight * kl`.

    Keras collects the metrics of all layers, and of two with one name logs only the later. So each
    layer owns one of these, and all layers add their KL to the model's last. Each log also checks
    that its own layer's KL reaches the training loss.
    """

    def __init__(self) -> None:
        super().__init__(name="elbo")
        self._totals = {
            name: self.add_variable(shape=(), initializer="zeros", name=name)
            for name in ("kl", "nll", "examples", "steps")
        }
        self._logged: tuple[str, ...] = ()
        self._needs_kl = self._loss_has_kl = False
        self._trained_model: weakref.ref[keras.Model] | None = None

    def update_state(self, *args: Any, **kwargs: Any) -> None:
        """A user's `train_step` calls this on every metric. `_log_kl` does the updating."""

    def reset_state(self) -> None:
        """Also checks the `fit`, since a layer has no other hook before the first step."""
        _check_fit(self)
        super().reset_state()

    def result(self) -> dict[str, Tensor]:
        if fitting.is_in_train_step() or probes.running_fit():
            self.require_kl()
        examples = self._totals["examples"]
        return {
            name: keras.ops.divide_no_nan(self._totals[name], examples) for name in self._logged
        }

    def add(self, **amounts: Any) -> None:
        for name, amount in amounts.items():
            self._totals[name].assign_add(amount)

    def add_step(self, call: probes.LossCall, batch_size: Tensor) -> None:
        """Counts the batch, and adds its `nll` if the loss of every head is a likelihood."""
        self.add(examples=batch_size, steps=1 / replicas.loss_divisor())
        likelihoods = keras.tree.flatten(read_compiled_loss(call.model))
        self._logged = ("kl",)
        if None not in likelihoods and (loss := call.compiled_loss()) is not None:
            self.add(nll=batch_size * replicas.loss_divisor() * ops.cast(loss, self.dtype))
            self._logged = ("kl", "nll")

    def begin_fit(self, model: keras.Model, *, needs_kl: bool) -> None:
        """What an earlier trace of this model showed still holds, since Keras may reuse it."""
        if self._trained_model is not None and self._trained_model() is not model:
            self._needs_kl = self._loss_has_kl = False
        self._trained_model = weakref.ref(model)
        self._needs_kl &= needs_kl

    def note_forward_pass(self) -> None:
        """A layer calls this when it samples a posterior that is trained."""
        if fitting.is_in_train_step():
            if self._trained_model is None:  # The step itself may have created the layer.
                _check_fit(self, is_in_step=True)
            self._needs_kl = True

    def watch_use(self, kl: Tensor) -> Tensor:
        """Returns `kl`, and notes it if a training step then takes a gradient through it."""
        if not fitting.is_in_train_step():
            return kl
        return autodiff.on_backward(kl, lambda: setattr(self, "_loss_has_kl", True))

    def require_kl(self) -> None:
        if self._needs_kl and not self._loss_has_kl:
            raise ValueError(
                "The training loss leaves out the KL of the variational layers, so their posterior "
                "would shrink to a point. In your `compute_loss` or `train_step`, add "
                "`sum(self.losses)`. Freeze any such layer that the step does not train."
            )


def _log_kl(kl: Tensor, carrier: keras.Variable) -> None:
    """Adds one layer's KL per example to the logs. It does nothing outside `compute_loss`."""
    if (call := probes.running_loss()) is None:
        return
    # Every layer gets here once per step. The first also does the work that a step needs once.
    is_first = carrier is next(filter(carries_kl, call.model.trainable_weights), None)
    if is_first and call.is_training:
        _check_loss(call)
    logs = [metric for metric in call.model.metrics if isinstance(metric, ElboLog)]
    outputs = [part for part in keras.tree.flatten(call.y_pred) if ops.is_tensor(part)]
    if not logs or not outputs or outputs[0].ndim == 0:
        return
    log = logs[-1]
    batch_size = ops.cast(ops.dynamic_shape(outputs[0])[0], log.dtype)
    log.add(kl=batch_size * ops.cast(kl, log.dtype))
    if is_first:
        log.add_step(call, batch_size)


def _check_fit(caller: ElboLog, *, is_in_step: bool = False) -> None:
    """Checks every variational layer of the running `fit`, once.

    Inside a step, `fit` may be reading its data on another thread, and `use_mean` has no value.
    """
    fit = probes.running_fit()
    if fit is None or (watcher := Watcher.of(fit)) is None or not watcher.is_first(caller):
        return
    for layer in variational_layers(fit.model):
        if layer._log is not caller and not watcher.is_first(layer._log):
            continue
        layer._log.begin_fit(fit.model, needs_kl=layer._trains_posterior)
        if layer._trains_posterior:
            if not is_in_step and getattr(layer, "use_mean", False):
                raise ValueError(
                    f"The layer {layer.name!r} uses its means, so training would leave its scales "
                    "at the prior's. Set `use_mean = False`, or freeze the layer."
                )
            watcher.check_num_data(layer.num_data, is_reading=is_in_step)
            # A user's own `train_step` need not call `result`, which makes the same check.
            watcher.after_first_call.append(layer._log.require_kl)


def _check_loss(call: probes.LossCall) -> None:
    """Refuses a training loss that is not the negative ELBO."""
    layers = [layer for layer in variational_layers(call.model) if layer._trains_posterior]
    for layer in layers:
        priors.require_unconstrained(layer._random_weights())
    if layers and (found := objection_to_loss(call.model, call.y_pred, trusts_own=True)):
        raise ValueError(f"{found.problem} Received: {found.received}")
