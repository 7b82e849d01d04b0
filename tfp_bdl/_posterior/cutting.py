"""A traced model cut in three, so that what its draws have in common is computed once.

The cut follows the graph and not the layers, so it finds a frozen backbone in any kind of model.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import keras

from tfp_bdl._base import Nest, Shape, Tensor
from tfp_bdl._data import arrays
from tfp_bdl._graph import graphs, programs
from tfp_bdl._model import Outputs

_ELEMENTWISE = {
    *("Add", "AddV2", "Sub", "Mul", "RealDiv", "Neg", "Square", "Sqrt", "Rsqrt", "Exp", "Log"),
    *("Maximum", "Minimum", "Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Tanh", "Sigmoid", "Erf"),
    *("Softplus", "SelectV2", "Identity", "Cast", "BiasAdd", "Placeholder"),
}
_OF_DENSE_NETWORKS = {*_ELEMENTWISE, "MatMul", "Softmax", "ConcatV2", "BroadcastTo", "Shape"}


class CutGraph:
    """`features` read only the inputs and the shared weights, and `noise` only a draw and its key.

    Args:
        program: Of `ModelFunction.program_for`.
        own: The positions of the weights in which the draws differ.
        fixes_noise: Whether the noise is drawn beforehand.
        substitutes: For `Program.replay`.
    """

    def __init__(
        self,
        program: graphs.Program,
        own: Collection[int],
        *,
        fixes_noise: bool = False,
        substitutes: Mapping[str, Any] | None = None,
    ) -> None:
        self._replay = functools.partial(program.replay, substitutes=substitutes)
        self._program, (weights, x, key) = program, program.inputs
        stateful = [each for each in program.operations if program.has_effect(each)]
        random = filter(program.may_vary, stateful)
        inputs = [tensor.op for tensor in arrays.leaves(x)]
        of_inputs = program.downstream(inputs)
        of_draw = program.downstream([*(weights[i].op for i in own), key.op, *random])
        # Lengths are computed anew in each stage, so that converters see which of them are fixed.
        early = program.downstream(inputs, through=programs.reads_values) - of_draw
        noisy = program.downstream([key.op]) - of_inputs if fixes_noise else set()
        if all(each.type in _ELEMENTWISE for each in early):
            early = set()
        self._early_effects = [each for each in stateful if each in early]
        self._effects = [each for each in stateful if each not in early and each in of_inputs]

        def is_handed_over(tensor: Tensor) -> bool:
            return program.can_hand_over(tensor) and (tensor.op in noisy or tensor.op in early)

        wanted = [tensor.op for tensor in arrays.leaves(program.outputs)]
        late, read = program.upstream([*wanted, *self._effects], is_handed_over)
        self.feature_tensors = [tensor for tensor in read if tensor.op in early]
        self.noise_tensors = [tensor for tensor in read if tensor.op in noisy]
        self._varying = [each for each in late if each in of_draw]

    def dense_width(self) -> int | None:
        """For a dense network, the most numbers that a draw holds at once for an example."""
        shapes = [tensor.shape for each in self._varying for tensor in each.outputs]
        is_dense = all(each.type in _OF_DENSE_NETWORKS for each in self._varying)
        is_flat = all(_is_flat(shape) for shape in shapes)
        if not (is_dense and is_flat):
            return None
        return max((shape[-1] or 1 for shape in shapes if len(shape)), default=1)

    def features(self, shared: Mapping[int, Tensor], x: Nest) -> list[Tensor]:
        feeds = self._feeds(shared, x)
        return self._replay(feeds, self.feature_tensors, self._early_effects)

    def noise(self, weights: Mapping[int, Tensor], key: Tensor) -> list[Tensor]:
        return self._replay(self._feeds(weights, None, key), self.noise_tensors)

    def rest(
        self,
        weights: Mapping[int, Tensor],
        x: Nest,
        key: Tensor,
        features: Sequence[Tensor],
        noise: Sequence[Tensor] = (),
    ) -> Outputs:
        handed = zip([*self.feature_tensors, *self.noise_tensors], [*features, *noise], strict=True)
        feeds = self._feeds(weights, x, key) | {old.name: new for old, new in handed}
        outputs = self._program.outputs
        found = iter(self._replay(feeds, arrays.leaves(outputs), self._effects))
        return keras.tree.map_structure(lambda each: None if each is None else next(found), outputs)

    def _feeds(
        self, weights: Mapping[int, Tensor], x: Nest, key: Tensor | None = None
    ) -> dict[str, Tensor]:
        old_weights, old_x, old_key = self._program.inputs
        pairs = [(old_weights[i], value) for i, value in weights.items()]
        pairs += zip(arrays.leaves(old_x), arrays.leaves(x), strict=False)
        return {old.name: new for old, new in [*pairs, (old_key, key)] if new is not None}


def _is_flat(shape: Shape) -> bool:
    return getattr(shape, "rank", 0) is not None and len(shape) <= 2 and None not in shape[1:]
