"""What a served model needs in order to be differentiated and exported."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras

from tfp_bdl._backend.on_jax.ops import OPS
from tfp_bdl._base.types import Nest, Tensor

# Keras would not hand such variables to a compiled function, which would take them for constants.
KEEPS_NOISE = False
SUBSTITUTES: dict[str, Callable[..., Tensor]] = {}


class TracedCall:
    def __init__(self, function: Callable[[Nest], dict[str, Tensor]]) -> None:
        def run(inputs: Nest, values: list[Tensor]) -> dict[str, Tensor]:
            pairs = list(zip(self._variables, values, strict=True))
            with keras.StatelessScope(pairs, initialize_variables=False):
                return function(inputs)

        self._variables: Sequence[keras.Variable] = ()
        self._run = jax.jit(run)

    def __call__(self, inputs: Nest, variables: Sequence[keras.Variable]) -> dict[str, Tensor]:
        self._variables = variables
        inputs = jax.tree.map(OPS.convert, keras.tree.lists_to_tuples(inputs))
        return self._run(inputs, [variable.value for variable in variables])


def holder_of(tables: Sequence[Any]) -> Any:
    return None


def variable(value: Tensor) -> Any:
    raise NotImplementedError("No noise is kept on JAX.")


def one_after_another(
    function: Callable[[Nest], list[Tensor]], draws: Nest, count: int, like: list[Tensor]
) -> list[Tensor]:
    return jax.lax.map(function, draws)
