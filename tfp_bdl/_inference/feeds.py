"""The compiled loop's batches, in chunks of many steps: from rows on the device, or streamed."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np

from tfp_bdl._backend import devices
from tfp_bdl._chain import Batches, Chunk, Loop
from tfp_bdl._data import Rows, arrays, batched, streams
from tfp_bdl._inference.data import TrainingData

_SHARE_OF_DEVICE = 0.25  # The most of an accelerator's free memory that the data may take.
# Several epochs are shuffled at a time, up to so many rows for a chain and for a group.
_ROWS_OF_A_CHAIN, _ROWS_OF_A_GROUP = 2**18, 2**23
_MOST_STREAMED_STEPS, _MOST_STREAMED_BYTES = 256, 2**25  # In one chain's chunk.


class Resident:
    """Feeds loops from one copy of all the rows on each device. A chunk holds only their order."""

    is_streamed, seconds_to_read = False, 0.0

    def __init__(self, data: TrainingData, rows: Rows) -> None:
        self.data, self._rows, self._size = data, rows, streams.count_examples(rows)
        self._copies: dict[int, Rows] = {}  # By the number of devices.
        self._orders: dict[tuple[int, int, bool], _Order] = {}

    def chunks(
        self, loop: Loop, batch_size: int, seeds: Sequence[int], steps: range, *, is_trial: bool
    ) -> Iterator[Chunk]:
        """The batches of chains with these seeds, for these steps. A trial changes no later one."""
        if (count := loop.shape.devices) not in self._copies:
            self._copies[count] = loop.axis.share(_as_fed(self._rows))
        shared = self._copies[count]
        if batch_size >= self._size:
            yield Chunk(steps.start, steps.stop, Batches(), shared)
            return
        # Fixed batches can differ far more than random ones, and then the chains hardly move.
        keeps_batches = self.data.keeps_batches and not loop.treats_rows_alone
        if (key := (batch_size, loop.shape.size, keeps_batches)) not in self._orders:
            self._orders[key] = _Order(self.data, self._size, *key, most_steps=steps.stop)
        order = self._orders[key]
        for first in range(steps.start - steps.start % order.steps, steps.stop, order.steps):
            batches = loop.stack([order.batches(seed, first) for seed in seeds])
            yield Chunk(first, first + order.steps, batches, shared)


class Streamed:
    """As `Resident`, but each chunk brings its own rows. A generator's chunks may end early."""

    is_streamed = True

    def __init__(self, data: TrainingData) -> None:
        self.data, self.seconds_to_read = data, data.seconds_to_read
        self._bytes_of_a_row = arrays.count_bytes(data.some) / streams.count_examples(data.some)

    def chunks(
        self, loop: Loop, batch_size: int, seeds: Sequence[int], steps: range, *, is_trial: bool
    ) -> Iterator[Chunk]:
        affordable = _MOST_STREAMED_BYTES / (batch_size * self._bytes_of_a_row)
        length, first = min(math.ceil(affordable), _MOST_STREAMED_STEPS), steps.start
        # Chains that share a position in `tfp_bdl.batches` must set it anew for each chunk.
        span = length if len(seeds) > 1 and self.data.has_one_position else max(len(steps), 1)
        lanes = [
            _runs(self._read(batch_size, seed, steps, span, is_trial), batch_size, length)
            for seed in seeds
        ]
        for runs in zip(*lanes, strict=False):
            if len({(len(run), _layout(run[0], batch_size)) for run in runs}) > 1:
                raise ValueError(
                    "The batches of `x` changed their shape, so chains on several devices cannot "
                    "take their steps together. Pad the batches to one shape."
                )
            batches = loop.stack([_joined(run, batch_size, length) for run in runs])
            yield Chunk(first, first + len(runs[0]), batches, None)
            first += len(runs[0])

    def _read(
        self, batch_size: int, seed: int, steps: range, span: int, is_trial: bool
    ) -> Iterator[Rows]:
        """One chain's batches. The source is opened again after each `span` of steps."""
        for first in steps[::span]:
            batches = self.data.read(batch_size, seed, first, is_trial=is_trial)
            yield from itertools.islice(batches, min(span, steps.stop - first))


