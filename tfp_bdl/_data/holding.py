"""Reading a dataset into memory, if each of its epochs is only a new shuffle of the same rows."""

import keras
import numpy as np

from tfp_bdl._base import Inputs
from tfp_bdl._data import arrays, streams
from tfp_bdl._data.fingerprint import hash_examples
from tfp_bdl._data.streams import Rows

_MOST_BYTES = 2**28


def reshuffled_rows(dataset: Inputs) -> Rows | None:
    """The dataset's examples, in an order that does not depend on its shuffling.

    It is None if they are too many, or if two passes show that the dataset does more than shuffle
    them: it changes them, as augmentation does, or it keeps the same ones together in a batch.
    """
    if (first := _sorted_pass(dataset)) is None or (second := _sorted_pass(dataset)) is None:
        return None
    (rows, batches), (again, other_batches) = first, second
    if arrays.digest(rows) != arrays.digest(again):
        return None
    pairings = set(zip(batches.tolist(), other_batches.tolist(), strict=True))
    count = batches.max() + 1
    return rows if count == 1 or len(pairings) > count else None


def _sorted_pass(dataset: Inputs) -> tuple[Rows, np.ndarray] | None:
    """The examples in the order of their hashes, and the number of each one's batch."""
    count, parts = arrays.count_batches(dataset, 1) or 1, []
    for batch in streams.weighted(dataset, None, None, 1):
        if arrays.count_bytes(batch) * count > _MOST_BYTES:
            return None
        parts.append(batch)
    rows = keras.tree.map_structure(arrays.join, *parts)
    numbers = np.repeat(np.arange(len(parts)), list(map(streams.count_examples, parts)))
    order = np.argsort(hash_examples(rows), kind="stable")
    return arrays.take(rows, order), numbers[order]
