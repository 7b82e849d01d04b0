"""`tfp_bdl.batches` as a `tf.data.Dataset`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import tensorflow as tf

from tfp_bdl._backend import compiling
from tfp_bdl._base import Nest, TensorLike
from tfp_bdl._keras import Contents, FitCall, Order, Ordered, fitting

_SEED, _POSITION = 0, 1


class _TabledOrder(Order):
    """An order that is kept in a lookup table, since a strategy's scope would mirror variables."""

    def __init__(self, seed: int, position: int, batches_per_epoch: int) -> None:
        self._table = tf.lookup.experimental.MutableHashTable(
            tf.int64, tf.int64, default_value=0, experimental_is_anonymous=True
        )
        super().__init__(seed, position, batches_per_epoch)

    @property
    def seed(self) -> Any:
        return self._table.lookup(tf.constant(_SEED, tf.int64))

    @seed.setter
    def seed(self, value: Any) -> None:
        self._write(_SEED, value)

    @property
    def position(self) -> Any:
        return self._table.lookup(tf.constant(_POSITION, tf.int64))

    @position.setter
    def position(self, value: Any) -> None:
        self._write(_POSITION, value)

    def _write(self, key: int, value: Any) -> None:
        self._table.insert(tf.constant(key, tf.int64), tf.convert_to_tensor(value, tf.int64))


class OrderedDataset(fitting.WrappedDataset, Ordered):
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

    __repr__ = __str__ = Ordered.__repr__

    def cardinality(self) -> tf.Tensor:
        side = fitting.side_of_peek()
        if side == "before":
            self._position_before_peek = int(self.order.position)
        elif side == "after" and self._position_before_peek is not None:
            self.order.position = self._position_before_peek
        return super().cardinality()

    def map(self, *args: Any, **kwargs: Any) -> Self:
        return type(self)(super().map(*args, **kwargs), self.order, self.contents.mapped())

    def prefetch(self, *args: Any, **kwargs: Any) -> Self:
        return type(self)(super().prefetch(*args, **kwargs), self.order, self.contents)

    def repeat(self, *args: Any, **kwargs: Any) -> Self:
        return type(self)(super().repeat(*args, **kwargs), self.order, self.contents)


def dataset(
    arrays: Nest, contents: Contents, *, seed: int, position: int, num_batches: int, is_even: bool
) -> Any:
    """Batches of the arrays' rows, from the batch `position` on. With `is_even`, none is short."""
    size, batch_size = contents.examples, contents.batch_size
    with tf.device("CPU:0"):
        tensors = tf.nest.map_structure(
            lambda a: a if a is None else tf.convert_to_tensor(a), arrays
        )
        order = _TabledOrder(seed, position, num_batches)
    order.arrays = tensors

    # A single function, since tf.data optimises each one anew for every iterator.
    def next_batch(state: tuple[tf.Tensor, tf.Tensor], index: tf.Tensor) -> Nest:
        position = tf.where(index == 0, order.position, state[0] + 1)
        # With `steps_per_epoch`, a resumed run can start in the middle of an epoch.
        epoch, start = position // num_batches, position % num_batches * batch_size
        shuffled = tf.cond(
            (index == 0) | (start == 0),
            lambda: _shuffled_rows(size, order.seed, epoch),
            lambda: state[1],
        )
        rows = shuffled[start : start + batch_size]
        rows = tf.ensure_shape(rows, [batch_size if is_even else None])
        # Keras may read a first batch only to learn its shape. So the position advances at a pass's
        # last batch, and a pass that is abandoned leaves it as it was.
        order.position += num_batches * tf.cast(index == num_batches - 1, tf.int64)
        batch = tf.nest.map_structure(lambda tensor: tf.gather(tensor, rows), tensors)
        return (position, shuffled), batch

    before_any = tf.constant(0, tf.int64), tf.range(size)
    batches = tf.data.Dataset.range(num_batches).scan(before_any, next_batch)
    return OrderedDataset(batches.with_options(_options()), order, contents)


def of_varied(batches: Iterator[Nest], examples: Sequence[Nest]) -> Any:
    """A dataset of the batches, whose shapes may vary along the axes where `examples` differ.

    From a generator, Keras would take each length that the first two batches share as fixed.
    """

    def spec(*parts: Any) -> tf.TypeSpec:
        if parts[0] is None:
            return tf.type_spec_from_value(None)
        lengths = zip(*(part.shape[1:] for part in parts), strict=True)
        shape = [None, *(each[0] if len(set(each)) == 1 else None for each in lengths)]
        return tf.TensorSpec(shape, tf.as_dtype(parts[0].dtype))

    specs = tf.nest.map_structure(spec, *examples)
    return tf.data.Dataset.from_generator(lambda: batches, output_signature=specs)


def count_parts(fit: FitCall) -> int:
    """How many processes are known to bring their own, equal part of the examples; or else 1."""
    return 1


def check_sharing(fit: FitCall) -> None:
    """On JAX, refuses data that several processes would not train on evenly, each example once."""


def shuffler(size: int, epochs: int, used: int) -> Callable[[int, int], tf.Tensor]:
    """A function from a seed and an epoch to the shuffled rows of `epochs` epochs from there on.

    The result is `[epochs, used]`: each epoch uses the first `used` of the `size` rows.
    """

    @compiling.jit
    def rows_from(seed: tf.Tensor, first: tf.Tensor) -> tf.Tensor:
        return tf.map_fn(
            lambda epoch: _shuffled_rows(size, seed, epoch)[:used],
            first + tf.range(epochs, dtype=tf.int64),
            fn_output_signature=tf.int32,
        )

    return lambda seed, epoch: rows_from(*tf.unstack(tf.constant([seed, epoch], tf.int64)))


def _shuffled_rows(size: int, seed: TensorLike, epoch: TensorLike) -> tf.Tensor:
    """The order of the examples in an epoch."""
    key = tf.stack([tf.cast(seed, tf.int64), tf.cast(epoch, tf.int64)])
    return tf.random.experimental.stateless_shuffle(tf.range(size), key)


def _options() -> tf.data.Options:
    options = tf.data.Options()
    # Prefetching could reach a pass's last batch, and so advance the order, when one batch is read.
    options.experimental_optimization.inject_prefetch = False
    # There is nothing here to tune, and the tuner's thread can miss its signal to stop. Freeing the
    # iterator then waits out that thread's sleep, so `fit` stalls for up to a minute.
    options.autotune.enabled = False
    # Each worker takes its part of every batch, as each replica does on one host.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return options
