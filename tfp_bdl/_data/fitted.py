"""What can be known of the data that `fit` was given, without reading it."""

from typing import Any

import keras

from tfp_bdl._backend import datasets, ops
from tfp_bdl._backend.ordering import Ordered
from tfp_bdl._backend.probes import FitCall
from tfp_bdl._data import frames


def are_arrays(x: Any) -> bool:
    return all(hasattr(leaf, "__array__") and ops.is_dense(leaf) for leaf in keras.tree.flatten(x))


def count_examples(fit: FitCall) -> int | None:
    """The exact number, which leaves out those of `validation_split`."""
    if isinstance(fit.x, Ordered):
        return fit.x.contents.examples
    if not fit.has_arrays:
        return None
    return next(leaf for leaf in keras.tree.flatten(fit.x) if leaf is not None).shape[0]


def batches_in_one_pass(fit: FitCall) -> int | None:
    """None also for a dataset that goes over its examples several times."""
    return None if datasets.repeats(fit.x) else fit.num_batches


def batch_size(fit: FitCall) -> int | None:
    return fit.x.contents.batch_size if isinstance(fit.x, Ordered) else None


def columns(fit: FitCall) -> frames.Columns:
    if isinstance(fit.x, Ordered):
        return fit.x.contents.columns
    return frames.columns_of(x=fit.x, y=fit.y)
