"""What a posterior is made of: draws, grouped by their function and read as stacked arrays."""

import dataclasses
import functools
import math
import uuid
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np

from tfp_bdl._backend import compiling, ops
from tfp_bdl._base import Nest, Tensor
from tfp_bdl._data import Columns, Rows, check_column_order, streams
from tfp_bdl._model import (
    ModelFunction,
    Preprocess,
    holds_code,
    model_config,
    preprocess_all,
    preprocessor_layers,
    preprocessor_of,
)
from tfp_bdl._tables import schema_of

STACK_BYTES = 16 * 2**20  # A stack ends with the draw that takes it to this size.
_MOST_GROWTH = 1.2  # Of the memory that two groups take, if they are to be joined.

# Weights by their position in `model.weights`.
Values = dict[int, np.ndarray]
# Two unsigned 32-bit words, which determine what a model's random layers draw.
Key = Sequence[int]


@dataclasses.dataclass(frozen=True)
class Record:
    """Notes on how a draw was made, for the diagnostics and for reweighting."""

    step: int | None = None
    cycle: int | None = None
    step_size: float | None = None
    # A sampler's settings and state.
    temperature: float | None = None
    num_data: int | None = None
    examples: Sequence[int] | None = None  # Bounds on the number of examples that `fit` received.
    kinetic: Sequence[tuple[str, float, int]] | None = None  # Path, summed temperature, size.
    seed: int | None = None  # Of the sampler's noise.
    weighted: bool = False  # Whether `fit` had class or sample weights.


