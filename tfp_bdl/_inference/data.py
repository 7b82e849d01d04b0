"""The training data of `sample`: arrays in memory, or a stream of batches."""

import abc
import functools
import itertools
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from tfp_bdl._base import Inputs, Nest, Targets, checks, warn
from tfp_bdl._data import (
    Fingerprint,
    Held,
    Rows,
    arrays,
    batched,
    batches,
    check_column_order,
    fingerprint_arrays,
    fingerprint_dataset,
    hold,
    streams,
)
from tfp_bdl._keras import datasets

_EXAMPLES_TO_LOOK_AT = 256
_PASSES_TO_COMPARE = 12
_BATCHES_TO_REPLAY = 8


class TrainingData(abc.ABC):
    """What `sample` needs of its data, whether that is in memory or a stream.

    Attributes:
        size: The number of examples.
        some: A few of the examples.
        mean_weight: How many times an example counts, on average.
        batch_size: The size of a stream's largest batch; None for arrays.
        columns: The labels of any data frames.
        seconds_to_read: How much longer a batch takes to come from `endless` than `for_trial`.
        is_regular: Whether the batches differ in nothing but their number of rows.
        is_used_up: Whether a batch that has been read is gone, as a generator's is.
        has_one_position: Whether all that read the batches share one position in their order.
    """

    size: int
    some: Rows
    mean_weight = 1.0
    columns: arrays.Columns
    batch_size: int | None = None
    seconds_to_read = 0.0
    is_regular, is_used_up, has_one_position = True, False, False

    @property
    @abc.abstractmethod
    def rows(self) -> Rows | None:
        """All the examples, if an epoch is nothing but a shuffle of them and they fit in memory."""

    @property
    def keeps_batches(self) -> bool:
        """Whether that shuffle moves only whole batches, which are successive `rows`."""
        return False

    @abc.abstractmethod
    def steps_per_epoch(self, batch_size: int) -> int: ...

    def steps_per_shuffle(self, batch_size: int) -> int:
        """How many batches each shuffle of `rows` gives."""
        return self.steps_per_epoch(batch_size)

    @abc.abstractmethod
    def to_check(self) -> Rows:
        """As much of the data as can be read before the run."""

    @abc.abstractmethod
    def endless(self, batch_size: int, seed: int, first_step: int) -> Inputs:
        """Batches for `fit`; None if a generator has run out."""

    def for_trial(self, batch_size: int, seed: int, first_step: int) -> Inputs:
        """Batches like those of `endless`, whose reading changes no later batch."""
        return self.endless(batch_size, seed, first_step)

    def read(
        self, batch_size: int, seed: int, first_step: int, *, is_trial: bool
    ) -> Iterator[Rows]:
        """The batches of `endless` or of `for_trial`, as arrays."""
        source = (self.for_trial if is_trial else self.endless)(batch_size, seed, first_step)
        if source is None:
            return iter(())
        return streams.weighted(streams.elements(source), None, None, 1, self.columns)

    @abc.abstractmethod
    def fingerprint(self, epochs: int) -> Fingerprint:
        """What tells this data from other data. A long run can afford to read more of it."""

    @abc.abstractmethod
    def excerpt(self, batch_size: int) -> list[Rows]:
        """As many random batches as are cheap to hold. A stream keeps its own size of batch."""

    @abc.abstractmethod
    def in_memory(self) -> "InMemory | None":
        """All the data as arrays; None if it is endless, too large, or of varying shapes."""


