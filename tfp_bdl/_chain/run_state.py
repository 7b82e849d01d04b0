"""What a chain of a Keras model holds between steps, and the part of it that a draw needs."""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np

from tfp_bdl._backend import ops, positions_of
from tfp_bdl._base import Tensor
from tfp_bdl._chain.stepping import ChainState


class RunState(NamedTuple):
    """Everything that a chain of a Keras model needs to carry on, as one nest of arrays.

    Attributes:
        chain: The sampler's state. Outside the loop, its `rule_states` has one entry for each
            variable, as an optimizer's slots and a checkpoint do.
        others: The model's variables that are not sampled, such as Dropout's seeds.
    """

    chain: ChainState
    others: list[Tensor]

    @classmethod
    def of(cls, model: keras.Model, values: Sequence[Any], **fields: Any) -> Self:
        """`values` are those of `model.variables`, and `fields` the rest of the `ChainState`."""
        chain = ChainState(weights=[values[i] for i in _sampled(model)], **fields)
        return cls(chain, unsampled(model, values))

    def values(self, model: keras.Model) -> list[Any]:
        """The value of each of `model.variables`."""
        weights = dict(zip(_sampled(model), self.chain.weights, strict=True))
        count, others = len(weights) + len(self.others), iter(self.others)
        return [weights[i] if i in weights else next(others) for i in range(count)]

    def weights(self, model: keras.Model) -> list[Any]:
        """The value of each of `model.weights`."""
        values = self.values(model)
        return [values[i] for i in positions_of(model.weights, model.variables)]


class Snapshot(NamedTuple):
    """What a draw needs of a `RunState`.

    Attributes:
        weights: By position in `model.weights`, those that a step may change.
        is_finite: Whether all of them are.
        squared_momenta: Their sum, for each of `model.trainable_weights`.
    """

    weights: dict[int, Tensor]
    is_finite: Tensor
    squared_momenta: Tensor

    @classmethod
    def of(cls, model: keras.Model, state: RunState, positions: Sequence[int]) -> Self:
        every = state.weights(model)
        weights = {i: ops.convert(every[i]) for i in positions}
        floats = [each for each in weights.values() if "float" in ops.dtype_of(each)]
        sums = [ops.sum(ops.square(ops.convert(own.momenta))) for own in state.chain.rule_states]
        return cls(
            weights,
            # One reduction compiles sooner than one for each weight.
            ops.all(ops.concatenate([ops.reshape(ops.isfinite(each), [-1]) for each in floats], 0)),
            ops.stack([ops.cast(each, sums[0].dtype) for each in sums]),
        )


class Packing:
    """Lays a snapshot and a loss end to end, so that one transfer takes them to the host.

    There is a vector for each dtype, and most models have only one.
    """

    def __init__(self, model: keras.Model, positions: Sequence[int]) -> None:
        self.positions, weights = positions, model.weights
        self._dtype = model.trainable_weights[0].dtype
        self._places: dict[int, tuple[str, slice, tuple[int, ...]]] = {}
        self._head = 2 + len(model.trainable_weights)
        ends = collections.defaultdict(int, {self._dtype: self._head})
        for i in positions:
            dtype, shape = weights[i].dtype, tuple(weights[i].shape)
            start, ends[dtype] = ends[dtype], ends[dtype] + math.prod(shape)
            self._places[i] = dtype, slice(start, ends[dtype]), shape

    def pack(self, loss: Tensor, snapshot: Snapshot) -> dict[str, Tensor]:
        head = loss, snapshot.is_finite, snapshot.squared_momenta
        parts = {self._dtype: [ops.cast(each, self._dtype) for each in head]}
        for i, (dtype, _, _) in self._places.items():
            parts.setdefault(dtype, []).append(snapshot.weights[i])
        return {
            dtype: ops.concatenate([ops.reshape(each, [-1]) for each in own], 0)
            for dtype, own in parts.items()
        }

    def loss(self, packed: dict[str, np.ndarray]) -> float:
        return float(packed[self._dtype][0])

    def snapshot(self, packed: dict[str, np.ndarray]) -> Snapshot:
        weights = {
            i: packed[dtype][part].reshape(shape)
            for i, (dtype, part, shape) in self._places.items()
        }
        head = packed[self._dtype][: self._head]
        return Snapshot(weights, bool(head[1]), head[2:])


def unsampled(model: keras.Model, values: Sequence[Any]) -> list[Any]:
    """`RunState.others`, from the values of `model.variables`."""
    left_out = set(_sampled(model))
    return [value for position, value in enumerate(values) if position not in left_out]


def _sampled(model: keras.Model) -> list[int]:
    return positions_of(model.trainable_weights, model.variables)
