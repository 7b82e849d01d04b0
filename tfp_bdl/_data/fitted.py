"""What can be known of the data that `fit` was given, without reading it."""

from typing import Any

import keras
import tensorflow as tf

from tfp_bdl._backend import tensorflow_internals
from tfp_bdl._backend.probes import FitCall
from tfp_bdl._base import checks
from tfp_bdl._data import arrays, frames
from tfp_bdl._data.ordering import OrderedDataset


def are_arrays(x: Any) -> bool:
    return all(
        hasattr(leaf, "__array__") and not isinstance(leaf, tf.RaggedTensor)
        for leaf in keras.tree.flatten(x)
    )


def count_examples(fit: FitCall) -> int | None:
    """The exact number, which leaves out those of `validation_split`."""
    if isinstance(fit.x, OrderedDataset):
        return fit.x.contents.examples
    return arrays.leaves(fit.x)[0].shape[0] if are_arrays(fit.x) else None


def batches_in_one_pass(fit: FitCall) -> int | None:
    """None also for a dataset that goes over its examples several times."""
    return None if tensorflow_internals.repeats(fit.x) else fit.num_batches


def batch_size(fit: FitCall) -> int | None:
    return fit.x.contents.batch_size if isinstance(fit.x, OrderedDataset) else None


def columns(fit: FitCall) -> frames.Columns:
    if isinstance(fit.x, OrderedDataset):
        return fit.x.contents.columns
    return frames.columns_of(x=fit.x, y=fit.y)


def check_exact_size(fit: FitCall, num_data: int) -> int | None:
    """Warns of a wrong `num_data`. Returns the number of examples; None if it is not known."""
    if (count := count_examples(fit)) is not None:
        checks.warn_of_num_data(num_data, count, count, tolerance=1.04)
    return count
