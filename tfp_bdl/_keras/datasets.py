"""What a dataset says of itself without being read: its pipeline, its length and its order.

Either backend can train on `tf.data`, so this file reads it without importing TensorFlow.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from tfp_bdl._backend.ops import is_tf_dataset as is_tf_dataset

# Stages that give every element of their source, perhaps changed, reordered or repeated.
_KEEPING_ALL = (
    *("MapDataset", "PrefetchDataset", "OptionsDataset", "CacheDataset", "ShuffleDataset"),
    *("RepeatDataset", "OrderedDataset"),
)
_TAKING_PART = ("TakeDataset", "SkipDataset", "ShardDataset")
# After one of these stages, a pass may hold an example several times. A generator is a flat map.
_MULTIPLYING = ("RepeatDataset", "FlatMapDataset", "DirectedInterleaveDataset")


@dataclasses.dataclass(frozen=True)
class Contents:
    """What a `tfp_bdl.batches` dataset was made of. `batch_size` is that of a whole batch."""

    examples: int
    batch_size: int
    columns: dict[str, list[str]]
    is_weighted: bool
    is_mapped: bool = False

    def mapped(self) -> Self:
        """The contents after a `.map`, which may have moved the columns."""
        return dataclasses.replace(self, columns={}, is_mapped=True)


class Order:
    """A seed, and a position in the endless sequence of batches that the seed determines.

    Attributes:
        position: The number of the batch that the next pass starts with.
        arrays: The examples, nested as a batch is.
    """

    arrays: Any

    def __init__(self, seed: int, position: int, batches_per_epoch: int) -> None:
        self.batches_per_epoch, self.first_position = batches_per_epoch, position
        self.seed: Any = seed
        self.position: Any = position

    def read(self) -> tuple[int, int]:
        return int(self.seed), int(self.position)


class Ordered:
    """What `tfp_bdl.batches` returns, on either backend: a dataset that is drawn in an order."""

    order: Order
    contents: Contents

    def __repr__(self) -> str:
        contents = self.contents
        examples = "weighted examples" if contents.is_weighted else "examples"
        text = f"batches of {contents.batch_size}, from {contents.examples} {examples}"
        return f"<{text}, mapped>" if contents.is_mapped else f"<{text}>"


class Batching(NamedTuple):
    examples: int
    batch_size: int


def count_batches(dataset: Any) -> int | None:
    """The length of a `tf.data.Dataset`; None if it is endless or unknown."""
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
    """The dataset before a final `.repeat`, or `data` itself if there is none."""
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


def orders_of(data: Any) -> list[Order]:
    """The orders of all the `tfp_bdl.batches` that `data` is built on."""
    if isinstance(data, Ordered):
        return [data.order]
    found = [order for source in sources_of(data) for order in orders_of(source)]
    return list(dict.fromkeys(found))


@contextlib.contextmanager
def keeping_position(data: Any) -> Iterator[None]:
    """Puts the order of `data` back afterwards, so that the block's passes are not epochs."""
    places = {order: order.read() for order in orders_of(data)}
    try:
        yield
    finally:
        for order, (seed, position) in places.items():
            order.seed, order.position = seed, position


def batching_of(dataset: Any) -> Batching | None:
    """How many examples go into the dataset's `.batch`, if it has one and they are counted."""
    batched = _before_maps_and_shuffles(dataset)
    if not _is(batched, ("BatchDataset",)) or not hasattr(batched, "_batch_size"):
        return None
    source = _before_maps_and_shuffles(sources_of(batched)[0])
    count = None if repeats(source) else count_batches(source)
    return Batching(count, int(batched._batch_size)) if count else None


def may_leave_out(dataset: Any) -> bool:
    """Whether the dataset may be a part of a larger one."""
    return any(_is(each, _TAKING_PART) for each in _stages(dataset))


def is_one_pass(dataset: Any) -> bool:
    """Whether the dataset batches its examples itself, and gives each of them once."""
    stages = list(_stages(dataset))
    is_batched = any(_is(each, ("BatchDataset", "GroupByWindowDataset")) for each in stages)
    return is_batched and not any(_is(each, _TAKING_PART + _MULTIPLYING) for each in stages)


def _before_maps_and_shuffles(dataset: Any) -> Any:
    while _is(dataset, _KEEPING_ALL) and not _is(dataset, ("FlatMapDataset",)):
        [dataset] = sources_of(dataset)
    return dataset


def _stages(dataset: Any) -> Iterator[Any]:
    yield dataset
    for source in sources_of(dataset):
        yield from _stages(source)


def _is(stage: Any, kinds: tuple[str, ...]) -> bool:
    return type(stage).__name__.endswith(kinds)
