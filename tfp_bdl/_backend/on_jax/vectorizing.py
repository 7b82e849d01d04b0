"""Running a function on each example of a batch, or on each draw."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from tfp_bdl._base.types import Tensor


def map_examples(function: Callable[[Any], Any], batch: Any) -> Any:
    return jax.vmap(lambda example: function(jax.tree.map(lambda row: row[None], example)))(batch)


def together(function: Callable[[Any], list[Tensor]], draws: Any) -> list[Tensor]:
    return jax.vmap(function)(draws)


def one_by_one(
    function: Callable[[Any], list[Tensor]], draws: list[Tensor], like: Sequence[Any]
) -> list[Tensor]:
    return jax.lax.map(function, draws)
