"""Running a model on the weights of many draws, for `predict` and for `as_model`.

The model's graph is cut so that work which the draws have in common is done once. The cut follows
the graph and not the layers, so it finds a frozen backbone in any kind of model.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import keras

from tfp_bdl._backend import compiling, devices, ops, replicas
from tfp_bdl._base import Nest, Shape, Tensor, sizes
from tfp_bdl._data import arrays
from tfp_bdl._graph import graphs, programs
from tfp_bdl._model import ModelFunction, Outputs
from tfp_bdl._store import Stack

# On a CPU, the size of a layer's output, over all draws and examples, past which a loop is as fast.
_MOST_TO_VECTORIZE = 2**16
# On an accelerator, the bytes of all the activations: of a draw that keeps the device busy alone,
# and of the draws that run at once.
_BYTES_OF_A_LARGE_PASS, _MOST_BYTES_AT_ONCE = 2**25, 2**29
_MOST_PLANS = 256
_WEIGHTS_PER_ACTIVATION = 32  # So many multiplications take about as long as one activation.


def run_draws(
    function: "CutFunction",
    draws: Stack,
    x: Nest,
    features: Sequence[Tensor] | None = None,
    noise: Sequence[Tensor] = (),
    *,
    vectorize: bool,
    block: int | None = None,
) -> Outputs:
    """Each head's outputs, `[draws, examples, ...]`, and its mask. The caller traces this.

    Args:
        function: The model, cut for the weights in which these draws differ.
        draws: Their weights and keys.
        x: A batch of inputs.
        features: `function.features` of `x`, if the caller has them from an earlier stack.
        noise: `function.noise` of each draw, stacked, if the function has `noise_tensors`.
        vectorize: Whether to run all draws at once, as `function.suits_vectorizing` advises.
            Otherwise they run in a loop, which holds one draw's activations at a time.
        block: How many draws to vectorise, in a loop over such blocks. It divides their number.
    """
    given = function.features(draws.shared, x) if features is None else features

    @compiling.without_autograph
    def run_one(draw: Nest) -> list[Tensor]:
        own, key, own_noise = draw
        rest = function.uncompiled_rest if vectorize else function.rest
        return rest(draws.shared | own, x, key, given, own_noise)

    @compiling.without_autograph
    def run_at_once(some: Nest) -> list[Tensor]:
        return compiling.vectorize_draws(run_one, some)

    stacked, like = (draws.own, draws.keys, list(noise)), function.outputs
    at_once = compiling.jit(run_at_once, xla=True) if function.xla else run_at_once
    if block:
        found = _in_blocks(
            compiling.without_autograph(at_once), stacked, block, arrays.leaves(like)
        )
    elif vectorize:
        found = at_once(stacked)
    else:
        found = compiling.loop_over_draws(
            run_one, stacked, arrays.leaves(like), for_export=function.for_export
        )
    # A mask follows from the inputs, so the first draw's stands for all.
    values, masks = found[: len(like.values)], iter(found[len(like.values) :])
    return Outputs(values, [None if mask is None else next(masks)[0] for mask in like.masks])


class CutFunction:
    """A model's graph in three parts: `features`, `noise`, and the `rest`.

    `features` read only the inputs and the shared weights. `noise` reads only a draw's weights and
    key, and is a separate part only for export, because converters cannot draw random numbers.

    Args:
        function: The model.
        program: Its trace, from `function.program_to_run`.
        own: The positions of the weights in which the draws differ.
        xla: Whether to compile the parts with XLA.
        for_export: Whether the parts go into a served model, which gives no masks, and which may be
            differentiated or converted to LiteRT or ONNX.
    """

    def __init__(
        self,
        function: ModelFunction,
        program: graphs.Program,
        own: Collection[int],
        *,
        xla: bool = False,
        for_export: bool = False,
    ) -> None:
        self.program, self.for_export, self.outputs = program, for_export, program.outputs
        self.feature_tensors: list[programs.Value] = []
        self.noise_tensors: list[programs.Value] = []
        self._early_effects: list[programs.Operation] = []
        self.xla = xla
        self._width: int | None = None
        self._of_inputs: set[programs.Operation] = set()
        self._of_each_draw: list[programs.Operation] = []
        substitutes = graphs.EXPORT_SUBSTITUTES if for_export else None
        self._replay = functools.partial(program.replay, substitutes=substitutes)
        if for_export:
            self.outputs = Outputs(program.outputs.values, [None] * len(program.outputs.values))
        self.features = self._features
        self.rest = self.uncompiled_rest = self._rest
        if for_export and program.has_custom_gradient:  # A copy of the graph would lose it.
            self.rest = self.uncompiled_rest = functools.partial(_run_uncut, function)
            return
        self._cut(own)
        if xla:
            self.features = compiling.jit(self._features, xla=True)
            self.rest = compiling.jit(self._rest, xla=True)
            self._width = None

    def suits_vectorizing(self, draws: int, examples: float) -> bool:
        """On a CPU that pays only for a small dense network, where a loop's overhead dominates."""
        return self._width is not None and self._width * draws * examples <= _MOST_TO_VECTORIZE

    def draws_at_once(self, draws: int, examples: int) -> int:
        """How many draws an accelerator should vectorise. It divides `draws`."""
        per_example, fixed = self._activations
        each = max(4 * (per_example * examples + fixed), 1)
        if each > _BYTES_OF_A_LARGE_PASS or not all(map(graphs.vectorizes, self._of_each_draw)):
            return 1
        most = int(sizes.within(_MOST_BYTES_AT_ONCE, devices.free_bytes()) / each)
        return next((n for n in range(min(draws, most), 1, -1) if draws % n == 0), 1)

    def work_per_example(self) -> float:
        """A rough count of one draw's work, in activations."""
        weights = sum(math.prod(each.shape) for each in self.program.specs[0])
        return self._activations[0] + weights / _WEIGHTS_PER_ACTIVATION

    @functools.cached_property
    def _activations(self) -> tuple[float, float]:
        """The numbers that one draw computes for each example, and those it computes only once."""
        of_inputs = [each for each in self._of_each_draw if each in self._of_inputs]
        total, examples = _count_numbers(of_inputs), max(_traced_lengths(self.program))
        return total / examples, _count_numbers(self._of_each_draw) - total

    def noise(self, weights: Mapping[int, Tensor], key: Tensor) -> list[Tensor]:
        return self._replay(self._feeds(weights, None, key), self.noise_tensors)

    def _features(self, shared: Mapping[int, Tensor], x: Nest) -> list[Tensor]:
        return self._replay(self._feeds(shared, x), self.feature_tensors, self._early_effects)

    def _rest(
        self,
        weights: Mapping[int, Tensor],
        x: Nest,
        key: Tensor,
        features: Sequence[Tensor],
        noise: Sequence[Tensor],
    ) -> list[Tensor]:
        """One draw's heads, followed by those of their masks that exist."""
        given = zip([*self.feature_tensors, *self.noise_tensors], [*features, *noise], strict=True)
        feeds = self._feeds(weights, x, key) | {old.name: new for old, new in given}
        return self._replay(feeds, arrays.leaves(self.outputs), self._effects)

    def _cut(self, own: Collection[int]) -> None:
        program, (weights, x, key) = self.program, self.program.inputs
        stateful = [each for each in program.operations if program.has_effect(each)]
        random = filter(program.may_vary, stateful)
        inputs = [tensor.op for tensor in arrays.leaves(x)]
        of_inputs = program.downstream(inputs)
        sources = [*(weights[i].op for i in own), key.op, *random]
        of_draw = program.downstream(sources)
        # Shapes are computed again in each part, so that converters see which of them are fixed.
        early = program.downstream(inputs, through=programs.reads_values) - of_draw
        if all(each.type in programs.ELEMENTWISE for each in early):  # Too little work to share.
            early = set()
        # A longer key also seeds the model's own noise, which changes from one run to the next.
        fixes_noise = self.for_export and compiling.HAS_UNTRACKED_VARIABLES and key.shape[0] == 2
        noisy = program.downstream([key.op]) - of_inputs if fixes_noise else set()
        self._early_effects = [each for each in stateful if each in early]
        self._effects = [each for each in stateful if each not in early and each in of_inputs]

        def is_handed_over(tensor: Tensor) -> bool:
            return program.can_hand_over(tensor) and (tensor.op in noisy or tensor.op in early)

        wanted = [tensor.op for tensor in arrays.leaves(self.outputs)]
        late, read = program.upstream([*wanted, *self._effects], is_handed_over)
        self.feature_tensors = [tensor for tensor in read if tensor.op in early]
        self.noise_tensors = [tensor for tensor in read if tensor.op in noisy]
        # All draws have the same shapes, so arithmetic on shapes needs no vectorising.
        varying = program.downstream(sources, through=programs.reads_values)
        self._of_each_draw, self._of_inputs = [op for op in late if op in varying], of_inputs
        self._width = _dense_width(self._of_each_draw)

    def _feeds(
        self, weights: Mapping[int, Tensor], x: Nest, key: Tensor | None = None
    ) -> dict[str, Tensor]:
        old_weights, old_x, old_key = self.program.inputs
        pairs = [(old_weights[i], value) for i, value in weights.items()]
        pairs += zip(arrays.leaves(old_x), arrays.leaves(x), strict=False)
        return {old.name: new for old, new in [*pairs, (old_key, key)] if new is not None}


