"""Reading a dataset into memory, if each of its epochs is only a new shuffle of the same rows."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import keras
import numpy as np

from tfp_bdl._data import arrays, streams
from tfp_bdl._data.fingerprint import hash_examples
from tfp_bdl._data.streams import Rows

_MOST_BYTES = 2**28


class _Epoch(NamedTuple):
    """The examples in the order of their hashes, and the number of each one's batch."""

    rows: Rows
    hashes: np.ndarray
    batches: np.ndarray


def reshuffled_rows(epochs: Iterator[Rows], count: int) -> Rows | None:
    """A dataset's examples, in an order that its shuffling does not change.

    It is None if they are too many, or if two epochs show that the dataset does more than shuffle
    them: it changes them, as augmentation does, or it keeps the same ones together in a batch.

    Args:
        epochs: The batches of successive epochs, from one iterator. Under a global seed, each new
            iterator of `tf.data` would repeat the first one's random augmentation.
        count: The number of batches in an epoch.
    """
    first = _sorted_epoch(epochs, count)
    if first is None or (second := _sorted_epoch(epochs, count)) is None:
        return None
    if not np.array_equal(first.hashes, second.hashes):
        return None
    pairings = set(zip(first.batches.tolist(), second.batches.tolist(), strict=True))
    return first.rows if count == 1 or len(pairings) > count else None


def _sorted_epoch(batches: Iterator[Rows], count: int) -> _Epoch | None:
    parts, size = [], 0
    for batch in itertools.islice(batches, count):
        parts.append(batch)
        size += arrays.count_bytes(batch)
        if size * count / len(parts) > _MOST_BYTES:
            return None
    rows = keras.tree.map_structure(arrays.join, *parts)
    numbers = np.repeat(np.arange(len(parts)), list(map(streams.count_examples, parts)))
    hashes = hash_examples(rows)
    order = np.argsort(hashes, kind="stable")
    return _Epoch(arrays.take(rows, order), hashes[order], numbers[order])