Feed: TypeAlias = Resident | Streamed


def feed_for(data: TrainingData) -> Feed:
    free = devices.free_bytes()
    if data.rows is None or (free and arrays.count_bytes(data.rows) > _SHARE_OF_DEVICE * free):
        return Streamed(data)
    return Resident(data, data.rows)


class _Order:
    """The rows of each batch, for several epochs at a time.

    They are shuffled as by `tfp_bdl.batches`, unless the data's own batches are to be kept.

    Attributes:
        steps: How many steps those epochs have.
    """

    def __init__(
        self,
        data: TrainingData,
        size: int,
        batch_size: int,
        chains: int,
        keeps_batches: bool,
        *,
        most_steps: int,
    ) -> None:
        self._per_epoch = data.steps_per_shuffle(batch_size)
        affordable = min(_ROWS_OF_A_CHAIN, _ROWS_OF_A_GROUP // chains) // size
        epochs = max(min(affordable, most_steps // self._per_epoch), 1)
        self.steps, used = epochs * self._per_epoch, min(self._per_epoch * batch_size, size)
        self._keeps_batches = keeps_batches
        count, taken = (self._per_epoch, self._per_epoch) if keeps_batches else (size, used)
        self._shuffle = batched.shuffler(count, epochs, taken)
        starts = batch_size * np.arange(self._per_epoch)
        sizes = np.minimum(used - starts, batch_size).astype(np.int32)
        self._positions = _filled(starts, sizes, batch_size)
        self._sizes = sizes if sizes[-1] < batch_size else None

    def batches(self, seed: int, first_step: int) -> Batches:
        shuffled = np.asarray(self._shuffle(seed, first_step // self._per_epoch))
        positions, sizes = self._positions, self._sizes
        if self._keeps_batches:
            numbers = shuffled.ravel()
            return Batches(None, positions[numbers], None if sizes is None else sizes[numbers])
        if sizes is not None:
            shuffled, sizes = shuffled[:, positions], np.tile(sizes, len(shuffled))
        return Batches(None, shuffled.reshape(self.steps, -1), sizes)


def _runs(batches: Iterable[Rows], batch_size: int, length: int) -> Iterator[list[Rows]]:
    """Up to `length` successive batches at a time, which have one shape once they are filled."""
    for _, alike in itertools.groupby(batches, lambda batch: _layout(batch, batch_size)):
        while run := list(itertools.islice(alike, length)):
            yield run


def _layout(batch: Rows, batch_size: int) -> tuple[Any, ...]:
    parts = arrays.leaves(batch)
    return max(len(parts[0]), batch_size), *(part.shape[1:] for part in parts)


def _joined(run: Sequence[Rows], batch_size: int, length: int) -> Batches:
    """Padded to `length` whole batches, so that every chunk fits one compiled program."""
    sizes = np.ones(length, np.int32)
    sizes[: len(run)] = [streams.count_examples(batch) for batch in run]
    batch_size = max(batch_size, int(sizes[0]))

    def join(*parts: np.ndarray | None) -> np.ndarray | None:
        if parts[0] is None:
            return None
        missing = length * batch_size - sizes[: len(run)].sum()
        return np.concatenate([*parts, np.repeat(parts[0][:1], missing, 0)])

    rows = _as_fed(keras.tree.map_structure(join, *run))
    return Batches(rows, _filled(np.cumsum(sizes) - sizes, sizes, batch_size), sizes)


def _filled(starts: np.ndarray, sizes: np.ndarray, batch_size: int) -> np.ndarray:
    """`[batches, batch_size]` positions of rows, in which a short batch repeats its own."""
    return (starts[:, None] + np.arange(batch_size) % sizes[:, None]).astype(np.int32)


def _as_fed(rows: Rows) -> Rows:
    return keras.tree.map_structure(arrays.as_fed, rows)
