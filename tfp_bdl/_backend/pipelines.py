"""What the stages of a `tf.data` pipeline say of its examples, without reading any."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tfp_bdl._backend import datasets

# Each gives every element of its source, perhaps changed, in another order or again and again.
_KEEPING_ALL = (
    *("MapDataset", "PrefetchDataset", "OptionsDataset", "CacheDataset", "ShuffleDataset"),
    *("RepeatDataset", "OrderedDataset"),
)
_TAKING_PART = ("TakeDataset", "SkipDataset", "ShardDataset")
# After one of these, a pass may hold an example several times. A generator is a flat map.
_MULTIPLYING = ("RepeatDataset", "FlatMapDataset", "DirectedInterleaveDataset")


class Batching(NamedTuple):
    examples: int
    batch_size: int


def batching_of(dataset: Any) -> Batching | None:
    """How many examples go into the dataset's `.batch`, if it has one and they are counted."""
    batched = _before_maps_and_shuffles(dataset)
    if not _is(batched, ("BatchDataset",)) or not hasattr(batched, "_batch_size"):
        return None
    source = _before_maps_and_shuffles(datasets.sources_of(batched)[0])
    count = None if datasets.repeats(source) else datasets.count_batches(source)
    return Batching(count, int(batched._batch_size)) if count else None


def may_leave_out(dataset: Any) -> bool:
    """Whether the dataset may be a part of a larger one."""
    return any(_is(each, _TAKING_PART) for each in _all(dataset))


def is_one_pass(dataset: Any) -> bool:
    """Whether it batches its examples itself, and gives each of them once."""
    stages = list(_all(dataset))
    is_batched = any(_is(each, ("BatchDataset", "GroupByWindowDataset")) for each in stages)
    return is_batched and not any(_is(each, _TAKING_PART + _MULTIPLYING) for each in stages)


def _before_maps_and_shuffles(dataset: Any) -> Any:
    while _is(dataset, _KEEPING_ALL) and not _is(dataset, ("FlatMapDataset",)):
        [dataset] = datasets.sources_of(dataset)
    return dataset


def _all(dataset: Any) -> Iterator[Any]:
    yield dataset
    for source in datasets.sources_of(dataset):
        yield from _all(source)


def _is(stage: Any, kinds: tuple[str, ...]) -> bool:
    return type(stage).__name__.endswith(kinds)
