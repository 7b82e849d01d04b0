"""A jaxpr as a graph that can be read, compared, run in parts and linearised."""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import keras
import numpy as np
from jax.extend import core

from tfp_bdl._backend.on_jax import compiling
from tfp_bdl._base import Nest, Tensor, warn
from tfp_bdl._graph import programs
from tfp_bdl._graph.programs import Graph, digest, ending_of

# TensorFlow's names for the primitives, and the small compiled functions, that we look for.
_TYPES = {
    **{"convert_element_type": "Cast", "copy": "Identity", "copy_p": "Identity", "stack": "Pack"},
    **{"reshape": "Reshape", "squeeze": "Squeeze", "transpose": "Transpose", "mul": "Mul"},
    **{"slice": "StridedSlice", "dynamic_slice": "StridedSlice", "concatenate": "ConcatV2"},
    **{"add": "AddV2", "sub": "Sub", "div": "RealDiv", "exp": "Exp", "logistic": "Sigmoid"},
    **{"sigmoid": "Sigmoid", "softplus": "Softplus", "broadcast_in_dim": "BroadcastTo"},
    **{"softmax": "Softmax", "_softmax": "Softmax"},
}
EXPORT_SUBSTITUTES: dict[str, Callable[..., Tensor]] = {}


@dataclasses.dataclass(eq=False)
class Node:
    type: str
    inputs: list["Edge"]
    equations: list[Any]
    outputs: list["Edge"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class Edge:
    """`atom` is the jaxpr's variable, or a literal."""

    op: Node = dataclasses.field(repr=False)
    name: str
    atom: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return self.atom.aval.shape

    @property
    def dtype(self) -> np.dtype:
        return self.atom.aval.dtype


class Program(Graph):
    def __init__(
        self,
        function: Callable[..., Nest],
        specs: Sequence[Nest],
        *,
        xla: bool | None = None,
        autograph: bool = False,
        tables: Sequence[Any] = (),
    ) -> None:
        _check_activations()
        self._read(function, specs)

    def _read(self, function: Callable[..., Nest], specs: Sequence[Nest]) -> None:
        # Through a new function, or JAX would reuse a trace and not run the Python code.
        self._closed, results = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*specs)
        self.operations, self.specs, self._names = [], tuple(specs), itertools.count()
        jaxpr, self._edges = self._closed.jaxpr, dict[Any, Edge]()
        placeholders = [self._add("Placeholder", [], [], [each]) for each in jaxpr.invars]
        for constant in jaxpr.constvars:
            self._add("Const", [], [], [constant])
        for equation in jaxpr.eqns:
            self._add(_type_of(equation), equation.invars, [equation], equation.outvars)
            _recognise_softmax(self.operations[-1])
        returned = [self._add("Identity", [each], [], [each]) for each in jaxpr.outvars]
        self.inputs, self.outputs = (
            jax.tree.unflatten(jax.tree.structure(like), [node.outputs[0] for node in nodes])
            for like, nodes in ((self.specs, placeholders), (results, returned))
        )
        self._by_name = {edge.name: edge for node in self.operations for edge in node.outputs}

    @functools.cached_property
    def variables(self) -> Sequence[Any]:
        return [each for each in _constants_in(self._closed) if isinstance(each, jax.Array)]

    def has_effect(self, operation: Node) -> bool:
        return any(equation.effects for equation in operation.equations)

    def may_vary(self, operation: Node) -> bool:
        return self.has_effect(operation)

    def can_hand_over(self, tensor: Edge) -> bool:
        return isinstance(tensor.dtype, np.dtype)

    def bytes_per_example(self, tensors: Sequence[Edge]) -> int | None:
        examples = jax.tree.leaves(self.specs[1])[0].shape[0]
        return sum(math.prod(t.shape) * t.dtype.itemsize for t in tensors) // examples

    def replay(
        self,
        feeds: Mapping[str, Any],
        fetches: Sequence[Edge],
        effects: Collection[Node] = (),
        substitutes: Mapping[str, Any] | None = None,
    ) -> list[Tensor]:
        wanted = [*(tensor.op for tensor in fetches if tensor.name not in feeds), *effects]
        needed, _ = self.upstream(wanted, lambda tensor: tensor.name in feeds)
        atoms = ((self._by_name[name].atom, value) for name, value in feeds.items())
        given = {atom: value for atom, value in atoms if isinstance(atom, core.Var)}
        chosen = {id(equation) for node in needed for equation in node.equations}
        part = self._closed.jaxpr.replace(
            invars=list(given),
            outvars=[tensor.atom for tensor in fetches],
            eqns=[equation for equation in self._closed.jaxpr.eqns if id(equation) in chosen],
        )
        return jax.core.eval_jaxpr(part, self._closed.consts, *given.values())

    @property
    def has_custom_gradient(self) -> bool:
        """On JAX a custom gradient is replayed with its equation, so it is no obstacle."""
        return False

    @property
    def has_unseeded_noise(self) -> bool:
        return False

    @functools.cached_property
    def fingerprint(self) -> str:
        constants = [np.asarray(each) for each in _constants_in(self._closed)]
        contents = [hashlib.sha256(each.tobytes()).digest() for each in constants]
        return digest(str(self._closed), contents, jax.tree.structure((self.specs, self.outputs)))

    def _add(self, kind: str, reads: Sequence[Any], equations: list[Any], atoms: Any) -> Node:
        node = Node(kind, [self._edges[a] for a in reads if isinstance(a, core.Var)], equations)
        node.outputs = [Edge(node, str(next(self._names)), atom) for atom in atoms]
        for edge in node.outputs:
            if isinstance(edge.atom, core.Var):
                self._edges.setdefault(edge.atom, edge)
        self.operations.append(node)
        return node


