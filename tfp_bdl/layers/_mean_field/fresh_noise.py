"""The noise of a training step, for tensors whose shapes vary from call to call."""

import dataclasses
from typing import Any

from tfp_bdl._backend import ops, randomness
from tfp_bdl._base.types import Tensor
from tfp_bdl._numerics import noise

_fresh = randomness.Fresh(noise.normal)


@dataclasses.dataclass(frozen=True)
class Noise:
    """Independent streams from a `uint32[2]` key. `gain` is 1, or 0 to stay at the means."""

    key: Tensor
    gain: Any = 1.0

    def normal(self, like: Tensor, stream: int = 0) -> Tensor:
        """Standard normal draws times the gain, with the shape and type of `like`."""
        return _fresh(like, self.key, stream, self.gain)

    def signs(self, like: Tensor, stream: int) -> Tensor:
        """One for each example and channel of `like`."""
        first_position = like[(slice(None), *[slice(1)] * (like.ndim - 2))]
        return (
            ops.cast(self.normal(ops.stop_gradient(first_position), stream) < 0, like.dtype) * 2 - 1
        )
