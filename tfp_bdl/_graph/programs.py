"""Reading a traced function's graph, on either backend. Operations have TensorFlow's names."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from tfp_bdl._base import Nest

# A node of a graph. It has a `type`, and `inputs` and `outputs`, which are values.
Operation: TypeAlias = Any
# A tensor of a graph. It has an `op`, a `name`, a `shape` and a `dtype`.
Value: TypeAlias = Any

# Operations that only rearrange values, so that probabilities stay probabilities.
_TRANSPARENT = {
    *("Cast", "Identity", "Reshape", "Squeeze", "ExpandDims", "Transpose", "StridedSlice", "Pack"),
}
ELEMENTWISE = {
    *("Add", "AddV2", "Sub", "Mul", "RealDiv", "Neg", "Square", "Sqrt", "Rsqrt", "Exp", "Log"),
    *("Maximum", "Minimum", "Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Tanh", "Sigmoid", "Erf"),
    *("Softplus", "SelectV2", "Identity", "Cast", "BiasAdd", "Placeholder"),
}
_REARRANGING = {"ConcatV2", "BroadcastTo", "GatherV2", "SplitV", "Reshape"}
OF_DENSE_NETWORKS = {*ELEMENTWISE, *_REARRANGING, "MatMul", "Softmax"}
_SQUASHING = ("Softmax", "Sigmoid")
_LINKS = (*_SQUASHING, "Exp", "Softplus")


class Graph:
    """The base of each backend's `Program`.

    Attributes:
        operations: The graph's nodes, each after those that it reads.
        specs: The specs of the function's arguments.
        inputs: The arguments' values in the graph.
        outputs: The function's results. Each is an `Identity` of what the function returned.
    """

    operations: list[Operation]
    specs: Nest
    inputs: Nest
    outputs: Nest

    def downstream(
        self,
        sources: Iterable[Operation],
        *,
        through: Callable[[Operation], bool] = lambda _: True,
    ) -> set[Operation]:
        """The sources, and each operation that reads them, however indirectly."""
        found = set(sources)
        for operation in self.operations:
            if through(operation) and any(tensor.op in found for tensor in operation.inputs):
                found.add(operation)
        return found

    def upstream(
        self, wanted: Iterable[Operation], is_given: Callable[[Value], bool]
    ) -> tuple[list[Operation], list[Value]]:
        """The operations needed to run the wanted ones, and the given tensors that they read."""
        needed, read = set(wanted), {}
        for operation in reversed(self.operations):
            for tensor in operation.inputs if operation in needed else ():
                if is_given(tensor):
                    read[tensor.name] = tensor
                else:
                    needed.add(tensor.op)
        return [each for each in self.operations if each in needed], list(read.values())


def reads_values(operation: Operation) -> bool:
    return operation.type not in ("Shape", "ShapeN", "Size", "Rank")


def origin_of(output: Value) -> Value:
    """What the function returned as this output."""
    return output.op.inputs[0]


def is_probability(value: Value) -> bool:
    """Whether the value came from a softmax or a sigmoid."""
    while value.op.type in _TRANSPARENT and value.op.inputs:
        value = value.op.inputs[0]
    return value.op.type in _SQUASHING


def ending_of(head: Value) -> list[Operation]:
    """The activation that keeps a head in its range, and what follows it; or nothing.

    A head that stacks steps has an activation for each. The operations are in running order.
    """
    operation = head.op
    if operation.type in _LINKS:
        return [operation]
    if operation.type not in _TRANSPARENT or not operation.inputs:
        return []
    parts = list(map(ending_of, operation.inputs[: None if operation.type == "Pack" else 1]))
    return [*(each for part in parts for each in part), operation] if all(parts) else []


def before_endings(heads: Sequence[Value]) -> list[Value]:
    """The inputs of the heads' last activations, and the heads that have no such activation."""
    endings = list(map(ending_of, heads))
    raw = [op.inputs[0] for ending in endings for op in ending if op.type in _LINKS]
    return raw + [head for head, ending in zip(heads, endings, strict=True) if not ending]


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
