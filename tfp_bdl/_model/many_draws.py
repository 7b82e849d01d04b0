"""Running a model on the weights of many draws, in one call."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from tfp_bdl._backend import compiling, graphs, ops, replicas, vectorizing
from tfp_bdl._base.types import Nest, Tensor
from tfp_bdl._data import arrays
from tfp_bdl._model.function import ModelFunction, Outputs
from tfp_bdl._model.stages import CutGraph

_MOST_AT_ONCE = 2**16  # Numbers in a layer, of all draws and examples. Past it a loop is as fast.


class Stack(NamedTuple):
    """Some draws of one function. Weights are known by their positions."""

    shared: dict[int, Tensor]
    own: dict[int, Tensor]  # Each has a leading axis of draws.
    keys: Tensor  # `uint32[draws, 2]`, or with two more words for the model's own noise.

    def weights_of(self, draw: Any) -> dict[int, Tensor]:
        return self.shared | {i: stacked[draw] for i, stacked in self.own.items()}

    def with_noise(self, keys: Tensor) -> "Stack":
        return self._replace(keys=ops.concatenate([self.keys, ops.cast(keys, "uint32")], 1))


class Runner:
    """Gives each head's outputs, `[draws, examples, ...]`, and its mask, for stacks of one layout.

    It uses XLA if the model does. Under a strategy, the current one or else the model's, each batch
    is spread over this worker's replicas.
    """

    def __init__(self, program: graphs.Program, stack: Stack, strategy: Any, *, xla: bool) -> None:
        self._program, self._strategy = program, strategy
        self._stages = stages = CutGraph(program, stack.own)
        self._layout = list(stack.shared), list(stack.own)
        self._rest = compiling.jit(stages.rest, xla=True) if xla else stages.rest
        self._features = compiling.jit(stages.features, xla=True) if xla else stages.features
        weights, x, key = program.specs
        shared = [weights[i] for i in stack.shared]
        own = [compiling.spec([None, *weights[i].shape], weights[i].dtype) for i in stack.own]
        draws = [*own, compiling.spec([None, *key.shape], "uint32")]
        features = (
            [] if strategy else [compiling.spec(t.shape, t.dtype) for t in stages.feature_tensors]
        )
        self._width = None if xla or strategy else stages.dense_width()
        self._traced = functools.cache(
            lambda way: compiling.for_specs(way, shared, draws, x, features)
        )
        self._prepare = compiling.for_specs(self._features_of, shared, x) if features else None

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
        """A joined batch cannot be split, among replicas or into examples that share noise."""
        shares_noise = shares_noise and not is_joined
        if function.is_eager:
            return EagerRunner(function, shares_noise)
        program = function.program_to_run(x, stack.keys.shape[1], shares_noise=shares_noise)
        xla = function.uses_xla and not function.strategy()
        strategy = None if is_joined else function.strategy()
        function.refuse_live(program.variables, stack.shared | stack.own)
        return function.kept(
            (program, tuple(stack.own), strategy),
            lambda: cls(program, stack, strategy, xla=xla),
        )

    def bytes_per_example(self) -> tuple[int, int] | None:
        """Of one draw's outputs, and of the features; None if only a run would show them."""
        groups = self._program.outputs.values, self._stages.feature_tensors
        outputs, features = map(self._program.bytes_per_example, groups)
        return None if outputs is None or features is None else (outputs, features)

    def features(self, stack: Stack, x: Nest) -> list[Tensor]:
        """The work that is the same for all stacks with these shared weights."""
        return self._prepare(list(stack.shared.values()), x) if self._prepare else []

    def __call__(self, stack: Stack, x: Nest, features: list[Tensor]) -> Outputs:
        draws = [*stack.own.values(), stack.keys]
        way: Callable[..., Outputs] = self._spread if self._strategy else self._loop
        if (
            self._width
            and self._width * len(stack.keys) * len(arrays.leaves(x)[0]) <= _MOST_AT_ONCE
        ):
            way = self._together
        return self._traced(way)(list(stack.shared.values()), draws, x, features)

    def _features_of(self, shared: list[Tensor], x: Nest) -> list[Tensor]:
        return self._features(dict(zip(self._layout[0], shared, strict=True)), x)

    def _loop(self, shared: Nest, draws: Nest, x: Nest, features: Nest) -> Outputs:
        like = arrays.leaves(self._program.outputs)
        over = functools.partial(vectorizing.one_by_one, like=like)
        return self._mapped(over, shared, draws, x, features)

    def _together(self, *arguments: Nest) -> Outputs:
        return self._mapped(vectorizing.together, *arguments)

    def _mapped(
        self, over: Callable[..., Nest], shared: Nest, draws: Nest, x: Nest, features: Nest
    ) -> Outputs:
        @compiling.as_written
        def one(draw: list[Tensor]) -> list[Tensor]:
            *own, key = draw
            weights = dict(zip(itertools.chain(*self._layout), [*shared, *own], strict=True))
            return arrays.leaves(self._rest(weights, x, key, features))

        found, outputs = iter(over(one, draws)), self._program.outputs
        values = [next(found) for _ in outputs.values]
        return Outputs(values, [None if mask is None else next(found)[0] for mask in outputs.masks])

    def _spread(self, shared: Nest, draws: Nest, x: Nest, _: Nest) -> Outputs:
        def swapped(outputs: Outputs) -> Outputs:
            values = [ops.swapaxes(each, 0, 1) for each in outputs.values]
            return Outputs(values, outputs.masks)

        @compiling.as_written
        def on_replica(x: Nest, shared: Nest, draws: Nest) -> Outputs:
            return swapped(self._loop(shared, draws, x, self._features_of(shared, x)))

        return swapped(replicas.map_rows(self._strategy, on_replica, x, shared, draws))


class EagerRunner(NamedTuple):
    """As `Runner`, for a model that is not to be traced."""

    function: ModelFunction
    shares_noise: bool

    def bytes_per_example(self) -> None:
        return None

    def features(self, stack: Stack, x: Nest) -> list[Tensor]:
        return []

    def __call__(self, stack: Stack, x: Nest, features: list[Tensor]) -> Outputs:
        run = functools.partial(self.function, shares_noise=self.shares_noise)
        each = [run(stack.weights_of(i), x, key) for i, key in enumerate(stack.keys)]
        values = zip(*(outputs.values for outputs in each), strict=True)
        return Outputs(list(map(ops.stack, values)), each[0].masks)
