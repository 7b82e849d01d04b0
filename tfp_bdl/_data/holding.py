"""Reading a dataset into memory, if each of its epochs is only a new shuffle of the same rows."""

import itertools
from collections.abc import Iterator

import keras
import numpy as np

from tfp_bdl._data import arrays, streams
from tfp_bdl._data.fingerprint import hash_examples
from tfp_bdl._data.streams import Rows

_MOST_BYTES = 2**28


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
    (rows, batches), (again, other_batches) = first, second
    if arrays.digest(rows) != arrays.digest(again):
        return None
    pairings = set(zip(batches.tolist(), other_batches.tolist(), strict=True))
    return rows if count == 1 or len(pairings) > count else None


def _sorted_epoch(batches: Iterator[Rows], count: int) -> tuple[Rows, np.ndarray] | None:
    """The examples in the order of their hashes, and the number of each one's batch."""
    parts = []
    for batch in itertools.islice(batches, count):
        if arrays.count_bytes(batch) * count > _MOST_BYTES:
            return None
        parts.append(batch)
    rows = keras.tree.map_structure(arrays.join, *parts)
    numbers = np.repeat(np.arange(len(parts)), list(map(streams.count_examples, parts)))
    order = np.argsort(hash_examples(rows), kind="stable")
    return arrays.take(rows, order), numbers[order]