class InMemory(TrainingData):
    """Arrays. Each epoch leaves out the random few examples that do not fill a batch."""

    def __init__(
        self, x: Nest, y: Nest, sample_weight: Nest, num_data: int | None, columns: arrays.Columns
    ) -> None:
        self._rows = streams.as_rows(x, y, sample_weight, columns)
        self.columns = arrays.columns_of(x=x, y=y) | columns
        self.size = arrays.count_examples(x=self.rows.x)
        self.mean_weight = _require_some(_total_weight(self.rows)) / self.size
        _check_num_data(num_data, self.size)
        chosen = np.random.default_rng(0).permutation(self.size)[:_EXAMPLES_TO_LOOK_AT]
        self.some = arrays.take(self.rows, chosen)

    @property
    def rows(self) -> Rows:
        return self._rows

    def steps_per_epoch(self, batch_size: int) -> int:
        return self.size // batch_size

    def to_check(self) -> Rows:
        return self.rows

    def endless(self, batch_size: int, seed: int, first_step: int) -> Inputs:
        x, y, weights = self.rows
        dataset = batches(
            x, y, sample_weight=weights, batch_size=batch_size, drop_remainder=True, seed=seed
        )
        return _repeated(dataset, seed, first_step)

    def read(
        self, batch_size: int, seed: int, first_step: int, *, is_trial: bool
    ) -> Iterator[Rows]:
        """Unlike `endless`, this makes no copy of all the rows."""
        per_epoch = self.steps_per_epoch(batch_size)
        shuffle = batched.shuffler(self.size, 1, per_epoch * batch_size)
        first_epoch, skipped = divmod(first_step, per_epoch)
        epochs = (np.asarray(shuffle(seed, each)) for each in itertools.count(first_epoch))
        order = itertools.chain.from_iterable(each.reshape(per_epoch, -1) for each in epochs)
        return (arrays.take(self.rows, each) for each in itertools.islice(order, skipped, None))

    def fingerprint(self, epochs: int) -> Fingerprint:
        return fingerprint_arrays(self.rows)

    def excerpt(self, batch_size: int) -> list[Rows]:
        return streams.excerpt_of_arrays(self.rows, batch_size)

    def in_memory(self) -> "InMemory":
        return self

    def split(self, held_out: int) -> tuple["InMemory", Rows]:
        """The data without so many random examples, and those examples."""
        order = np.random.default_rng(0).permutation(self.size)
        x, y, weights = arrays.take(self.rows, order[held_out:])
        return InMemory(x, y, weights, None, {}), arrays.take(self.rows, order[:held_out])