class Runner:
    """`run_draws`, traced once for all stacks and batches of one layout.

    It uses XLA if the model does. Under a strategy, the current one or else the model's, each batch
    is spread over this worker's replicas.
    """

    def __init__(
        self, function: CutFunction, stack: Stack, strategy: Any, *, is_mirrored: bool
    ) -> None:
        self._function, self._strategy = function, strategy
        self._shared, self._own = list(stack.shared), list(stack.own)
        weights, x, key = function.program.specs
        shared = [weights[i] for i in self._shared]
        own = [compiling.spec([None, *weights[i].shape], weights[i].dtype) for i in self._own]
        keys = compiling.spec([None, *key.shape], "uint32")
        # Under a strategy each replica computes the features of its own rows.
        handed = [] if strategy else function.feature_tensors
        features = [compiling.spec(tensor.shape, tensor.dtype) for tensor in handed]
        self._features = (
            compiling.trace_for_specs(self._features_of, shared, x) if features else None
        )
        self._traced = functools.cache(
            lambda *how: compiling.trace_for_specs(
                functools.partial(self._run, *how), shared, own, keys, x, features
            )
        )
        self._is_mirrored = is_mirrored
        self._plan = functools.lru_cache(_MOST_PLANS)(self._choose_plan)

    @classmethod
    def of(
        cls,
        function: ModelFunction,
        stack: Stack,
        x: Nest,
        *,
        is_joined: bool = False,
        shares_noise: bool = True,
    ) -> "Runner | EagerRunner":
        """The function's cached runner for stacks and batches like these.

        A joined batch cannot be split, among replicas or into examples that share noise.
        """
        shares_noise = shares_noise and not is_joined
        if function.is_eager:
            return EagerRunner(function, shares_noise)
        program = function.program_to_run(x, stack.keys.shape[1], shares_noise=shares_noise)
        xla = function.uses_xla and not function.strategy()
        strategy = None if is_joined else function.strategy()
        if program.variables:
            function.refuse_live(program.variables, stack.shared | stack.own)

        def make() -> Runner:
            is_mirrored = bool(strategy) and replicas.is_mirrored(function.model)
            cut = CutFunction(function, program, stack.own, xla=xla)
            return cls(cut, stack, strategy, is_mirrored=is_mirrored)

        return function.kept((program, tuple(stack.own), strategy), make)

    def bytes_per_example(self) -> tuple[int, int] | None:
        """The sizes of one draw's outputs and of the features; None if only a run shows them."""
        parts = self._function.outputs.values, self._function.feature_tensors
        outputs, features = map(self._function.program.bytes_per_example, parts)
        return None if outputs is None or features is None else (outputs, features)

    def work_per_example(self) -> float:
        return self._function.work_per_example()

    def features(self, stack: Stack, x: Nest) -> list[Tensor]:
        """The work that is the same for all stacks with these shared weights."""
        return self._features(list(stack.shared.values()), x) if self._features else []

    def __call__(self, stack: Stack, x: Nest, features: list[Tensor]) -> Outputs:
        lengths = [each.shape[0] for each in arrays.leaves(x)]
        run = self._traced(*self._plan(stack.keys.shape[0], max(lengths)))
        return run(list(stack.shared.values()), list(stack.own.values()), stack.keys, x, features)

    def _choose_plan(self, draws: int, examples: int) -> tuple[bool, int | None]:
        """The arguments `vectorize` and `block` of `run_draws`."""
        if not compiling.has_accelerator():
            return not self._strategy and self._function.suits_vectorizing(draws, examples), None
        at_once = 1 if self._is_mirrored else self._function.draws_at_once(draws, examples)
        return at_once > 1, at_once if 1 < at_once < draws else None

    def _features_of(self, shared: list[Tensor], x: Nest) -> list[Tensor]:
        return self._function.features(dict(zip(self._shared, shared, strict=True)), x)

    def _run(
        self,
        vectorize: bool,
        block: int | None,
        shared: Nest,
        own: Nest,
        keys: Tensor,
        x: Nest,
        features: Nest,
    ) -> Outputs:
        def run(x: Nest, shared: Nest, own: Nest, keys: Tensor, features: Nest = None) -> Outputs:
            stack = Stack(
                dict(zip(self._shared, shared, strict=True)),
                dict(zip(self._own, own, strict=True)),
                keys,
            )
            return run_draws(self._function, stack, x, features, vectorize=vectorize, block=block)

        if not self._strategy:
            return run(x, shared, own, keys, features)
        # The replicas' results are joined on their first axis, so the examples must come first.
        on_replica = compiling.without_autograph(lambda *arguments: _transposed(run(*arguments)))
        return _transposed(replicas.map_rows(self._strategy, on_replica, x, shared, own, keys))


