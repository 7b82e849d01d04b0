"""Running a model on the weights of many draws, in one call."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from tfp_bdl._backend import compiling, ops, replicas
from tfp_bdl._base import Nest, Tensor
from tfp_bdl._data import arrays, streams
from tfp_bdl._graph import graphs
from tfp_bdl._model import (
    ModelFunction,
    Outputs,
    Preprocess,
    has_preprocessor,
    preprocess_all,
    preprocessor_layers,
    preprocessor_of,
)
from tfp_bdl._posterior.cutting import CutGraph
from tfp_bdl._store import Chain, Draw, Values

# MERGED many_draws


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
        over = functools.partial(compiling.loop_over_draws, like=like)
        return self._mapped(over, shared, draws, x, features)

    def _together(self, *arguments: Nest) -> Outputs:
        return self._mapped(compiling.vectorize_draws, *arguments)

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


# MERGED _lineup:
# Sorting a posterior's draws into those that can run together, and stacking their weights.


STACK_BYTES = 16 * 2**20  # A stack ends with the draw that takes it to this size.


class DrawGroup:
    """Draws of one function of the weights, though perhaps of several chains.

    Attributes:
        positions: Those of its draws in the posterior.
        common: The weights that all its chains share.
    """

    def __init__(self, function: ModelFunction, positions: list[int], common: Values) -> None:
        self.function, self.positions, self.common = function, positions, common

    def bytes_held(self) -> int:
        """By the weights of all its draws, with the common ones held once."""
        sizes = [math.prod(v.shape) * np.dtype(v.dtype).itemsize for v in self.function.slots]
        return sum(
            n * (1 if i in self.common else len(self.positions)) for i, n in enumerate(sizes)
        )

    def joined(self, other: "DrawGroup") -> "DrawGroup | None":
        """None if that would repeat many weights, as for two chains on different backbones."""
        common = {
            i: value
            for i, value in self.common.items()
            if i in other.common
            and (value is other.common[i] or np.array_equal(value, other.common[i]))
        }
        both = DrawGroup(self.function, sorted([*self.positions, *other.positions]), common)
        return both if both.bytes_held() <= 1.2 * (self.bytes_held() + other.bytes_held()) else None

    def own_values(self, draw: Draw) -> Values:
        shared = draw.chain.shared
        own = self.function.as_arguments(draw.read(), shared)
        return {i: value for i, value in shared.items() if i not in self.common} | own

    def stack(self, draws: Sequence[Draw], values: Sequence[Values]) -> Stack:
        """`values` are the draws' `own_values`. They are emptied, so that none is held twice."""
        own = {}
        for i in sorted(set().union(*values)):
            rows = [each.pop(i) if i in each else self.common[i] for each in values]
            own[i] = self._tensor(i, np.stack(rows) if rows[1:] else np.expand_dims(rows[0], 0))
        shared = {i: tensor for i, tensor in self._common_tensors.items() if i not in own}
        return Stack(shared, own, ops.namespace().cast([draw.key() for draw in draws], "uint32"))

    @functools.cached_property
    def _common_tensors(self) -> dict[int, Tensor]:
        return {i: self._tensor(i, self.common[i]) for i in sorted(self.common)}

    def _tensor(self, position: int, value: np.ndarray) -> Tensor:
        return ops.namespace().cast(value, self.function.slots[position].dtype)


class DrawBatch(NamedTuple):
    """Some of a cohort's draws, ready to run."""

    cohort: DrawGroup
    positions: list[int]
    stack: Stack


class DrawCache:
    """A posterior's draws, and what is worth keeping from one prediction to the next."""

    def __init__(self, draws: Sequence[Draw]) -> None:
        self.draws = draws
        self.chains: dict[Chain, list[int]] = {}
        for position, draw in enumerate(draws):
            self.chains.setdefault(draw.chain, []).append(position)
        self.functions = list(dict.fromkeys(chain.function for chain in self.chains))
        self.probes: dict[Hashable, tuple[int, int]] = {}  # For `Passes`.
        self._cohorts: dict[Hashable, list[DrawGroup]] = {}
        self._whole: dict[DrawGroup, DrawBatch] = {}

    def preprocessed(self, batch: streams.Rows) -> streams.Rows:
        """The batch as the models take it, if any has a preprocessor."""
        return preprocess_all(self._preprocessors, batch) if self._preprocessors else batch

    @functools.cached_property
    def _preprocessors(self) -> list[Preprocess]:
        if not any(has_preprocessor(each.model) for each in self.functions):
            return []

        def kind(chain: Chain) -> Hashable:
            has_weights = any(each.weights for each in preprocessor_layers(chain.function.model))
            return chain if has_weights else chain.function

        chains = {kind(chain): chain for chain in self.chains}.values()
        return [preprocessor_of(c.function.model, c.shared) for c in chains]

    def cohorts(self, x: Nest) -> list[DrawGroup]:
        """Models are alike if their graphs are, for inputs like `x`. With None, if they are one."""
        is_compared = x is not None and len(self.functions) > 1
        # On JAX each length of batch has a graph of its own.
        if is_compared and not streams.is_joined(streams.Rows(x)):
            x = keras.tree.map_structure(_of_any_batch, x)
        kinds = {
            each: (each.program_for(x).fingerprint, each.linearized)
            if is_compared and not each.is_eager
            else each
            for each in self.functions
        }
        if (key := tuple(kinds.values())) not in self._cohorts:
            found: list[DrawGroup] = []
            for chain, positions in self.chains.items():
                new = DrawGroup(chain.function, positions, chain.shared)
                for index, old in enumerate(found):
                    if kinds[old.function] == kinds[new.function] and (both := old.joined(new)):
                        found[index] = both
                        break
                else:
                    found.append(new)
            self._cohorts.setdefault(key, found)
        return self._cohorts[key]

    def squads(self, x: Nest, chosen: range) -> Iterator[DrawBatch]:
        """The chosen draws, read a few at a time."""
        for cohort in (cohorts := self.cohorts(x)):
            positions = [position for position in cohort.positions if position in chosen]
            if positions == cohort.positions and cohort in self._whole:
                yield self._whole[cohort]
            else:
                yield from self._read(cohort, positions, STACK_BYTES // len(cohorts))

    def _read(
        self, cohort: DrawGroup, positions: list[int], bytes_to_keep: int
    ) -> Iterator[DrawBatch]:
        start, size, values = 0, 0, []
        for stop, position in enumerate(positions, 1):
            values.append(cohort.own_values(self.draws[position]))
            size += sum(np.asarray(value).nbytes for value in values[-1].values())
            if size < STACK_BYTES and stop < len(positions):
                continue
            members = positions[start:stop]
            squad = DrawBatch(
                cohort, members, cohort.stack([self.draws[i] for i in members], values)
            )
            if members == cohort.positions and size < bytes_to_keep:
                self._whole[cohort] = squad
            start, size, values = stop, 0, []
            yield squad
            del squad  # Before the next is read.


def _of_any_batch(part: Any) -> Any:
    return None if part is None else compiling.spec([None, *part.shape[1:]], part.dtype)