class Stream(TrainingData):
    """A `tf.data.Dataset`, a `PyDataset` or a generator, which makes its own batches."""

    def __init__(self, source: Inputs, num_data: int | None, columns: arrays.Columns) -> None:
        # The length of a dataset that repeats is not that of the data.
        is_one_pass = not datasets.repeats(source)
        own = source.contents.columns if isinstance(source, datasets.Ordered) else {}
        check_column_order(own, columns)
        self.columns = own | columns
        self.is_used_up = isinstance(source, Iterator)
        source = streams.elements(source) if self.is_used_up else source
        self._source, self._lock, self._given_size = source, threading.Lock(), num_data
        self._num_batches = arrays.count_batches(source, 1) if is_one_pass else None
        if self._num_batches is None and num_data is None:
            rule = (
                "the number of training examples, since `x` repeats or does not say how long it is"
            )
            raise ValueError(checks.message("num_data", rule, num_data))
        with datasets.keeping_position(source):
            self._to_replay = self._first_elements()
            self.some = max(_as_batches(self._to_replay), key=streams.count_examples)
            self._varied = {frozenset[int](): self.some}
            self.batch_size = self._batch_size = streams.count_examples(self.some)
            self._is_evenly_batched = False
            if self._num_batches is not None:
                num_data = self._count_an_epoch(num_data)
            self.size = checks.integer("num_data", num_data)
            if self.batch_size < self.size:
                self._refuse_a_fixed_order()
        self.has_one_position = bool(datasets.orders_of(source))

    @functools.cached_property
    def is_regular(self) -> bool:  # type: ignore[override]
        if self._num_batches is None and datasets.is_tf_dataset(self._source):
            specs = arrays.leaves(self._source.element_spec)
            if any(spec.shape.rank is None or None in spec.shape[1:] for spec in specs):
                return False
        return len(self._varied) == 1 and all(
            _inner_lengths(batch) == _inner_lengths(self.some) and not streams.is_joined(batch)
            for batch in _as_batches(self._to_replay)
        )

    @property
    def rows(self) -> Rows | None:
        return self._held.rows if self._held else None

    @property
    def keeps_batches(self) -> bool:
        return self._held is not None and self._held.keeps_batches

    def steps_per_epoch(self, batch_size: int) -> int:
        return self._num_batches or -(-self.size // batch_size)

    def steps_per_shuffle(self, batch_size: int) -> int:
        if isinstance(self._source, datasets.Ordered):  # It may repeat, and drop a remainder.
            return self._source.order.batches_per_epoch
        return self.steps_per_epoch(batch_size)

    def to_check(self) -> Rows:
        return self.some if self._num_batches is None else Rows(self._source)

    def endless(self, batch_size: int, seed: int, first_step: int) -> Inputs:
        if datasets.is_tf_dataset(self._source) or isinstance(self._source, datasets.Ordered):
            return _repeated(self._source, seed, first_step)
        if isinstance(self._source, keras.utils.PyDataset):
            return self._of_any_shape(
                self._shuffled_epochs(np.random.default_rng([seed, first_step]))
            )
        if (first := self._next()) is None:
            warn(
                "The generator `x` has run out. It must give a batch for each step, and a few more."
            )
            return None
        return (batch for batch in itertools.chain([first], iter(self._next, None)))

    def for_trial(self, batch_size: int, seed: int, first_step: int) -> Inputs:
        """Replays the first batches, in a form that shares the traces of `endless`."""
        source, elements = self._source, self._to_replay
        if not self._is_replayed:
            return self.endless(batch_size, seed, first_step)
        if not datasets.is_tf_dataset(source):
            return self._of_any_shape(each for each in itertools.cycle(elements))
        cached = source.from_generator(
            lambda: elements, output_signature=source.element_spec
        ).cache()
        list(cached)  # This fills the cache, so that the trial does not time the generator.
        return cached.repeat()

    def fingerprint(self, epochs: int) -> Fingerprint:
        source, size = self._ahead(), self._given_size
        return fingerprint_dataset(source, examples=size, is_finite=False, epochs=epochs)

    def excerpt(self, batch_size: int) -> list[Rows]:
        is_empty = isinstance(self._source, Iterator) and next(self._ahead(), None) is None
        return (
            [self.some]
            if is_empty
            else streams.excerpt_of_dataset(self._ahead(), examples=self.size)
        )

    def in_memory(self) -> InMemory | None:
        if self._num_batches is None or len(self._varied) > 1 or streams.is_joined(self.some):
            return None
        parts = self.excerpt(1)
        if len(parts) < self._num_batches:
            return None
        x, y, weights = keras.tree.map_structure(arrays.join, *parts)
        return InMemory(x, y, weights, None, {})

    @functools.cached_property
    def _held(self) -> Held | None:
        source = self._source
        if isinstance(source, datasets.Ordered) and not source.contents.is_mapped:
            return Held(Rows(*keras.tree.map_structure(np.asarray, source.order.arrays)))
        # Whatever is built on `tfp_bdl.batches` must keep its order, for a run to resume exactly.
        if self.has_one_position or not (self._is_evenly_batched and self.is_regular):
            return None
        epochs = self.read(self._batch_size, 0, 0, is_trial=False)
        return hold(epochs, self.steps_per_epoch(self._batch_size))

    def _count_an_epoch(self, num_data: int | None) -> int:
        """The number of examples. The pass also shows their weights and the batches' shapes."""
        each = map(self._noting_shapes, streams.weighted(self._source, None, None, 1))
        found = ((streams.count_examples(rows), _total_weight(rows)) for rows in each)
        sizes, weights = zip(*found, strict=True)
        counted, full = sum(sizes), max(sizes)
        self.batch_size = self._batch_size = full
        self.mean_weight = _require_some(sum(weights)) / counted
        _check_num_data(num_data, counted, full - 1)
        is_even = sizes.count(full) >= len(sizes) - 1
        self._is_evenly_batched = is_even and num_data in (None, counted)
        return num_data or counted

    def _noting_shapes(self, batch: Rows) -> Rows:
        """Keeps one example batch for each set of inner axes whose lengths differ from `some`'s."""
        pairs = itertools.zip_longest(_inner_lengths(batch), _inner_lengths(self.some))
        self._varied.setdefault(frozenset(i for i, (a, b) in enumerate(pairs) if a != b), batch)
        return batch

    def _ahead(self) -> Inputs:
        """The source, to be read without using up a generator's batches."""
        if not isinstance(self._source, Iterator):
            return self._source
        self._source, copy = itertools.tee(self._source)
        return copy

    def _next(self) -> Any:
        with self._lock:  # The last chain's `fit` may still be reading ahead.
            return next(self._source, None)

    def _shuffled_epochs(self, rng: np.random.Generator) -> Iterator[Any]:
        """A `PyDataset`'s batches, in a new order each epoch, as `fit` would read them."""
        while True:
            self._source.on_epoch_begin()
            count = self._num_batches
            order = itertools.count() if count is None else rng.permutation(count).tolist()
            yield from streams.elements_at(self._source, order)
            self._source.on_epoch_end()

    def _of_any_shape(self, elements: Iterator[Any]) -> Inputs:
        """Keras would take the lengths that the first batches share for those of all."""
        if len(self._varied) == 1:
            return elements
        found = (_packed(rows) for rows in streams.weighted(elements, None, None, 1))
        return batched.of_varied(found, list(map(_packed, self._varied.values())))

    @property
    def _is_replayed(self) -> bool:
        """Another pass may change a dataset's own shuffling, but not that of `tfp_bdl.batches`."""
        if not isinstance(self._source, datasets.Ordered):
            return True
        return datasets.is_tf_dataset(self._source) and self._source.contents.is_mapped

    def _first_elements(self) -> list[Any]:
        """Reads and times the first few batches. A generator loses only the first."""
        elements = streams.elements(self._source)
        first = list(itertools.islice(elements, 1))
        if not self._is_replayed:
            return first
        began, rest = time.monotonic(), self._ahead() if self.is_used_up else elements
        more = list(itertools.islice(rest, _BATCHES_TO_REPLAY - 1))
        self.seconds_to_read = (time.monotonic() - began) / max(len(more), 1)
        return first + more

    def _refuse_a_fixed_order(self) -> None:
        # `tfp_bdl.batches` repeats an abandoned pass, so it would wrongly look fixed here.
        if not datasets.is_tf_dataset(self._source) or datasets.orders_of(self._source):
            return
        # A small shuffled dataset can begin alike a few times by chance.
        first = _digest_of_first(self._to_replay)
        if all(_digest_of_first(self._source) == first for _ in range(_PASSES_TO_COMPARE)):
            raise ValueError(
                "The dataset `x` gives its batches in one order in every epoch, but a sampler "
                "needs fresh ones. Call `.shuffle(...)` before `.batch(...)`, or pass arrays."
            )


def read(
    x: Inputs,
    y: Targets,
    sample_weight: Nest,
    num_data: int | None,
    columns: arrays.Columns | None = None,
) -> TrainingData:
    """Data frames are matched to `columns`, which are those of an earlier run."""
    if not arrays.is_stream(x):
        return InMemory(x, y, sample_weight, num_data, columns or {})
    streams.require_alone(y, sample_weight)
    return Stream(x, num_data, columns or {})


def held_out_data(data: Inputs, columns: arrays.Columns) -> Rows | None:
    """`validation_data` as rows. A dataset takes the place of `x`."""
    if data is None:
        return None
    if arrays.is_stream(data) and not isinstance(data, Iterator):
        return Rows(data)
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        rule = "`(x, y)`, `(x, y, sample_weight)`, or a dataset that can be read again"
        raise TypeError(checks.message("validation_data", rule, type(data)))
    try:
        return streams.as_rows(*Rows(*data), columns)
    except ValueError as error:
        raise ValueError(f"In `validation_data`: {error}") from None


def fingerprint_of(held_out: Rows) -> Fingerprint:
    if arrays.is_stream(held_out.x):
        return fingerprint_dataset(held_out.x, examples=None, is_finite=True)
    return fingerprint_arrays(held_out)


def _as_batches(elements: Iterable[Any]) -> Iterator[Rows]:
    try:
        yield from streams.weighted(iter(elements), None, None, 1)
    except ValueError as error:
        raise ValueError(f"{error}. A dataset `x` must give batches, as `.batch` makes.") from None


def _digest_of_first(elements: Iterable[Any]) -> str:
    return arrays.digest(next(_as_batches(elements)))


def _inner_lengths(batch: Rows) -> list[int]:
    return [length for part in arrays.leaves(batch) for length in part.shape[1:]]


def _packed(batch: Rows) -> Nest:
    return keras.utils.pack_x_y_sample_weight(*batch)


def _total_weight(rows: Rows) -> float:
    counts = arrays.example_weights(rows.sample_weight)
    return streams.count_examples(rows) if counts is None else float(counts.sum())


def _require_some(total_weight: float) -> float:
    if not total_weight:
        raise ValueError("`sample_weight` must be above 0 somewhere. Received: only zeros")
    return total_weight


def _repeated(dataset: Inputs, seed: int, first_step: int) -> Inputs:
    for order in datasets.orders_of(dataset):
        order.seed, order.position = seed, first_step
    return dataset.repeat()


def _check_num_data(num_data: int | None, counted: int, dropped: int = 0) -> None:
    """A dataset's epoch may leave out up to `dropped` examples."""
    if num_data is not None and not 0 <= checks.integer("num_data", num_data) - counted <= dropped:
        rule = (
            f"left out, or the {counted} examples of `x`; `temperature` sets the posterior's width"
        )
        raise ValueError(checks.message("num_data", rule, num_data))
