"""Where a `tfp_bdl.batches` dataset has got to, and finding that from a dataset built on it."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, Self

from tfp_bdl._backend import datasets


@dataclasses.dataclass(frozen=True)
class Contents:
    """What a `tfp_bdl.batches` dataset was made of. `batch_size` is that of a whole batch."""

    examples: int
    batch_size: int
    columns: dict[str, list[str]]
    is_weighted: bool
    is_mapped: bool = False

    def mapped(self) -> Self:
        """A function of the batches may move their columns."""
        return dataclasses.replace(self, columns={}, is_mapped=True)


class Order:
    """A seed, and a position in the endless sequence of batches that the seed determines.

    Attributes:
        position: Of the batch that the next pass starts with.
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


def orders_of(data: Any) -> list[Order]:
    """The orders of all the `tfp_bdl.batches` that `data` is built on."""
    if isinstance(data, Ordered):
        return [data.order]
    found = [order for source in datasets.sources_of(data) for order in orders_of(source)]
    return list(dict.fromkeys(found))


@contextlib.contextmanager
def unmoved(data: Any) -> Iterator[None]:
    """Passes over `data` inside it do not count as epochs."""
    places = {order: order.read() for order in orders_of(data)}
    try:
        yield
    finally:
        for order, (seed, position) in places.items():
            order.seed, order.position = seed, position
