"""Training batches in a fresh, reproducible order each epoch."""

from typing import TYPE_CHECKING

import keras

from tfp_bdl._backend import late
from tfp_bdl._base import Inputs, Nest, checks
from tfp_bdl._data import arrays, streams
from tfp_bdl._keras import Contents

if TYPE_CHECKING or late.ON_TENSORFLOW:
    from tfp_bdl._data import on_tensorflow as batched
else:
    from tfp_bdl._data import on_jax as batched


def batches(
    x: Nest,
    y: Nest = None,
    *,
    batch_size: int,
    sample_weight: Nest = None,
    drop_remainder: bool = False,
    initial_epoch: int = 0,
    seed: int | None = None,
) -> Inputs:
    """A dataset of `(x, y)` batches whose order is a function of the seed and the epoch.

    Samplers need a new random order of the examples in each epoch. This dataset gives one that is
    reproducible, so that a resumed run sees the same batches. It holds the data in memory. Pass
    `shuffle=False` to `fit`, or Keras warns that it will not shuffle a dataset.

    Each complete pass over the dataset is an epoch, and a pass that is abandoned is repeated. So
    for shorter epochs use `.repeat()` and `steps_per_epoch`, not `.take()`.

    On TensorFlow it is a `tf.data.Dataset` with autotuning off, so a costly `.map` after it should
    give `num_parallel_calls`. On JAX it is a `keras.utils.PyDataset` of NumPy arrays, which also
    has `repeat`, `map` and `prefetch`. The same seed shuffles differently on the two backends.

    >>> import tfp_bdl as bdl
    >>> data = bdl.batches(list(range(100)), batch_size=40, seed=0)
    >>> first, second = ([list(map(int, batch)) for batch in data] for epoch in range(2))
    >>> [len(batch) for batch in first], first == second
    ([40, 40, 20], False)

    Args:
        x: The inputs: an array, list, tensor or pandas object, or a dict or tuple of them.
        y: The targets, in any of those forms. With None the batches hold `x` alone.
        batch_size: The number of examples in a batch. Under a strategy, all replicas share them.
        sample_weight: Weights that multiply the log-likelihood of each example, or of each target.
            For several heads, give one array for all or one for each. The batches are then
            `(x, y, sample_weight)`. A target of weight 0 is never read, so it may be NaN or out of
            range.
        drop_remainder: Whether to leave out a short last batch, so that shapes are static.
        initial_epoch: The epoch of the first pass, for resuming by hand. A run that is restored by
            `callbacks.BackupAndRestore` does not need it.
        seed: The seed of the shuffling.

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
    columns = arrays.columns_of(x=x, y=y)
    parts = tuple(part for part in streams.as_rows(x, y, sample_weight) if part is not None)
    size = arrays.count_examples(x=parts)
    num_batches = size // batch_size if drop_remainder else -(-size // batch_size)
    if num_batches == 0:
        rule = f"at most the {size} examples when `drop_remainder=True`"
        raise ValueError(checks.message("batch_size", rule, batch_size))

    position = checks.integer("initial_epoch", initial_epoch, minimum=0) * num_batches
    contents = Contents(size, min(batch_size, size), columns, sample_weight is not None)
    rows = keras.tree.map_structure(arrays.as_fed, parts[0] if y is None else parts)
    options = {"seed": seed, "position": position, "num_batches": num_batches}
    return batched.dataset(rows, contents, is_even=drop_remainder, **options)
