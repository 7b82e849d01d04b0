"""A model's copy with fixed dropout masks, as for Monte Carlo dropout (Gal & Ghahramani 2016)."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import layers
from scipy import special

from tfp_bdl._backend import keras_internals
from tfp_bdl._base import noise
from tfp_bdl._base.warning import warn
from tfp_bdl._model.one_draw import RandomLayer

_SPATIAL = (layers.SpatialDropout1D, layers.SpatialDropout2D, layers.SpatialDropout3D)
_KNOWN = (layers.Dropout, layers.GaussianDropout, layers.AlphaDropout, *_SPATIAL)
_SELU_FLOOR = -1.7580993408473766


class _Calls(threading.local):
    """Counts a layer's calls in one pass, and notes in which of them it acted."""

    def __init__(self) -> None:
        self.start([])

    def start(self, forced: Sequence[bool]) -> None:
        """`forced` has the calls that act even in inference; the last stands for any more."""
        self._forced, self.acted = forced or [False], list[bool]()

    def acts(self, *, training: bool) -> bool:
        self.acted.append(training or self._forced[min(len(self.acted), len(self._forced) - 1)])
        return self.acted[-1]


class HeldDropout(RandomLayer):
    """Does what a stock dropout layer does in training, with one mask for all examples.

    It acts where it is called with `training=True`, and where its `calls` say so.
    """

    def __init__(self, stock: keras.Layer) -> None:
        super().__init__(name=stock.name, dtype=stock.dtype_policy)
        self.rate, self._kind = stock.rate, type(stock)
        self._noise_shape = getattr(stock, "noise_shape", None)
        self._has_channels_first = getattr(stock, "data_format", None) == "channels_first"
        self.supports_masking = True
        self.built = True
        self.calls = _Calls()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A model's `call` may ask which of its layers are dropout."""
        return vars(self).get("_kind", HeldDropout)

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: tf.Tensor, training: Any = None) -> tf.Tensor:
        rate, key = self.rate, self._held_key(per_call=True)
        if not self.calls.acts(training=bool(training)):
            return inputs
        standard = noise.normal(self._mask_shape(inputs), key)
        if self._kind is layers.GaussianDropout:
            return inputs * tf.cast(1 + math.sqrt(rate / (1 - rate)) * standard, inputs.dtype)
        is_kept = standard >= float(special.ndtri(rate))
        if self._kind is layers.AlphaDropout:
            gain = ((1 - rate) * (1 + rate * _SELU_FLOOR**2)) ** -0.5
            return gain * (tf.where(is_kept, inputs, _SELU_FLOOR) - _SELU_FLOOR * rate)
        return tf.where(is_kept, inputs / (1 - rate) if rate < 1 else inputs, 0)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def _mask_shape(self, inputs: tf.Tensor) -> list[Any]:
        """Without the examples' axis."""
        rank, shape = inputs.shape.rank, keras.ops.shape(inputs)
        if self._kind in _SPATIAL:
            channels = 1 if self._has_channels_first else rank - 1
            return [shape[axis] if axis == channels else 1 for axis in range(1, rank)]
        given = self._noise_shape or [None] * rank
        given = [*[1] * (rank - len(given)), *given]
        return [given[axis] or shape[axis] for axis in range(1, rank)]


def substituted(model: keras.Layer) -> keras.Layer:
    """A copy with `HeldDropout` for each dropout layer, at any depth. It shares the variables."""
    return keras_internals.shallow_copy(
        model, lambda old: HeldDropout(old) if _drops(old) else None
    )


def require(model: keras.Layer) -> None:
    """Refuses a model with nothing to substitute, and warns of dropout that will stay off."""
    found = keras_internals.all_layers(model)
    if not any(map(_drops, found)):
        raise ValueError(
            "`model` must have a variational layer or a stock Dropout layer to draw from. For a "
            "member of an ensemble, pass `num_draws=1`. Received: a deterministic model"
        )
    if missed := [layer.name for layer in found if _drops_by_itself(layer)]:
        warn(f"The dropout of {missed} stays off: only Keras's own Dropout layers are substituted.")


def _drops(layer: keras.Layer) -> bool:
    return type(layer) in _KNOWN and layer.rate > 0


def _drops_by_itself(layer: keras.Layer) -> bool:
    if isinstance(layer, layers.RNN):
        return any(getattr(layer.cell, name, 0) for name in ("dropout", "recurrent_dropout"))
    if isinstance(layer, layers.Attention):
        return layer.dropout > 0
    return isinstance(layer, _KNOWN) and type(layer) not in _KNOWN
