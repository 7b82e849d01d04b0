"""A dropout layer whose mask is that of the draw being held."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import keras
from keras import layers
from scipy import special

from tfp_bdl._backend import compiling, ops
from tfp_bdl._base.types import Tensor
from tfp_bdl._model.one_draw import RandomLayer
from tfp_bdl._numerics import noise

_SPATIAL = (layers.SpatialDropout1D, layers.SpatialDropout2D, layers.SpatialDropout3D)
KNOWN = (layers.Dropout, layers.GaussianDropout, layers.AlphaDropout, *_SPATIAL)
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

    @compiling.as_written
    def call(self, inputs: Tensor, training: Any = None) -> Tensor:
        key = self._held_key(per_call=True)
        acts = self.calls.acts(training=bool(training))
        return self._dropped(inputs, self.rate, key) if acts else inputs

    def dropped(self, inputs: Tensor, rate: float) -> Tensor:
        """With a mask of its own, whether or not the layer acts."""
        return self._dropped(inputs, rate, self._held_key(per_call=True))

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def _dropped(self, inputs: Tensor, rate: float, key: Tensor) -> Tensor:
        standard = self._standard(inputs, key)
        if self._kind is layers.GaussianDropout:
            return inputs * ops.cast(1 + math.sqrt(rate / (1 - rate)) * standard, inputs.dtype)
        is_kept = standard >= float(special.ndtri(rate))
        if self._kind is layers.AlphaDropout:
            gain = ((1 - rate) * (1 + rate * _SELU_FLOOR**2)) ** -0.5
            return gain * (ops.where(is_kept, inputs, _SELU_FLOOR) - _SELU_FLOOR * rate)
        return ops.where(is_kept, inputs / (1 - rate) if rate < 1 else inputs, 0)

    def _standard(self, inputs: Tensor, key: Tensor) -> Tensor:
        return noise.normal(self._mask_shape(inputs), key)

    def _mask_shape(self, inputs: Tensor) -> list[Any]:
        """Without the examples' axis."""
        rank, shape = inputs.ndim, ops.shape(inputs)
        if self._kind in _SPATIAL:
            channels = 1 if self._has_channels_first else rank - 1
            return [shape[axis] if axis == channels else 1 for axis in range(1, rank)]
        given = self._noise_shape or [None] * rank
        given = [*[1] * (rank - len(given)), *given]
        return [given[axis] or shape[axis] for axis in range(1, rank)]