def vectorizes(operation: Node) -> bool:
    """The text of an equation includes the functions and loops that it calls."""
    text = "".join(map(str, operation.equations))
    return not any(each in text for each in ("conv_general", "callback", "ffi_call", "call_tf"))


def tables_in(values: Iterable[Any]) -> list[Any]:
    return []


def tables_holder(tables: Sequence[Any]) -> Any:
    return None


def linearized(
    run: Callable[[list[Tensor]], tuple[list[Tensor], Nest]],
    weights: list[Tensor],
    deviations: dict[int, Tensor],
) -> tuple[list[Tensor], Nest]:
    program = Program(run, [compiling.batch_specs(weights)])
    [placeholders], (heads, masks) = program.inputs, program.outputs
    raw = programs.before_endings(heads)

    def forward(chosen: dict[int, Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        feeds = {each.name: chosen.get(i, weights[i]) for i, each in enumerate(placeholders)}
        found = program.replay(feeds, [*raw, *jax.tree.leaves(masks)])
        return found[: len(raw)], found[len(raw) :]

    centre = {i: weights[i] for i in deviations}
    values, changes, found = jax.jvp(forward, (centre,), (deviations,), has_aux=True)
    moved = {
        each.name: value if change.dtype == jax.dtypes.float0 else value + change
        for each, value, change in zip(raw, values, changes, strict=True)
    }
    unmoved = {each.name: weight for each, weight in zip(placeholders, weights, strict=True)}
    found_masks = jax.tree.unflatten(jax.tree.structure(masks), found)
    return program.replay(unmoved | moved, heads), found_masks


@functools.cache
def _check_activations() -> None:
    """Warns if this JAX writes an activation with primitives that we do not recognise."""
    names, known = ("softmax", "sigmoid", "softplus", "exponential"), object.__new__(Program)
    spec = jax.ShapeDtypeStruct((2, 3), "float32")
    known._read(lambda x: [keras.activations.get(name)(x) for name in names], [spec])
    heads = dict(zip(names, known.outputs, strict=True))
    if lost := [name for name, head in heads.items() if not ending_of(head)]:
        warn(
            f"tfp_bdl cannot recognise {lost} in JAX {jax.__version__}. A model that ends in one "
            "is not refused where logits are wanted, and `laplace` linearises it. Upgrade tfp_bdl, "
            "or install a JAX that it is tested with: 0.10 to 0.12."
        )


def _type_of(equation: Any) -> str:
    name = equation.primitive.name
    if name == "broadcast_in_dim" and equation.invars[0].aval.size == equation.outvars[0].aval.size:
        return "ExpandDims"
    if name == "custom_jvp_call":
        return _TYPES.get(equation.params["call_jaxpr"].jaxpr.debug_info.func_name, name)
    return _TYPES.get(equation.params["name"] if name in ("jit", "pjit") else name, name)


def _recognise_softmax(node: Node) -> None:
    """Joins `exp(x - max(x))` over its sum, as JAX 0.10 writes a softmax, into one operation."""
    if node.type != "RealDiv" or len(node.inputs) != 2 or node.inputs[0].op.type != "Exp":
        return
    powers, total = node.inputs[0], _chain(node.inputs[1], node.inputs[0])
    # In 16 bits the sum is taken in 32.
    if [each.type for each in total if each.type not in ("ExpandDims", "Cast")] != ["reduce_sum"]:
        return
    parts, logits = [powers.op, *total], powers.op.inputs[0]
    if logits.op.type == "Sub" and len(logits.op.inputs) == 2:
        shift = _chain(logits.op.inputs[1], logits.op.inputs[0])
        if shift and shift[0].type == "reduce_max":
            parts, logits = [*shift, logits.op, *parts], logits.op.inputs[0]
    node.type, node.inputs = "Softmax", [logits]
    node.equations = [equation for part in (*parts, node) for equation in part.equations]


def _chain(end: Edge, start: Edge) -> list[Node]:
    """The operations of one input each that lead from `start` to `end`, if there are such."""
    found: list[Node] = []
    while end is not start:
        if len(end.op.inputs) != 1:
            return []
        found, end = [end.op, *found], end.op.inputs[0]
    return found


def _constants_in(closed: Any) -> Iterator[Any]:
    """The constants of a jaxpr, and of the functions and loops that it calls."""
    yield from getattr(closed, "consts", ())
    for equation in getattr(closed, "jaxpr", closed).eqns:
        for value in jax.tree.leaves(list(equation.params.values())):
            if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
                yield from _constants_in(value)
        yield from (each.val for each in equation.invars if isinstance(each, core.Literal))
