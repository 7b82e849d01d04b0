"""A traced function as a graph that can be read, compared, and run in parts."""

import functools
import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfp_bdl._backend.on_tensorflow import internals
from tfp_bdl._backend.programs import Graph, digest
from tfp_bdl._base.types import Nest

# TensorFlow counts these as stateful. The calls and loops are, only if what they hold is.
_STEADY = (
    *("LookupTable", "ReadVariableOp", "ResourceGather", "Assert", "CheckNumerics", "Print"),
    *("StatefulPartitionedCall", "While", "If", "Case"),
)
_RANDOM = ("Random", "Rng", "Multinomial", "TruncatedNormal", "ParameterizedTruncatedNormal")


class Program(Graph):
    """The graph of a function, traced for arguments of these specs. Tensors go by their names.

    Args:
        function: It may return None for a tensor.
        specs: One for each argument.
        xla: Whether it is to be compiled.
        autograph: Whether it may hold a user's code.
        tables: The lookup tables that it may capture.
    """

    def __init__(
        self,
        function: Callable[..., Nest],
        specs: Sequence[Nest],
        *,
        xla: bool | None = None,
        autograph: bool = False,
        tables: Sequence[Any] = (),
    ) -> None:
        traced = tf.function(function, jit_compile=xla, autograph=autograph).get_concrete_function(
            *specs
        )
        self.traced, self._tables = traced, tables
        self.operations = in_order(traced.graph)
        self.specs = traced.structured_input_signature[0]
        placeholders = iter(traced.inputs)
        self.inputs: Nest = tf.nest.map_structure(lambda s: s and next(placeholders), self.specs)
        self.outputs: Nest = traced.structured_outputs

    @property
    def variables(self) -> Sequence[Any]:
        """The `value` of each variable that it reads for itself."""
        return self.traced.variables

    def has_effect(self, operation: tf.Operation) -> bool:
        return internals.is_stateful(operation)

    def can_hand_over(self, tensor: tf.Tensor) -> bool:
        """Whether one function can pass it to another."""
        return tensor.dtype not in (tf.variant, tf.resource)

    def bytes_per_example(self, tensors: Sequence[tf.Tensor]) -> int | None:
        """None if only a run would show it."""
        if not all(
            t.shape.rank and t.shape[0] is None and t.shape[1:].is_fully_defined() for t in tensors
        ):
            return None
        return sum(t.shape[1:].num_elements() * t.dtype.size for t in tensors)

    def replay(
        self,
        feeds: Mapping[str, Any],
        fetches: Sequence[tf.Tensor],
        effects: Collection[tf.Operation] = (),
        substitutes: Mapping[str, Callable[..., tf.Tensor]] | None = None,
    ) -> list[tf.Tensor]:
        """Adds the operations between the feeds and the fetches to the graph being traced.

        A tape does not see them; it does see a call of a `tf.function` around them. By an
        operation's type, `substitutes` may have a function to compute its float32 result instead.
        """
        values = {inner.name: outer for outer, inner in self.traced.graph.captures} | dict(feeds)
        wanted = [*(tensor.op for tensor in fetches if tensor.name not in values), *effects]
        for variable in self.traced.variables:  # An export keeps those that its graph has seen.
            tf.compat.v1.get_default_graph().watch_variable(variable)
        for operation in self.upstream(wanted, lambda tensor: tensor.name in values)[0]:
            inputs = [values[tensor.name] for tensor in operation.inputs]
            substitute = (substitutes or {}).get(operation.type)
            if substitute and operation.outputs[0].dtype == tf.float32:
                results = [substitute(*inputs)]
            else:
                results = internals.copy_operation(operation, inputs).outputs
            for old, new in zip(operation.outputs, results, strict=True):
                values.setdefault(old.name, new)
        return [values[tensor.name] for tensor in fetches]

    @functools.cached_property
    def has_custom_gradient(self) -> bool:
        """Such a gradient is a closure over the tensors of this graph, which a copy cannot use."""
        return any(
            node.op == "IdentityN" and "_gradient_op_type" in node.attr
            for operation in self.operations
            if operation.type != "Const"
            and not (operation.type == "IdentityN" and _is_silu(operation))
            for node in self._nodes_within(operation.node_def)
        )

    def may_vary(self, operation: tf.Operation) -> bool:
        """Whether it may give another result each time, as a random one does."""
        return internals.is_stateful(operation) and any(
            self.traced.graph.op_def_for_type(node.op).is_stateful
            and not node.op.startswith(_STEADY)
            for node in self._nodes_within(operation.node_def)
        )

    @property
    def has_unseeded_noise(self) -> bool:
        """Whether its results depend on random numbers that its arguments do not determine."""
        wanted = [each.op for each in tf.nest.flatten(self.outputs) if each is not None]
        return any(
            node.op.startswith(_RANDOM)
            for operation in filter(self.has_effect, self.upstream(wanted, lambda _: False)[0])
            for node in self._nodes_within(operation.node_def)
        )

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal only for programs that compute the same, whatever their layers are named."""
        tables = {id(table.resource_handle): table for table in self._tables}
        captured = [_contents(tables.get(id(each), each)) for each in self.traced.captured_inputs]
        nests = tf.nest.map_structure(
            lambda t: getattr(t, "shape", None), (self.inputs, self.outputs)
        )
        code = _canonical(self.traced.function_def, self._library)
        return digest(code, captured, nests, self.has_custom_gradient and id(self))

    @functools.cached_property
    def _library(self) -> dict[str, Any]:
        return {f.signature.name: f for f in self.traced.graph.as_graph_def().library.function}

    def _nodes_within(self, node: Any) -> Iterator[Any]:
        """It, and those of the functions that it calls."""
        yield node
        for name in internals.functions_named_in(node.attr.values()):
            for inner in self._library[name].node_def:
                yield from self._nodes_within(inner)


def tables_in(values: Iterable[Any]) -> list[Any]:
    """The lookup tables and the like that are among the values, or that they hold."""
    return internals.resources_in(values)


def in_order(graph: tf.Graph) -> list[tf.Operation]:
    """As they were made, but each after its inputs: a loop's gradient adds some to the loop."""
    done: dict[tf.Operation, None] = {}
    pending = graph.get_operations()[::-1]
    while pending:
        if missing := [tensor.op for tensor in pending[-1].inputs if tensor.op not in done]:
            pending += missing
        else:
            done[pending.pop()] = None
    return list(done)


