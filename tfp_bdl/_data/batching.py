"""Training batches in a fresh, reproducible order each epoch."""

import keras
import numpy as np
import tensorflow as tf

from tfp_bdl._base import checks
from tfp_bdl._base.types import Nest, TensorLike
from tfp_bdl._data import arrays, frames, streams
from tfp_bdl._data.ordering import Contents, Order, OrderedDataset


def batches(
    x: Nest,
    y: Nest = None,
    *,
    batch_size: int,
    sample_weight: Nest = None,
    drop_remainder: bool = False,
    initial_epoch: int = 0,
    seed: int | None = None,
) -> tf.data.Dataset:
    """A dataset of `(x, y)` batches whose order is a function of the seed and the epoch.

    Samplers assume fresh random batches, which `model.fit(x, y)` on arrays does not give. Pass
    `shuffle=False` to `fit`, or Keras warns that it will not shuffle a dataset. The data is held in
    memory.

    Each complete pass over this dataset is an epoch; a pass that is abandoned is repeated. So for
    shorter epochs use `.repeat()` and `steps_per_epoch`, not `.take()`. tf.data's
    autotuning is off; a costly `.map` after it should give `num_parallel_calls`.

    >>> import tfp_bdl as bdl
    >>> data = bdl.batches(list(range(100)), batch_size=40, seed=0)
    >>> first, second = ([batch.numpy().tolist() for batch in data] for epoch in range(2))
    >>> [len(batch) for batch in first], first == second
    ([40, 40, 20], False)

    Args:
        x: An array, list, tensor or pandas object, or a dict or tuple of them.
        y: The targets, in any of those forms. With None the batches hold `x` alone.
        batch_size: Examples per batch; under a strategy, of all replicas together.
        sample_weight: What multiplies the log-likelihood of each example, or of each target; for
            several heads, one array or one for each. The batches then hold it third. A target of
            weight 0 is never read, so it may be NaN or out of range.
        drop_remainder: Whether to leave out a short last batch, so that shapes are static.
        initial_epoch: The epoch of the first pass, for resuming by hand. A run that is restored by
            `callbacks.BackupAndRestore` does not need it.
        seed: Sets the order.

    Returns:
        A dataset for `fit`, whose `len` is the number of batches in an epoch.

    Raises:
        ValueError: If the arrays are empty, differ in length, or hold a NaN or an infinity that
            is not a target of weight 0.
        TypeError: If `x` is already a dataset, or is sparse or ragged.
    """
    if arrays.is_stream(x):
        raise TypeError(
            "`x` must hold arrays; a dataset goes to `fit` as it is, shuffled each epoch. "
            f"Received: x of type {type(x).__name__}"
        )
    batch_size = checks.integer("batch_size", batch_size)
    seed = checks.seed(seed)
    columns = frames.columns_of(x=x, y=y)
    parts = tuple(part for part in streams.as_rows(x, y, sample_weight) if part is not None)
    size = arrays.count_examples(x=parts)
    num_batches = size // batch_size if drop_remainder else -(-size // batch_size)
    if num_batches == 0:
        rule = f"at most the {size} examples when `drop_remainder=True`"
        raise ValueError(checks.message("batch_size", rule, batch_size))

    position = checks.integer("initial_epoch", initial_epoch, minimum=0) * num_batches
    with tf.device("CPU:0"):
        tensors = as_batch(parts)
        order = Order(seed, position, num_batches)

    # A single function, since tf.data optimises each one anew for every iterator.
    def next_batch(state: tuple[tf.Tensor, tf.Tensor], index: tf.Tensor) -> Nest:
        position = tf.where(index == 0, order.position, state[0] + 1)
        # With `steps_per_epoch`, a resumed run can start in the middle of an epoch.
        epoch, start = position // num_batches, position % num_batches * batch_size
        shuffled = tf.cond(
            (index == 0) | (start == 0),
            lambda: shuffled_rows(size, order.seed, epoch),
            lambda: state[1],
        )
        rows = shuffled[start : start + batch_size]
        rows = tf.ensure_shape(rows, [batch_size if drop_remainder else None])
        # Keras may read a first batch only to learn its shape. So the position advances at a pass's
        # last batch, and a pass that is abandoned leaves it as it was.
        order.position += num_batches * tf.cast(index == num_batches - 1, tf.int64)
        batch = tf.nest.map_structure(lambda tensor: tf.gather(tensor, rows), tensors)
        return (position, shuffled), batch[0] if y is None else batch

    before_any = tf.constant(0, tf.int64), tf.range(size)
    dataset = tf.data.Dataset.range(num_batches).scan(before_any, next_batch)
    contents = Contents(size, min(batch_size, size), columns)
    return OrderedDataset(dataset.with_options(_options()), order, contents)


def shuffled_rows(size: int, seed: TensorLike, epoch: TensorLike) -> tf.Tensor:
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


def as_batch(nest: Nest) -> Nest:
    """Tensors for a training step."""
    return tf.nest.map_structure(lambda array: None if array is None else _as_tensor(array), nest)


def _as_tensor(array: np.ndarray) -> tf.Tensor:
    # As `fit` does with arrays, unless the model may compute in float64.
    keeps_float64 = "float64" in (keras.config.floatx(), keras.config.dtype_policy().compute_dtype)
    if array.dtype == np.float64 and not keeps_float64:
        array = array.astype(np.float32)
    return tf.convert_to_tensor(array)
