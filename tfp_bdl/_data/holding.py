"""Reading a dataset into memory, if each of its epochs is only a new order of the same rows."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import keras
import numpy as np

from tfp_bdl._data import arrays
from tfp_bdl._data.fingerprint import hash_examples
from tfp_bdl._data.streams import Rows

_MOST_BYTES = 2**28


class Held(NamedTuple):
    """A dataset's examples, in an order that its shuffling does not change.

    Attributes:
        keeps_batches: Whether the dataset shuffles only whole batches. They are then successive
            `rows`, with any short one last.
    """

    rows: Rows
    keeps_batches: bool = False


def hold(epochs: Iterator[Rows], count: int) -> Held | None:
    """None if the examples are too many, or if two epochs show more than shuffling.

    Args:
        epochs: The batches of successive epochs, from one iterator. Under a global seed, each new
            iterator of `tf.data` would repeat the first one's random augmentation.
        count: The number of batches in an epoch.
    """
    first = _read_epoch(epochs, count)
    if first is None or (second := _read_epoch(epochs, count)) is None:
        return None
    hashes, later = ([hash_examples(batch) for batch in epoch] for epoch in (first, second))
    if sorted(map(_key, hashes)) == sorted(map(_key, later)):
        order = sorted(range(count), key=lambda i: _key(hashes[i]))
        return Held(_joined([first[i] for i in order]), keeps_batches=True)
    of_rows = np.concatenate(hashes)
    if not np.array_equal(np.sort(of_rows), np.sort(np.concatenate(later))):
        return None
    members, later_members = (sorted(_key(np.sort(h)) for h in each) for each in (hashes, later))
    if count > 1 and members == later_members:  # It shuffles within batches that it keeps.
        return None
    return Held(arrays.take(_joined(first), np.argsort(of_rows, kind="stable")))


def _read_epoch(batches: Iterator[Rows], count: int) -> list[Rows] | None:
    parts, size = [], 0
    for batch in itertools.islice(batches, count):
        parts.append(batch)
        size += arrays.count_bytes(batch)
        if size * count / len(parts) > _MOST_BYTES:
            return None
    return parts


def _key(hashes: np.ndarray) -> tuple[int, bytes]:
    """It identifies a batch, and sorts a short one last."""
    return -len(hashes), hashes.tobytes()


def _joined(batches: list[Rows]) -> Rows:
    return keras.tree.map_structure(arrays.join, *batches)