def _is_silu(operation: tf.Operation) -> bool:
    """TensorFlow gives it a custom gradient only to save memory."""
    product = operation.inputs[0].op
    return product.type == "Mul" and product.inputs[1].op.type == "Sigmoid"


def _canonical(function: Any, library: Mapping[str, Any]) -> str:
    """A digest of a `FunctionDef`, with numbers in place of its names."""
    arguments = function.signature.input_arg
    number = {each.name: i for i, each in enumerate([*arguments, *function.node_def])}

    def renamed(reference: str) -> tuple[int, str]:
        name, _, output = reference.removeprefix("^").partition(":")
        return number[name], output

    def setting(value: Any) -> Any:
        if called := internals.functions_named_in([value]):
            return [_canonical(library[name], library) for name in called]
        return hashlib.sha256(value.SerializeToString(deterministic=True)).digest()

    nodes = [
        (
            node.op,
            list(map(renamed, node.input)),
            sorted((k, setting(v)) for k, v in node.attr.items() if not k.startswith("_")),
        )
        for node in function.node_def
    ]
    results = [renamed(function.ret[each.name]) for each in function.signature.output_arg]
    return digest([each.type for each in arguments], nodes, results)


def _contents(captured: Any) -> Any:
    if hasattr(captured, "export"):
        return sorted(zip(*(part.numpy().tolist() for part in captured.export()), strict=True))
    if not tf.is_tensor(captured) or not (captured.dtype.is_numeric or captured.dtype.is_bool):
        return id(captured)
    return captured.shape, hashlib.sha256(np.asarray(captured).tobytes()).digest()
