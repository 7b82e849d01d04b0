"""Recognising `tf.data`, which either backend can train on, without importing TensorFlow."""

import sys
from typing import Any


def is_tf_dataset(data: Any) -> bool:
    tensorflow = sys.modules.get("tensorflow")
    return tensorflow is not None and isinstance(data, tensorflow.data.Dataset)


def count_batches(dataset: Any) -> int | None:
    """Of a `tf.data.Dataset`; None if it repeats or does not say."""
    count = int(dataset.cardinality())
    return count if count >= 0 else None


def is_endless(dataset: Any) -> bool:
    return int(dataset.cardinality()) == sys.modules["tensorflow"].data.INFINITE_CARDINALITY


def sources_of(data: Any) -> list[Any]:
    """The datasets that `data` transforms or distributes."""
    if is_tf_dataset(data):
        return list(data._inputs())
    return [data._original_dataset] if hasattr(data, "_original_dataset") else []


def undistributed(data: Any) -> Any:
    return getattr(data, "_original_dataset", data)


def repeats(data: Any) -> bool:
    """Whether there is a `.repeat` anywhere in a dataset's pipeline."""
    is_repeat = type(data).__name__ == "_RepeatDataset" or getattr(data, "_passes", 1) != 1
    return is_repeat or any(map(repeats, sources_of(data)))


def without_repeat(data: Any) -> Any:
    """The dataset that `data` repeats, if it does so last; otherwise `data`."""
    inner = data
    while type(inner).__name__ in ("_PrefetchDataset", "_OptionsDataset"):
        [inner] = sources_of(inner)
    return sources_of(inner)[0] if type(inner).__name__ == "_RepeatDataset" else data


def keeps_remainder(data: Any) -> bool:
    """Whether a `tf.data.Dataset` allows for a short last batch, and so leaves no example out."""
    if not is_tf_dataset(data):
        return False
    specs = sys.modules["tensorflow"].nest.flatten(data.element_spec)
    return all(spec.shape[:1].num_elements() is None for spec in specs if hasattr(spec, "shape"))
