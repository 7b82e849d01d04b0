"""The processes that train a model together. On JAX there may be only one."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import jax
import keras

_Result = TypeVar("_Result")


class Workers:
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
        """They are the chief's."""
