"""Where a `tfp_bdl.batches` dataset has got to, and finding that from a dataset built on it."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, Self

import tensorflow as tf

from tfp_bdl._backend import probes, tensorflow_internals
from tfp_bdl._data.frames import Columns

_SEED, _POSITION = 0, 1


@dataclasses.dataclass(frozen=True)
class Contents:
    """What a `tfp_bdl.batches` dataset was made of. `batch_size` is that of a whole batch."""

    examples: int
    batch_size: int
    columns: Columns


class Order:
    """A seed, and a position in the endless sequence of batches that the seed determines.

    They are held in a table, because a strategy's scope would turn variables into mirrored ones.
    """

    def __init__(self, seed: int, position: int, batches_per_epoch: int) -> None:
        self.batches_per_epoch, self.first_position = batches_per_epoch, position
        self._table = tf.lookup.experimental.MutableHashTable(
            tf.int64, tf.int64, default_value=0, experimental_is_anonymous=True
        )
        self.seed, self.position = seed, position

    @property
    def seed(self) -> Any:
        return self._table.lookup(tf.constant(_SEED, tf.int64))

    @seed.setter
    def seed(self, value: Any) -> None:
        self._write(_SEED, value)

    @property
    def position(self) -> Any:
        """Of the batch that the next pass starts with."""
        return self._table.lookup(tf.constant(_POSITION, tf.int64))

    @position.setter
    def position(self, value: Any) -> None:
        self._write(_POSITION, value)

    def read(self) -> tuple[int, int]:
        return int(self.seed), int(self.position)

    def _write(self, key: int, value: Any) -> None:
        self._table.insert(tf.constant(key, tf.int64), tf.convert_to_tensor(value, tf.int64))


class OrderedDataset(tensorflow_internals.WrappedDataset):
    """A dataset that is drawn in an `Order`, which `fit` does not shift by looking ahead.

    Under a strategy `fit` peeks at a batch before it trains. Prefetching then runs through whole
    passes over a small dataset, each of which moves the position, and how many is a race. The only
    method of ours that Keras calls just before and just after the peek is `cardinality`. So that
    notes the position on the first call, and puts it back on the second.
    """

    def __init__(self, dataset: tf.data.Dataset, order: Order, contents: Contents) -> None:
        super().__init__(dataset)
        self.order, self.contents = order, contents
        self._position_before_peek: int | None = None

    def cardinality(self) -> tf.Tensor:
        side = probes.side_of_peek()
        if side == "before":
            self._position_before_peek = int(self.order.position)
        elif side == "after" and self._position_before_peek is not None:
            self.order.position = self._position_before_peek
        return super().cardinality()

    def map(self, *args: Any, **kwargs: Any) -> Self:
        contents = dataclasses.replace(self.contents, columns={})  # It may move them.
        return type(self)(super().map(*args, **kwargs), self.order, contents)

    def prefetch(self, *args: Any, **kwargs: Any) -> Self:
        return type(self)(super().prefetch(*args, **kwargs), self.order, self.contents)

    def repeat(self, *args: Any, **kwargs: Any) -> Self:
        return type(self)(super().repeat(*args, **kwargs), self.order, self.contents)


def orders_of(data: Any) -> list[Order]:
    """The orders of all the `tfp_bdl.batches` that `data` is built on."""
    if isinstance(data, OrderedDataset):
        return [data.order]
    found = [
        order for source in tensorflow_internals.sources_of(data) for order in orders_of(source)
    ]
    return list(dict.fromkeys(found))


@contextlib.contextmanager
def unmoved(data: Any) -> Iterator[None]:
    """Passes over `data` inside it do not count as epochs."""
    places = {order: order.read() for order in orders_of(data)}
    try:
        yield
    finally:
        for order, (seed, position) in places.items():
            order.seed, order.position = seed, position
