"""`tfp_bdl.batches` as a `keras.utils.PyDataset`, which needs no TensorFlow."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import keras
import numpy as np

from tfp_bdl._backend.on_jax.ops import require_in_range
from tfp_bdl._base import Nest, checks
from tfp_bdl._keras import Contents, Order, Ordered, probes


class OrderedDataset(keras.utils.PyDataset, Ordered):
    """Reading a pass's last batch moves the order on to the next, as on TensorFlow."""

    def __init__(self, order: Order, contents: Contents) -> None:
        super().__init__()
        self.order, self.contents = order, contents
        self._passes: int | None = 1
        self._maps: tuple[Callable[..., Nest], ...] = ()
        self._shuffled: tuple[Any, np.ndarray] = None, np.zeros(0, int)

    @property
    def num_batches(self) -> int | None:
        return None if self._passes is None else self._passes * self.order.batches_per_epoch

    def __len__(self) -> int:
        if self.num_batches is None:
            raise TypeError("The dataset is infinite.")
        return self.num_batches

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Nest]:
        return map(self.__getitem__, itertools.islice(itertools.count(), self.num_batches))

    def __getitem__(self, index: int) -> Nest:
        if not 0 <= index < (math.inf if self.num_batches is None else self.num_batches):
            raise IndexError(checks.message("index", f"below {self.num_batches}", index))
        count, size = self.order.batches_per_epoch, self.contents.batch_size
        epoch, number = divmod(self.order.position + index % count, count)
        if self._shuffled[0] != (key := (self.order.seed, epoch)):
            self._shuffled = key, _shuffled_rows(self.contents.examples, *key)
        rows = self._shuffled[1][number * size : (number + 1) * size]
        if index % count == count - 1 and not probes.is_building():
            self.order.position += count
        batch = jax.tree.map(lambda array: array.take(rows, axis=0), self.order.arrays)
        for function in self._maps:
            batch = function(*batch) if isinstance(batch, tuple) else function(batch)
        return batch

    def on_epoch_begin(self) -> None:
        probes.stop_shuffling()  # Keras's shuffling would differ after a restore.
        distribution = keras.distribution.distribution()
        size, last = self.contents.batch_size, self.contents.examples % self.contents.batch_size
        is_short = self.order.batches_per_epoch * size > self.contents.examples
        devices = 1 if distribution is None else _count_shares(distribution)
        if size % devices or (is_short and last % devices):
            raise ValueError(
                f"JAX splits each batch evenly over the {devices} devices, so `batch_size` "
                "must be a multiple of that, and a short last batch too, unless "
                f"`drop_remainder=True`. Received: {self.contents.examples} examples in "
                f"batches of {size}"
            )

    def repeat(self, count: int | None = None) -> Self:
        """A dataset of `count` passes, each in a new order. With None it never ends."""
        other = copy.copy(self)
        if count in (None, -1) or self._passes is None:
            other._passes = None  # noqa: SLF001
        else:
            other._passes = self._passes * checks.integer("count", count)  # noqa: SLF001
        return other

    def map(self, function: Callable[..., Nest], num_parallel_calls: Any = None) -> Self:
        """Each batch becomes `function(*batch)`, which is called with NumPy arrays."""
        other = copy.copy(self)
        other._maps = *self._maps, function  # noqa: SLF001
        other.contents = self.contents.mapped()
        return other

    def prefetch(self, buffer_size: Any = None) -> Self:
        """Changes nothing, since Keras reads ahead by itself."""
        return self


def dataset(
    arrays: Nest, contents: Contents, *, seed: int, position: int, num_batches: int, is_even: bool
) -> Any:
    jax.tree.map(require_in_range, arrays)
    order = Order(seed, position, num_batches)
    order.arrays = jax.tree.map(np.array, arrays)  # A copy, which later edits do not reach.
    return OrderedDataset(order, contents)


def of_varied(batches: Iterator[Nest], examples: Sequence[Nest]) -> Any:
    """A generator will do, since `fit` on JAX compiles its step for each shape."""
    return batches


def shuffler(size: int, epochs: int, used: int) -> Callable[[int, int], np.ndarray]:
    def rows_from(seed: int, first: int) -> np.ndarray:
        generator = np.random.RandomState(0)  # Making one takes longer than a small shuffle.
        rows = [_shuffled_rows(size, seed, first + i, generator)[:used] for i in range(epochs)]
        return np.stack(rows, dtype=np.int32)

    return rows_from


def _shuffled_rows(
    size: int, seed: int, epoch: int, generator: np.random.RandomState | None = None
) -> np.ndarray:
    # NumPy promises that this generator's stream stays as it is, which resuming needs.
    generator = generator or np.random.RandomState(0)
    generator.seed([seed, epoch])
    return generator.permutation(size)


def _count_shares(distribution: Any) -> int:
    mesh = distribution.device_mesh
    return mesh.shape[list(mesh.axis_names).index(distribution.batch_dim_name)]
