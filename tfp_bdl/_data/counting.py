"""The size and the columns of the data that `fit` was given, and the check of `num_data`.

`num_data` is refused only if nothing could explain its difference from the count. A batch is read
only just before refusing, since it need not have a row for each example, as with joined graphs.
"""

from typing import Any, NamedTuple

import keras
import numpy as np

from tfp_bdl._backend import Workers, ops
from tfp_bdl._base import warn
from tfp_bdl._data import arrays, streams
from tfp_bdl._data.batching import batched
from tfp_bdl._keras import FitCall, Ordered, datasets, fitting

_TOLERANCE = 1.04  # An error of this ratio changes the posterior's width by 2%.
_TOLERANCE_IN_DOUBT = 1.5
_BATCHES_TO_COMPARE = 8


class _Count(NamedTuple):
    """A number of examples, with the range that a short last batch leaves open for `num_data`."""

    examples: int
    fewest: int
    most: int

    def admits(self, num_data: int, tolerance: float = _TOLERANCE) -> bool:
        return self.fewest / tolerance <= num_data <= self.most * tolerance

    def of_all_parts(self, fit: FitCall) -> "_Count":
        """The count over all processes, given that of this one's data."""
        return _Count(*(number * batched.count_parts(fit) for number in self))


def fits_on_arrays(x: Any) -> bool:
    return all(hasattr(leaf, "__array__") and ops.is_dense(leaf) for leaf in keras.tree.flatten(x))


def count_fit_examples(fit: FitCall) -> int | None:
    """The exact number of examples, without those of `validation_split`; None if unknown."""
    if isinstance(fit.x, Ordered):
        return fit.x.contents.examples * batched.count_parts(fit)
    if not fit.has_arrays:
        return None
    first = next(leaf for leaf in keras.tree.flatten(fit.x) if leaf is not None)
    return first.shape[0] * batched.count_parts(fit)


def batches_in_one_pass(fit: FitCall) -> int | None:
    """None if unknown, or if the dataset goes over its examples several times."""
    return None if datasets.repeats(fit.x) else fit.num_batches


def fit_batch_size(fit: FitCall) -> int | None:
    if not isinstance(fit.x, Ordered):
        return None
    return fit.x.contents.batch_size * batched.count_parts(fit)


def fit_columns(fit: FitCall) -> arrays.Columns:
    if isinstance(fit.x, Ordered):
        return fit.x.contents.columns
    return arrays.columns_of(x=fit.x, y=fit.y)


def check_num_data_before_fit(fit: FitCall, num_data: int, *, may_index: bool) -> bool:
    """Checks `num_data` if the data states its size, and returns whether it does.

    `may_index` allows reading batches of a `PyDataset`.
    """
    batched.check_sharing(fit)
    x = fit.x
    if isinstance(x, datasets.Ordered):
        examples, size = x.contents.examples, x.contents.batch_size
        count = _Count(examples, min(examples, x.order.batches_per_epoch * size), examples)
    elif datasets.is_tf_dataset(x) and (batching := datasets.batching_of(x)):
        examples, size = batching
        count = _Count(examples, examples - examples % size or examples, examples)
    elif isinstance(x, keras.utils.PyDataset):
        return may_index and _check_py_dataset(fit, num_data)
    elif total := count_fit_examples(fit):
        _refuse_if_wrong(fit, num_data, _Count(total, total, total))
        return True
    else:
        return False
    if (count := count.of_all_parts(fit)).admits(num_data):
        return True
    if _rows(_first_batch(x)) not in (min(size, examples), size, examples % size):
        return False
    _refuse_if_wrong(fit, num_data, count)
    return True


def check_num_data_after_pass(fit: FitCall, num_data: int, seen: int, batches: int) -> None:
    """Checks `num_data` against the examples `seen` in a pass over data of unstated size."""
    x, count = fit.x, _Count(seen, seen, seen + seen // batches)
    if count.admits(num_data) or datasets.repeats(x):
        return
    is_dataset = datasets.is_tf_dataset(x) or isinstance(x, keras.utils.PyDataset)
    if is_dataset and _rows(_first_batch(x)) is None:
        return
    if is_dataset and (not datasets.is_tf_dataset(x) or datasets.is_one_pass(x)):
        _refuse_if_wrong(fit, num_data, count)
    else:
        _warn_if_far(num_data, count)


def _check_py_dataset(fit: FitCall, num_data: int) -> bool:
    x = fit.x
    if not (batches := x.num_batches):
        return False
    size, last = _rows(x[0]), _rows(x[batches - 1])
    if not size or not last:
        return False
    examples = (batches - 1) * size + last
    count = _Count(examples, examples, examples + (size - 1) * (last == size)).of_all_parts(fit)
    if count.admits(num_data):
        return True
    others = np.unique(np.linspace(0, max(batches - 2, 0), _BATCHES_TO_COMPARE).astype(int))
    if last > size or any(_rows(x[index]) != size for index in others.tolist()):
        return False
    _refuse_if_wrong(fit, num_data, count)
    return True


def _refuse_if_wrong(fit: FitCall, num_data: int, count: _Count) -> None:
    if count.admits(num_data):
        return
    if num_data > count.most and fitting.may_have_shards(fit.model):
        return
    if num_data > count.most and datasets.may_leave_out(fit.x):
        _warn_if_far(num_data, count)
        return
    raise ValueError(
        f"`num_data` must be the number of training examples, which is {count.examples} in this "
        f"`fit`, or the posterior is too {'wide' if num_data < count.fewest else 'narrow'}. Count "
        "each example once, and leave out those of `validation_split`. To change the width on "
        f"purpose, use `temperature` or `kl_weight`. {_on_processes(fit)}"
        f"Received: num_data={num_data}"
    )


def _on_processes(fit: FitCall) -> str:
    """The count rests on what the distribution says of the data, which may be the mistake."""
    distribution = keras.distribution.distribution()
    is_cut = isinstance(fit.x, Ordered) and batched.count_parts(fit) == 1
    if distribution is None or is_cut or not Workers(fit.model).are_several:
        return ""
    is_whole = distribution.auto_shard_dataset
    return (
        f"With `auto_shard_dataset={is_whole}`, each process's data is taken to be "
        f"{'all' if is_whole else 'its own part'} of the examples. "
    )


def _warn_if_far(num_data: int, count: _Count) -> None:
    if not count.admits(num_data, _TOLERANCE_IN_DOUBT):
        warn(
            f"A pass over the data has {count.examples} examples. Unless that is a part of the "
            "training examples, or holds them several times, `num_data` is wrong, and so is the "
            f"posterior's width. Received: num_data={num_data}"
        )


def _first_batch(data: Any) -> Any:
    with datasets.keeping_position(data):
        return next(streams.elements(data))


def _rows(batch: Any) -> int | None:
    """The number of rows, or None if the parts of the batch differ in length."""
    shapes = [leaf.shape for leaf in keras.tree.flatten(batch) if hasattr(leaf, "shape")]
    lengths = {shape[0] for shape in shapes if len(shape)}
    return lengths.pop() if len(lengths) == 1 else None
