"""What a posterior is made of: draws, grouped by their function and read as stacked arrays."""

import bisect
import dataclasses
import functools
import math
import uuid
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np

from tfp_bdl._backend import compiling, devices, ops
from tfp_bdl._base import Nest, Tensor, sizes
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
from tfp_bdl._store.device_cache import DeviceCache
from tfp_bdl._tables import schema_of

STACK_BYTES = 16 * 2**20  # A stack ends with the draw that takes it to this size.
_DEVICE_STACK_BYTES = 64 * 2**20  # On an accelerator, where each call must have work enough.
_MOST_GROWTH = 1.2  # Of the memory that two groups take, if they are to be joined.
_MOST_TRIED = 8  # A chain is compared with the latest groups only, or the time would be quadratic.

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
    """The tensors of some draws of one function. Weights are keyed by their positions.

    On an accelerator the last draw may be repeated, so that stacks have few sizes to compile for.
    """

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

    def __init__(
        self, function: ModelFunction, draws: dict[int, Draw], shared: Values, cache: DeviceCache
    ) -> None:
        self.function, self.draws, self.shared, self._cache = function, draws, shared, cache
        self._id = object()  # A key that held the group would keep the cache alive in a cycle.

    def read(self, positions: Sequence[int]) -> Stack:
        """The draws at these positions, in one stack."""
        values = [self._own_values(position) for position in positions]
        return self._stacked(positions, values, len(positions))

    def stacks(self, chosen: range, cache_bytes: int) -> Iterator[tuple[list[int], Stack]]:
        """The positions and tensors of the chosen draws, a stack at a time.

        An accelerator keeps as many stacks for the next call as its budget allows. A CPU, where
        they would double the draws' memory, keeps a whole group of under `cache_bytes`.
        """
        start, stop = (bisect.bisect_left(self._positions, n) for n in (chosen.start, chosen.stop))
        if start == stop:
            return
        if devices.free_bytes() is None:
            yield from self._stacks_on_host(self._positions[start:stop], cache_bytes)
            return
        size = self._draws_in_a_stack
        for first in range(start - start % size, stop, size):
            rows = range(max(start, first), min(stop, first + size))
            yield self._positions[rows.start : rows.stop], self._stack_on_device(first, rows)

    def num_bytes(self) -> int:
        """The size of all the draws' weights, with the shared ones counted once."""
        return self._num_bytes(self.shared, len(self.draws))

    def absorb(self, other: "DrawGroup") -> bool:
        """Takes the other's draws, unless that would repeat many weights, as with two backbones."""
        shared = {
            i: value
            for i, value in self.shared.items()
            if i in other.shared
            and (value is other.shared[i] or np.array_equal(value, other.shared[i]))
        }
        joined = self._num_bytes(shared, len(self.draws) + len(other.draws))
        if is_compact := joined <= _MOST_GROWTH * (self.num_bytes() + other.num_bytes()):
            self.draws.update(other.draws)
            self.shared = shared
        return is_compact

    def _num_bytes(self, shared: Values, count: int) -> int:
        each = (math.prod(v.shape) * np.dtype(v.dtype).itemsize for v in self.function.slots)
        return sum(size * (1 if i in shared else count) for i, size in enumerate(each))

    def _stacks_on_host(
        self, positions: list[int], cache_bytes: int
    ) -> Iterator[tuple[list[int], Stack]]:
        if len(positions) == len(self.draws) and (whole := self._cache.get((self._id, "whole"))):
            yield positions, whole
            return
        size, pending = 0, {}
        for position in positions:
            pending[position] = self._own_values(position)
            size += _num_bytes_of(pending[position])
            if size >= STACK_BYTES or position == positions[-1]:
                stack = self._stacked(list(pending), list(pending.values()), len(pending))
                if len(pending) == len(self.draws) and size < cache_bytes:
                    self._cache.keep((self._id, "whole"), stack, size)
                yield list(pending), stack
                del stack  # Frees it before the next one is read.
                size, pending = 0, {}

    def _stack_on_device(self, first: int, rows: range) -> Stack:
        """Some rows of `_positions`, which lie in the stack that starts at the row `first`."""
        positions = self._positions[first : first + self._draws_in_a_stack]
        if (stack := self._cache.get((self._id, first))) is None:
            self._shared_tensors()  # They come first in the budget.
            size = self._padded(len(positions)) * self._bytes_of_a_draw
            if not self._cache.make_room(size):
                return self._read_padded(self._positions[rows.start : rows.stop])
            self._cache.keep((self._id, first), stack := self._read_padded(positions), size)
        if len(rows) == len(positions):
            return stack
        taken = np.minimum(rows.start + np.arange(self._padded(len(rows))), rows[-1]) - first
        indices = ops.on_device(taken.astype(np.int32))
        own = {i: ops.take(each, indices) for i, each in stack.own.items()}
        return Stack(stack.shared, own, ops.take(stack.keys, indices))

    def _read_padded(self, positions: Sequence[int]) -> Stack:
        values = [self._own_values(position) for position in positions]
        return self._stacked(positions, values, self._padded(len(positions)))

    def _padded(self, count: int) -> int:
        return sizes.rounded_up(count) if self.function.compiles_each_size else count

    @functools.cached_property
    def _positions(self) -> list[int]:
        return sorted(self.draws)

    @functools.cached_property
    def _bytes_of_a_draw(self) -> int:
        return _num_bytes_of(self._own_values(self._positions[0])) + 8  # With its key.

    @functools.cached_property
    def _draws_in_a_stack(self) -> int:
        fit = sizes.within(_DEVICE_STACK_BYTES, devices.free_bytes()) / self._bytes_of_a_draw
        return len(self.draws) if fit >= len(self.draws) else sizes.rounded_down(fit)

    def _own_values(self, position: int) -> Values:
        draw = self.draws[position]
        of_chain = {i: value for i, value in draw.chain.shared.items() if i not in self.shared}
        return of_chain | self.function.as_arguments(draw.read(), draw.chain.shared)

    def _stacked(self, positions: Sequence[int], values: list[Values], count: int) -> Stack:
        """Empties each draw's `values` on the way, so that no weight is held twice."""
        own, repeats = {}, count - len(positions)
        for i in sorted(set().union(*values)):
            rows = [each.pop(i) if i in each else self.shared[i] for each in values]
            rows += rows[-1:] * repeats
            # A large draw is alone in its stack, and a view of it saves a copy.
            own[i] = self._tensor(i, np.stack(rows) if rows[1:] else np.expand_dims(rows[0], 0))
        shared = {i: tensor for i, tensor in self._shared_tensors().items() if i not in own}
        keys = [self.draws[position].key() for position in positions]
        return Stack(shared, own, ops.namespace().cast(keys + keys[-1:] * repeats, "uint32"))

    def _shared_tensors(self) -> dict[int, Tensor]:
        """Every stack needs them, so they are kept even beyond the budget."""
        if (tensors := self._cache.get(self._id)) is None:
            self._cache.make_room(size := _num_bytes_of(self.shared), is_needed=True)
            tensors = {i: self._tensor(i, self.shared[i]) for i in sorted(self.shared)}
            self._cache.keep(self._id, tensors, size)
        return tensors

    def _tensor(self, position: int, value: np.ndarray) -> Tensor:
        return ops.namespace().cast(value, self.function.slots[position].dtype)


