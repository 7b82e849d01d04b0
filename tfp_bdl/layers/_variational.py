"""What variational layers have in common: `num_data`, the KL's weight and a stream of noise."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from tfp_bdl._backend import compiling, keras_internals, ops, replicas
from tfp_bdl._base import checks
from tfp_bdl._base.types import Tensor
from tfp_bdl._model.one_draw import RandomLayer
from tfp_bdl.layers._kl import KLRegularizer

# Replica r adds r times this to the seed. Layers often have consecutive seeds, so adding r alone
# would give one layer's second replica the noise of the next layer's first.
_REPLICA_STRIDE = 0x9E3779B9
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
            initializer=lambda shape, dtype: ops.beside().cast([self.seed, 0], compiling.WORDS),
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
        """A `uint32[2]` key that is new in each call, and differs between replicas."""
        if self.trainable_weights:
            self._log.note_forward_pass()
        state = ops.convert(self._noise_state)
        self._noise_state.assign(state + _ONE_DRAW)
        return _replica_key(state)

    def _last_key(self) -> Tensor:
        """What `_fresh_key` last returned."""
        return _replica_key(ops.convert(self._noise_state) - _ONE_DRAW)


def _replica_key(state: Tensor) -> Tensor:
    if (replica := replicas.number()) is not None:
        state += ops.cast(replica, state.dtype) * np.array([_REPLICA_STRIDE, 0])
    return ops.cast(state, "uint32")


def variational_layers(model: keras.Layer) -> list[VariationalLayer]:
    layers = keras_internals.all_layers(model)
    return [layer for layer in layers if isinstance(layer, VariationalLayer)]
