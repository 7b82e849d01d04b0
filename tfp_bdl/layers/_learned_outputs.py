"""Parameters of a likelihood that are learned, and the same for every example."""

from typing import Any

import keras
from keras import ops

from tfp_bdl._base import checks
from tfp_bdl._base.types import Shape, Tensor
from tfp_bdl.layers._types import Initializer


@keras.saving.register_keras_serializable("tfp_bdl.layers")
class LearnedOutputs(keras.Layer):
    """Appends trainable outputs that all examples share.

    They may be the cutpoints of `likelihoods.Ordinal`, the covariance of `MultivariateNormal`, or
    the logit of `ZeroInflated`. A sampler treats them as any other weights: their prior is the one
    that matches the path `.../shared`.

    Input shape `[..., K]`, output shape `[..., K + count]`.

    Args:
        count: How many to append.
        initializer: For their values.
        **kwargs: The keywords of `keras.Layer`, such as `name`, `dtype` and `trainable`.
    """

    def __init__(self, count: int, initializer: Initializer = "zeros", **kwargs: Any) -> None:
        super().__init__(**kwargs | {"autocast": False})
        self.count = checks.integer("count", count)
        self.initializer = keras.initializers.get(initializer)
        self.input_spec = keras.InputSpec(min_ndim=2)
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        self.shared = self.add_weight(
            name="shared", shape=(self.count,), initializer=self.initializer, autocast=False
        )

    def call(self, inputs: Tensor) -> Tensor:
        inputs = ops.cast(inputs, self.variable_dtype)  # Half precision would round them.
        shared = ops.broadcast_to(self.shared, (*ops.shape(inputs)[:-1], self.count))
        return ops.concatenate([inputs, shared], axis=-1)

    def compute_output_spec(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(self.compute_output_shape(inputs.shape), self.variable_dtype)

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> Shape:
        return (*input_shape[:-1], input_shape[-1] + self.count)

    def get_config(self) -> dict[str, Any]:
        initializer = keras.initializers.serialize(self.initializer)
        return super().get_config() | {"count": self.count, "initializer": initializer}