class Draws(tuple[Draw, ...]):
    """A posterior's draws, with what is worth keeping from one prediction to the next."""

    def __init__(self, _: Sequence[Draw]) -> None:
        self.chains = list(dict.fromkeys(draw.chain for draw in self))
        self.functions = list(dict.fromkeys(chain.function for chain in self.chains))
        self.measured_sizes: dict[Hashable, Any] = {}  # By the layout of an example.
        self.cache = DeviceCache()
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

    @staticmethod
    def stacks(
        groups: Sequence[DrawGroup], chosen: range
    ) -> Iterator[tuple[DrawGroup, list[int], Stack]]:
        """The draws at the chosen positions, a few at a time: their group, positions and stack."""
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
        by_chain = {c: DrawGroup(c.function, {}, c.shared, self.cache) for c in self.chains}
        for position, draw in enumerate(self):
            by_chain[draw.chain].draws[position] = draw
        groups: list[DrawGroup] = []
        by_kind: dict[Hashable, list[DrawGroup]] = {}
        for new in by_chain.values():
            alike = by_kind.setdefault(kinds[new.function], [])
            if not any(old.absorb(new) for old in alike[-_MOST_TRIED:]):
                alike.append(new)
                groups.append(new)
        for group in groups:
            group.draws = dict(sorted(group.draws.items()))
        return groups


def serialize_for_store(value: Any) -> Any:
    """The config of a likelihood or a prior, or None if it has no config that is free of code."""
    try:
        config = model_config(value)
    except (NotImplementedError, TypeError, ValueError):
        return None
    return None if holds_code(config) else config


def _num_bytes_of(values: Values) -> int:
    return sum(np.asarray(value).nbytes for value in values.values())


def _overlaid(draw: Draw, values: Values) -> Values:
    return draw.read() | values


def _spec_for_any_batch(part: Any) -> Any:
    return None if part is None else compiling.spec([None, *part.shape[1:]], part.dtype)
