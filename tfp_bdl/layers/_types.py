"""The forms in which Keras takes a layer's options."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from tfp_bdl._base.types import Tensor, TensorLike

# A name, a config or a function, as the `get` of `keras.activations` and the others reads them.
Activation: TypeAlias = str | dict[str, Any] | Callable[[Tensor], Tensor] | None
Initializer: TypeAlias = str | dict[str, Any] | Callable[..., TensorLike]
Constraint: TypeAlias = str | dict[str, Any] | Callable[[Tensor], Tensor]
# One number for every spatial axis of a convolution, or one for each.
PerAxis: TypeAlias = int | Sequence[int]
