"""The last step of the default network under a mixture of normals."""

import dataclasses

import numpy as np
from keras import ops

from tfp_bdl._base import Tensor
from tfp_bdl.likelihoods import inverse_softplus, softplus

_LEAST_RAW_SCALE = -20.0  # A scale is still above 0 in float32.
_LEAST_RATIO = 0.04  # Or the common scale could grow while the heavy components shrink to match.


@dataclasses.dataclass(frozen=True)
class MixtureHead:
    """Places a target's components around one location, in units of one scale.

    The data says little about a component of small weight. If it were free, it would range as
    widely as the targets do, and would swamp the variance wherever the noise is small.
    """

    targets: int
    components: int

    @property
    def added_inputs(self) -> int:
        return 2 * self.targets

    def __call__(self, inputs: Tensor) -> Tensor:
        """The locations and the raw scales come first. The rest is laid out as the result is."""
        count, size = self.targets, self.targets * self.components
        ends = [count, 2 * count, 2 * count + size, 2 * count + 2 * size]
        location, raw_scale, offsets, raw_ratios, rest = ops.split(inputs, ends, 1)
        target_of_component = np.arange(size) // self.components
        location = ops.take(location, target_of_component, axis=1)
        scale = ops.take(_positive(raw_scale), target_of_component, axis=1)
        raw_scales = inverse_softplus(scale * (_LEAST_RATIO + _positive(raw_ratios)))
        return ops.concatenate([location + scale * offsets, raw_scales, rest], 1)


def _positive(raw: Tensor) -> Tensor:
    return softplus(ops.maximum(raw, _LEAST_RAW_SCALE))