@dataclasses.dataclass(eq=False)
class Chain:
    """What the draws of one run have in common.

    Attributes:
        optimized: The weights at the end of the run's optimising stage, in the form of a draw's
            `values`. They are no draw, but a baseline for the draws. Only this field ever changes.
    """

    function: ModelFunction
    shared: Values  # The weights for which a draw has no value of its own.
    id: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex[:12])
    priors: list[Any] | None = None  # For each sampled weight, its position and prior's config.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # What made it, as JSON.
    optimized: Values | Callable[[], Values] | None = dataclasses.field(default=None, repr=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Draw:
    """One function from inputs to outputs.

    A draw refers to no other draw's weights, so thinning a posterior frees memory.

    Attributes:
        values: The weights in which the draw differs from `chain.shared`. To keep them out of
            memory, give a function that returns them, with the same values at every call.
        own_key: The key for the model's random layers, if the draw has one of its own.
        weight: The draw's relative share of a posterior's mixture.
        is_markov: Whether the chain's draws are successive states of a Markov chain, whose mixing
            can be checked. Otherwise they are independent.
    """

    chain: Chain
    record: Record
    values: Values | Callable[[], Values] = dataclasses.field(repr=False)
    own_key: Key | None = None
    weight: float = 1.0
    is_markov: bool = True

    def key(self) -> Key:
        """The key for the model's random layers.

        A sampler's draw has no key of its own, yet must be one function even if the model has such
        layers. So its key is made from its step.
        """
        return self.own_key or (0, (self.record.step or 0) % 2**32)

    def read(self) -> Values:
        return self.values() if callable(self.values) else self.values

    def weights(self) -> list[np.ndarray]:
        """All of `model.weights`."""
        values = self.chain.shared | self.read()
        return [values[i] for i in range(len(self.chain.function.variables))]

    def tensors(self) -> list[Tensor]:
        """As `weights`, in the variables' dtypes."""
        values = self.weights()
        for i, variable in enumerate(self.chain.function.variables):
            values[i] = ops.namespace().cast(values[i], variable.dtype)  # Frees each array in turn.
        return values

    def updated(self, values: Values) -> Self:
        """The same draw with some weights replaced, such as BatchNorm's statistics."""
        return dataclasses.replace(self, values=functools.partial(_overlaid, self, values))


class Stack(NamedTuple):
    """The tensors of some draws of one function. Weights are keyed by their positions."""

    shared: dict[int, Tensor]
    own: dict[int, Tensor]  # Each has a leading axis of draws.
    keys: Tensor  # `uint32[draws, 2]`, or with two more words for the model's own noise.

    def weights_of(self, draw: int) -> dict[int, Tensor]:
        return self.shared | {i: stacked[draw] for i, stacked in self.own.items()}

    def with_noise(self, keys: Tensor) -> "Stack":
        return self._replace(keys=ops.concatenate([self.keys, ops.cast(keys, "uint32")], 1))


class DrawGroup:
    """The draws of one chain, or of several chains that have one function, read stacked.

    Attributes:
        draws: The draws, by their positions in the posterior.
        shared: The weights that all the group's chains share.
    """

    def __init__(self, function: ModelFunction, draws: dict[int, Draw], shared: Values) -> None:
        self.function, self.draws, self.shared = function, draws, shared
        self._whole: Stack | None = None

    def read(self, positions: Sequence[int]) -> Stack:
        """The draws at these positions, in one stack."""
        return self._stacked({position: self._own_values(position) for position in positions})

    def stacks(self, chosen: range, cache_bytes: int) -> Iterator[tuple[list[int], Stack]]:
        """The positions and tensors of the chosen draws, about `STACK_BYTES` at a time.

        If one stack of under `cache_bytes` holds the whole group, it is kept for the next call.
        """
        positions = [position for position in self.draws if position in chosen]
        if self._whole is not None and len(positions) == len(self.draws):
            yield positions, self._whole
            return
        size, pending = 0, {}
        for position in positions:
            pending[position] = self._own_values(position)
            size += sum(np.asarray(value).nbytes for value in pending[position].values())
            if size >= STACK_BYTES or position == positions[-1]:
                stack = self._stacked(pending)
                if len(pending) == len(self.draws) and size < cache_bytes:
                    self._whole = stack
                yield list(pending), stack
                del stack  # Frees it before the next one is read.
                size, pending = 0, {}

    def num_bytes(self) -> int:
        """The size of all the draws' weights, with the shared ones counted once."""
        sizes = [math.prod(v.shape) * np.dtype(v.dtype).itemsize for v in self.function.slots]
        return sum(n * (1 if i in self.shared else len(self.draws)) for i, n in enumerate(sizes))

    def joined(self, other: "DrawGroup") -> "DrawGroup | None":
        """Both groups as one; None if that would repeat many weights, as with two backbones."""
        shared = {
            i: value
            for i, value in self.shared.items()
            if i in other.shared
            and (value is other.shared[i] or np.array_equal(value, other.shared[i]))
        }
        both = DrawGroup(self.function, dict(sorted((self.draws | other.draws).items())), shared)
        is_compact = both.num_bytes() <= _MOST_GROWTH * (self.num_bytes() + other.num_bytes())
        return both if is_compact else None

    def _own_values(self, position: int) -> Values:
        draw = self.draws[position]
        of_chain = {i: value for i, value in draw.chain.shared.items() if i not in self.shared}
        return of_chain | self.function.as_arguments(draw.read(), draw.chain.shared)

    def _stacked(self, values: dict[int, Values]) -> Stack:
        """Empties each draw's `values` on the way, so that no weight is held twice."""
        own = {}
        for i in sorted(set().union(*values.values())):
            rows = [each.pop(i) if i in each else self.shared[i] for each in values.values()]
            # A large draw is alone in its stack, and a view of it saves a copy.
            own[i] = self._tensor(i, np.stack(rows) if rows[1:] else np.expand_dims(rows[0], 0))
        shared = {i: tensor for i, tensor in self._shared_tensors.items() if i not in own}
        keys = [self.draws[position].key() for position in values]
        return Stack(shared, own, ops.namespace().cast(keys, "uint32"))

    @functools.cached_property
    def _shared_tensors(self) -> dict[int, Tensor]:
        return {i: self._tensor(i, self.shared[i]) for i in sorted(self.shared)}

    def _tensor(self, position: int, value: np.ndarray) -> Tensor:
        return ops.namespace().cast(value, self.function.slots[position].dtype)


class Draws(tuple[Draw, ...]):
    """A posterior's draws, with what is worth keeping from one prediction to the next."""

    def __init__(self, _: Sequence[Draw]) -> None:
        self.chains = list(dict.fromkeys(draw.chain for draw in self))
        self.functions = list(dict.fromkeys(chain.function for chain in self.chains))
        self.measured_sizes: dict[Hashable, tuple[int, int]] = {}  # By the layout of an example.
        self._groups: dict[Hashable, list[DrawGroup]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Draws, (tuple(self),)

    def groups(self, x: Nest) -> list[DrawGroup]:
        """The draws that can run together, because their models have one graph for inputs like `x`.

        With None for `x`, only the draws of one model are grouped.
        """
        kinds: dict[ModelFunction, Hashable] = {each: each for each in self.functions}
        if x is not None and len(self.functions) > 1:
            if not streams.is_joined(Rows(x)):  # On JAX each batch size would have its own graph.
                x = keras.tree.map_structure(_spec_for_any_batch, x)
            traced = [each for each in self.functions if not each.is_eager]
            kinds |= {each: (each.program_for(x).fingerprint, each.linearized) for each in traced}
        if (key := tuple(kinds.values())) not in self._groups:
            self._groups.setdefault(key, self._grouped_by(kinds))
        return self._groups[key]

    def stacks(self, x: Nest, chosen: range) -> Iterator[tuple[DrawGroup, list[int], Stack]]:
        """The draws at the chosen positions, a few at a time: their group, positions and stack."""
        groups = self.groups(x)
        for group in groups:
            for positions, stack in group.stacks(chosen, STACK_BYTES // len(groups)):
                yield group, positions, stack
                del stack  # Frees it before the next one is read.

    @functools.cached_property
    def columns(self) -> Columns:
        """The labels in the data frames that the chains were trained on, as far as is known."""
        found: Columns = {}
        for chain in self.chains:
            own = chain.settings.get("columns", {})
            # A store may hold chains with altogether different labels. The first chain's count.
            comparable = {p: own[p] for p in own if set(own[p]) == set(found.get(p, ()))}
            check_column_order(comparable, found)
            found = own | found
        schema, *others = (schema_of(function.model) for function in self.functions)
        if any(other != schema for other in others):
            raise ValueError(
                "Posteriors of raw tables can be merged only if they encode a table alike, which "
                "needs the same training rows. Take `predict_draws` of each, and give the joined "
                "outputs to `Prediction`."
            )
        return found if schema is None else found | {"x": schema}

    def preprocessed(self, batch: Rows) -> Rows:
        """The batch as the models take it, after any keras-hub preprocessor."""
        return preprocess_all(self._preprocessors, batch) if self._preprocessors else batch

    @functools.cached_property
    def _preprocessors(self) -> list[Preprocess]:
        if not any(each.has_preprocessor for each in self.functions):
            return []

        def kind(chain: Chain) -> Hashable:
            has_weights = any(each.weights for each in preprocessor_layers(chain.function.model))
            return chain if has_weights else chain.function

        chains = {kind(chain): chain for chain in self.chains}.values()
        return [preprocessor_of(chain.function.model, chain.shared) for chain in chains]

    def _grouped_by(self, kinds: dict[ModelFunction, Hashable]) -> list[DrawGroup]:
        by_chain = {chain: DrawGroup(chain.function, {}, chain.shared) for chain in self.chains}
        for position, draw in enumerate(self):
            by_chain[draw.chain].draws[position] = draw
        groups: list[DrawGroup] = []
        for new in by_chain.values():
            for index, old in enumerate(groups):
                if kinds[old.function] == kinds[new.function] and (both := old.joined(new)):
                    groups[index] = both
                    break
            else:
                groups.append(new)
        return groups


def serialize_for_store(value: Any) -> Any:
    """The config of a likelihood or a prior, or None if it has no config that is free of code."""
    try:
        config = model_config(value)
    except (NotImplementedError, TypeError, ValueError):
        return None
    return None if holds_code(config) else config


def _overlaid(draw: Draw, values: Values) -> Values:
    return draw.read() | values


def _spec_for_any_batch(part: Any) -> Any:
    return None if part is None else compiling.spec([None, *part.shape[1:]], part.dtype)
