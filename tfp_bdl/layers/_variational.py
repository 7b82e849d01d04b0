"""What variational layers have in common: `num_data`, the KL's weight and a stream of noise."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from tfp_bdl._backend import compiling, keras_internals, ops, probes, replicas
from tfp_bdl._base import checks
from tfp_bdl._base.types import Tensor
from tfp_bdl._model.one_draw import RandomLayer
from tfp_bdl.layers._kl import KLRegularizer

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
        alike = [e._log for e in notes[variational_layers] if e.seed == self.seed]  # noqa: SLF001
        return alike.index(self._log) if self._log in alike else 0


def variational_layers(model: keras.Layer) -> list[VariationalLayer]:
    layers = keras_internals.all_layers(model)
    return [layer for layer in layers if isinstance(layer, VariationalLayer)]
