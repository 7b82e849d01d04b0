"""Applying a rule to many small variables at once, laid end to end.

Tracing, compiling and running an update each cost about as much for ten weights as for thousands.
The numbers are those of `optimizers.Sampler`, which updates one variable at a time.
"""

import collections
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from tfp_bdl._backend import Layout, noise, ops
from tfp_bdl._base import DType, Tensor
from tfp_bdl._model import with_prior
from tfp_bdl._rules import Rule, Step
from tfp_bdl.priors import Prior

_LARGEST_TO_JOIN = 2**14  # Beyond that many weights, the copies cost more than they save.


class Bundle:
    """Some variables of one dtype, as a vector.

    Attributes:
        numbers: Their positions among all the sampled variables.
    """

    def __init__(self, numbers: list[int], variables: Sequence[keras.Variable]) -> None:
        self.numbers, self._layout = numbers, Layout([variables[i] for i in numbers])
        self._sizes = tuple(math.prod(shape) for shape in self._layout.shapes)

    def join(self, everything: Sequence[Any]) -> Any:
        """From a tensor, or a nest of tensors, for each of all the variables."""
        own = [everything[number] for number in self.numbers]
        return keras.tree.map_structure(lambda *parts: self._layout.flatten(parts), *own)

    def split(self, joined: Any) -> dict[int, Any]:
        """The inverse of `join`, by number."""
        columns = zip(*map(self._layout.split, keras.tree.flatten(joined)), strict=True)
        parts = [keras.tree.pack_sequence_as(joined, list(column)) for column in columns]
        return dict(zip(self.numbers, parts, strict=True))

    def update(
        self,
        rule: Rule[Any],
        state: Any,
        weights: Sequence[Tensor],
        loss_gradients: Sequence[Tensor],
        priors: Sequence[Prior | None],
        *,
        index: Tensor,
        seed: Tensor,
        temperature: Tensor,
        num_data: int,
    ) -> tuple[dict[int, Tensor], Any]:
        """The next weights, by number, and the next state. Only `state` is joined already."""
        vector = self.join(weights)
        step = Step(
            index,
            None,
            ops.cast(temperature, vector.dtype) / num_data,
            segments=self._layout.shapes,
        )
        actual = self.split(ops.broadcast_to(rule.actual_temperature(state, step), vector.shape))
        gradients = [
            with_prior(loss_gradients[i], priors[i], weights[i], actual[i], num_data)
            for i in self.numbers
        ]
        draw = self._draw_noise(seed, index, vector.dtype)
        displacement, state = rule.update(
            state, vector, self._layout.flatten(gradients), draw, step
        )
        return self.split(vector + displacement), state

    def _draw_noise(self, seed: Tensor, index: Tensor, dtype: DType) -> Tensor:
        if len(self.numbers) == 1:
            key = noise.make_key(seed, "sampler", self.numbers[0])
            return noise.normal(self._sizes, key, index, dtype)
        numbers = np.repeat(self.numbers, self._sizes)
        keys = noise.make_key(ops.full(numbers.shape, seed), "sampler", numbers)
        positions = np.concatenate([np.arange(size, dtype=np.uint32) for size in self._sizes])
        return noise.normal_at(ops.on_device(positions), keys, index, dtype)


def bundle_variables(variables: Sequence[keras.Variable]) -> list[Bundle]:
    groups = collections.defaultdict(list)
    for number, variable in enumerate(variables):
        is_small = math.prod(variable.shape) <= _LARGEST_TO_JOIN
        groups[variable.dtype if is_small else number].append(number)
    return [Bundle(numbers, variables) for numbers in groups.values()]
