"""`tfp_bdl.batches` as a `keras.utils.PyDataset`, and how several processes share a batch."""

import copy
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import keras
import numpy as np

from tfp_bdl._backend.on_jax.ops import require_in_range
from tfp_bdl._backend.on_jax.replicas import Workers
from tfp_bdl._base import Nest, checks
from tfp_bdl._data.fingerprint import fingerprint_arrays
from tfp_bdl._data.streams import Rows
from tfp_bdl._keras import Contents, FitCall, Order, Ordered, datasets, probes

# For each adapter of a `tfp_bdl.batches`, whether each process has its own part of the examples.
_has_parts: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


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
        # It is the first thing that an adapter asks, before `fit` counts its steps.
        if _is_distributed() and (adapter := probes.adapter_of(self)) and adapter not in _has_parts:
            _has_parts[adapter] = self._share_out(adapter)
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
        if (distribution := keras.distribution.distribution()) and not _is_distributed():
            self._require_even(_count_shares(distribution))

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

    def _share_out(self, adapter: Any) -> bool:
        """Cuts each batch among the processes, unless each has its own part of the examples.

        Keras would deal out whole batches. That multiplies the batch size by the number of
        processes, and hangs if one of them has a batch more.
        """
        distribution, workers = keras.distribution.distribution(), Workers(None)
        self.order.seed, self.order.position = workers.from_chief(self.order.read())
        sizes = [self.contents.examples, self.contents.batch_size, self.order.batches_per_epoch]
        found = workers.gather([_digest(self.order.arrays) if workers.are_several else "", sizes])
        if all(each == found[0] for each in found):
            self._require_even(_count_shares(distribution))
            probes.cut_batches(adapter, functools.partial(_own_rows, distribution))
            return False
        if distribution.auto_shard_dataset:
            raise ValueError(
                "Every process must give `tfp_bdl.batches` the same examples and `batch_size`, "
                "and takes its share of each batch. Seed whatever splits or makes the data. If "
                "each process has its own part of it, set `auto_shard_dataset=False`."
            )
        _require_parts(found, distribution)
        self._require_even(len(_own_shares(distribution)))
        return True

    def _require_even(self, devices: int) -> None:
        size, last = self.contents.batch_size, self.contents.examples % self.contents.batch_size
        is_short = self.order.batches_per_epoch * size > self.contents.examples
        if size % devices or (is_short and last % devices):
            raise ValueError(
                f"JAX splits each batch evenly over the {devices} devices, so `batch_size` "
                "must be a multiple of that, and a short last batch too, unless "
                f"`drop_remainder=True`. Received: {self.contents.examples} examples in "
                f"batches of {size}"
            )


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


def count_parts(fit: FitCall) -> int:
    distribution = keras.distribution.distribution()
    if not _is_distributed() or distribution.auto_shard_dataset:
        return 1
    is_cut = isinstance(fit.x, Ordered) and not _has_parts[fit.epoch_iterator.data_adapter]
    return 1 if is_cut else _count_readers(distribution)


def check_sharing(fit: FitCall) -> None:
    if not _is_distributed() or isinstance(fit.x, Ordered):  # That has checked itself.
        return
    distribution, workers = keras.distribution.distribution(), Workers(None)
    if distribution.auto_shard_dataset and not workers.are_several:
        raise ValueError(
            "The distribution has only this process's devices, but Keras would give it only a "
            "share of the data. Set `distribution.auto_shard_dataset = False`."
        )
    if (readers := _count_readers(distribution)) == 1:
        return
    if not distribution.auto_shard_dataset:
        _require_parts(workers.gather(_describe_part(fit)), distribution)
    elif isinstance(fit.x, keras.utils.PyDataset):
        _require_even_deal(fit.x, readers)
    elif datasets.keeps_remainder(fit.x) and not datasets.repeats(fit.x):
        _require_whole_batches(datasets.batching_of(fit.x))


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


def _is_distributed() -> bool:
    """Keras shares out the data among all processes, whichever devices the distribution has."""
    return keras.distribution.distribution() is not None and jax.process_count() > 1


def _own_shares(distribution: Any) -> list[int]:
    """Which of a batch's equal shares lie on this process's devices."""
    shape = (_count_shares(distribution),)
    layout = distribution.get_data_layout(shape).backend_layout
    places = layout.addressable_devices_indices_map(shape).values()
    return sorted({rows.start or 0 for (rows,) in places})


def _count_readers(distribution: Any) -> int:
    """How many processes feed different rows. Those along a model axis feed the same."""
    return _count_shares(distribution) // len(_own_shares(distribution))


def _own_rows(distribution: Any, batch: Nest) -> Nest:
    count, own = _count_shares(distribution), _own_shares(distribution)
    return jax.tree.map(
        lambda rows: np.concatenate([np.split(np.asarray(rows), count)[i] for i in own]), batch
    )


def _require_even_deal(data: keras.utils.PyDataset, readers: int) -> None:
    if not (count := data.num_batches):
        return
    first, last = _count_rows(data[0]), _count_rows(data[count - 1])
    if count % readers or first != last:
        raise ValueError(
            "Keras deals out the batches of a `PyDataset`, so their number must be a multiple of "
            f"the {readers} processes, and none may be short. `tfp_bdl.batches` splits each batch "
            f"instead. Received: {count} batches of {first} rows, the last of {last}"
        )


def _require_whole_batches(batching: datasets.Batching | None) -> None:
    if batching and batching.examples % batching.batch_size:
        raise ValueError(
            "Keras cannot split a short last batch among the processes, so batch the dataset with "
            f"`drop_remainder=True`. Received: {batching.examples} examples in batches of "
            f"{batching.batch_size}"
        )


def _describe_part(fit: FitCall) -> list[Any]:
    """A digest and the sizes of a process's data. A dataset is known by its first batch."""
    if fit.has_arrays:
        rows = fit.x, fit.y
    else:
        rows = next(iter(fit.x)) if datasets.is_tf_dataset(fit.x) else fit.first_batch()
    return [_digest(rows), [_count_rows(rows), fit.num_batches]]


def _require_parts(found: list[list[Any]], distribution: Any) -> None:
    """`found` has each process's digest and sizes."""
    digests, sizes = zip(*found, strict=True)
    if len(set(digests)) < _count_readers(distribution):
        raise ValueError(
            "With `auto_shard_dataset=False` each process must have its own part of the examples, "
            "but some have the same, which would count twice. Pass `tfp_bdl.batches` of all the "
            "examples on every process, which splits each batch among them."
        )
    if any(each != sizes[0] for each in sizes):
        raise ValueError(
            "Each process's part must have as many examples and batches as the others, since they "
            f"take each step together. Received: the sizes {list(sizes)}"
        )


def _digest(rows: Nest) -> str:
    """It is the same for any order of the rows."""
    return " ".join(entry["sum"] for entry in fingerprint_arrays(Rows(rows)).values())


def _count_rows(batch: Nest) -> int:
    return len(next(leaf for leaf in keras.tree.flatten(batch) if leaf is not None))
