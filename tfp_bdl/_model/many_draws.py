"""Running a model on the weights of many draws, in one call."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfp_bdl._backend import graphs, replicas
from tfp_bdl._base.types import Nest
from tfp_bdl._data import arrays
from tfp_bdl._model.function import ModelFunction, Outputs
from tfp_bdl._model.stages import CutGraph

_MOST_AT_ONCE = 2**16  # Numbers in a layer, of all draws and examples. Past it a loop is as fast.


class Stack(NamedTuple):
    """Some draws of one function. Weights are known by their positions."""

    shared: dict[int, tf.Tensor]
    own: dict[int, tf.Tensor]  # Each has a leading axis of draws.
    keys: tf.Tensor  # `uint32[draws, 2]`

    def weights_of(self, draw: Any) -> dict[int, tf.Tensor]:
        return self.shared | {i: stacked[draw] for i, stacked in self.own.items()}


class Runner:
    """Gives each head's outputs, `[draws, examples, ...]`, and its mask, for stacks of one layout.

    It uses XLA if the model does. Under a strategy, the current one or else the model's, each batch
    is spread over this worker's replicas.
    """

    def __init__(self, program: graphs.Program, stack: Stack, strategy: Any, *, xla: bool) -> None:
        self._program, self._strategy = program, strategy
        self._stages = stages = CutGraph(program, stack.own)
        self._layout = list(stack.shared), list(stack.own)
        self._rest = _compiled(stages.rest) if xla else stages.rest
        self._features = _compiled(stages.features) if xla else stages.features
        weights, x, _ = program.specs
        shared = [weights[i] for i in stack.shared]
        own = [tf.TensorSpec([None, *weights[i].shape], weights[i].dtype) for i in stack.own]
        draws = [*own, tf.TensorSpec([None, 2], tf.uint32)]
        features = [] if strategy else list(map(tf.TensorSpec.from_tensor, stages.feature_tensors))
        self._width = None if xla or strategy else stages.dense_width()
        self._traced = functools.cache(lambda way: _traced(way, shared, draws, x, features))
        self._prepare = _traced(self._features_of, shared, x) if features else None

    @classmethod
    def of(cls, function: ModelFunction, stack: Stack, x: Nest) -> "Runner | EagerRunner":
        if function.is_eager:
            return EagerRunner(function)
        program, strategy = function.program_for(x), function.strategy()
        function.refuse_live(program.traced.variables, stack.shared | stack.own)
        return function.kept(
            (program, tuple(stack.own), strategy),
            lambda: cls(program, stack, strategy, xla=function.uses_xla and not strategy),
        )

    def bytes_per_example(self) -> tuple[int, int] | None:
        """Of one draw's outputs, and of the features; None if only a run would show them."""
        groups = self._program.outputs.values, self._stages.feature_tensors
        shapes = [tensor.shape for group in groups for tensor in group]
        if not all(s.rank and s[0] is None and s[1:].is_fully_defined() for s in shapes):
            return None
        outputs, features = (
            sum(t.shape[1:].num_elements() * t.dtype.size for t in g) for g in groups
        )
        return outputs, features

    def features(self, stack: Stack, x: Nest) -> list[tf.Tensor]:
        """The work that is the same for all stacks with these shared weights."""
        return self._prepare(list(stack.shared.values()), x) if self._prepare else []

    def __call__(self, stack: Stack, x: Nest, features: list[tf.Tensor]) -> Outputs:
        draws = [*stack.own.values(), stack.keys]
        way: Callable[..., Outputs] = self._spread if self._strategy else self._loop
        if (
            self._width
            and self._width * len(stack.keys) * len(arrays.leaves(x)[0]) <= _MOST_AT_ONCE
        ):
            way = self._together
        return self._traced(way)(list(stack.shared.values()), draws, x, features)

    def _features_of(self, shared: list[tf.Tensor], x: Nest) -> list[tf.Tensor]:
        return self._features(dict(zip(self._layout[0], shared, strict=True)), x)

    def _loop(self, shared: Nest, draws: Nest, x: Nest, features: Nest) -> Outputs:
        def one_by_one(function: Callable[[Nest], Nest], draws: Nest) -> Nest:
            return tf.map_fn(
                tf.autograph.experimental.do_not_convert(lambda i: function([d[i] for d in draws])),
                tf.range(tf.shape(draws[-1])[0]),
                fn_output_signature=[each.dtype for each in arrays.leaves(self._program.outputs)],
                parallel_iterations=1,  # So that one draw's activations are held at a time.
            )

        return self._mapped(one_by_one, shared, draws, x, features)

    def _together(self, *arguments: Nest) -> Outputs:
        return self._mapped(tf.vectorized_map, *arguments)

    def _mapped(
        self, over: Callable[..., Nest], shared: Nest, draws: Nest, x: Nest, features: Nest
    ) -> Outputs:
        @tf.autograph.experimental.do_not_convert
        def one(draw: list[tf.Tensor]) -> list[tf.Tensor]:
            *own, key = draw
            weights = dict(zip(itertools.chain(*self._layout), [*shared, *own], strict=True))
            return arrays.leaves(self._rest(weights, x, key, features))

        found, outputs = iter(over(one, draws)), self._program.outputs
        values = [next(found) for _ in outputs.values]
        return Outputs(values, [None if mask is None else next(found)[0] for mask in outputs.masks])

    def _spread(self, shared: Nest, draws: Nest, x: Nest, _: Nest) -> Outputs:
        def swapped(outputs: Outputs) -> Outputs:
            values = [tf.experimental.numpy.swapaxes(each, 0, 1) for each in outputs.values]
            return Outputs(values, outputs.masks)

        @tf.autograph.experimental.do_not_convert
        def on_replica(x: Nest, shared: Nest, draws: Nest) -> Outputs:
            return swapped(self._loop(shared, draws, x, self._features_of(shared, x)))

        return swapped(replicas.map_rows(self._strategy, on_replica, x, shared, draws))


class EagerRunner(NamedTuple):
    """As `Runner`, for a model that is not to be traced."""

    function: ModelFunction

    def bytes_per_example(self) -> None:
        return None

    def features(self, stack: Stack, x: Nest) -> list[tf.Tensor]:
        return []

    def __call__(self, stack: Stack, x: Nest, features: list[tf.Tensor]) -> Outputs:
        each = [self.function(stack.weights_of(i), x, key) for i, key in enumerate(stack.keys)]
        values = zip(*(outputs.values for outputs in each), strict=True)
        return Outputs(list(map(tf.stack, values)), each[0].masks)


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return tf.function(function, jit_compile=True, autograph=False)


def _traced(function: Callable[..., Any], *specs: Nest) -> Callable[..., Any]:
    return tf.function(function, autograph=False).get_concrete_function(*specs)