class EagerRunner(NamedTuple):
    """As `Runner`, for a model that must not be traced."""

    function: ModelFunction
    shares_noise: bool

    def bytes_per_example(self) -> None:
        return None

    def work_per_example(self) -> float:
        return math.inf

    def features(self, stack: Stack, x: Nest) -> list[Tensor]:
        return []

    def __call__(self, stack: Stack, x: Nest, features: list[Tensor]) -> Outputs:
        run = functools.partial(self.function, shares_noise=self.shares_noise)
        each = [run(stack.weights_of(i), x, key) for i, key in enumerate(stack.keys)]
        values = zip(*(outputs.values for outputs in each), strict=True)
        return Outputs(list(map(ops.stack, values)), each[0].masks)


def _run_uncut(
    function: ModelFunction, weights: Mapping[int, Tensor], x: Nest, key: Tensor, *_: Any
) -> list[Tensor]:
    whole = compiling.jit(function.pass_to_run(), autograph=True)
    return whole([weights[i] for i in sorted(weights)], x, key).values


def _in_blocks(
    run: Callable[[Nest], list[Tensor]], draws: Nest, size: int, like: Sequence[Any]
) -> list[Tensor]:
    """As `run(draws)`, but on `size` draws at a time."""
    count = ops.shape(arrays.leaves(draws)[-1])[0]
    blocks = keras.tree.map_structure(
        lambda each: ops.reshape(each, [count // size, size, *each.shape[1:]]), draws
    )
    found = compiling.loop_over_draws(run, blocks, like)
    return [ops.reshape(each, [count, *ops.shape(each)[2:]]) for each in found]


def _count_numbers(operations: Sequence[programs.Operation]) -> int:
    """The size of all their outputs, with 1 for a length that is unknown."""
    shapes = (tensor.shape for each in operations for tensor in each.outputs)
    known = (shape for shape in shapes if getattr(shape, "rank", 0) is not None)
    return sum(math.prod(length or 1 for length in shape) for shape in known)


def _traced_lengths(program: graphs.Program) -> list[int]:
    return [each.shape[0] or 1 for each in arrays.leaves(program.specs[1])]


def _dense_width(operations: Sequence[programs.Operation]) -> int | None:
    """The widest output for one example, if these are the operations of a dense network."""
    shapes = [tensor.shape for each in operations for tensor in each.outputs]
    is_dense = all(each.type in programs.OF_DENSE_NETWORKS for each in operations)
    if is_dense and all(map(_is_flat, shapes)):
        return max((shape[-1] or 1 for shape in shapes if len(shape)), default=1)
    return None


def _is_flat(shape: Shape) -> bool:
    return getattr(shape, "rank", 0) is not None and len(shape) <= 2 and None not in shape[1:]


def _transposed(outputs: Outputs) -> Outputs:
    return Outputs([ops.swapaxes(each, 0, 1) for each in outputs.values], outputs.masks)
