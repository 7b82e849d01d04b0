"""Several devices. Under `keras.distribution` a batch is one array, so a step has no replicas."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import keras

from tfp_bdl._base import Tensor

_Result = TypeVar("_Result")


def count() -> int:
    return 1


def loss_divisor() -> int:
    return 1


def index() -> Tensor | None:
    return None


def scope_of(model: keras.Model) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()


def is_in_scope() -> bool:
    return False


def is_mirrored(model: keras.Model) -> bool:
    return False


def shard_batch(strategy: Any, batch: Any) -> Any:
    """Shards the rows. Inside a compiled function they need not divide evenly."""

    def lay(rows: Tensor) -> Tensor:
        layout = strategy.get_data_layout(rows.shape).backend_layout
        return jax.lax.with_sharding_constraint(rows, layout)

    return batch if strategy is None else jax.tree.map(lay, batch)


def strategy_for(model: keras.Layer) -> Any:
    return keras.distribution.distribution()


def copy_beside(local: Any, variable: Any) -> Any:
    return variable


def device_of(variable: Any) -> Hashable:
    return None


def all_sum(values: Any) -> Any:
    return values


def only_on_first(value: Tensor) -> Tensor:
    return value


def map_rows(strategy: Any, function: Callable[..., Any], x: Any, *others: Sequence[Any]) -> Any:
    return function(shard_batch(strategy, x), *others)


class Workers:
    """On JAX only one process may train a model."""

    def __init__(self, model: keras.Layer | None) -> None:
        if jax.process_count() > 1:
            raise NotImplementedError(
                "On JAX this runs in one process, on any number of its devices. For several hosts, "
                "run a chain on each and `Posterior.merge` them, or use the TensorFlow backend."
            )
        self.are_several, self.is_chief = False, True

    def on_chief(self, function: Callable[[], _Result]) -> _Result:
        return function()

    def copy_from_chief(self, variables: Iterable[keras.Variable]) -> None:
        """Nothing to copy: there is one process."""
