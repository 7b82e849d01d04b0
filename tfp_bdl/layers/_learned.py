"""Parameters of a likelihood that are learned, and the same for every example."""

from typing import Any

import keras

from tfp_bdl._backend import ops
from tfp_bdl._base import Shape, Tensor, checks
from tfp_bdl.layers import _gaussian
from tfp_bdl.layers._variational import Initializer

# MERGED _learned_outputs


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
        inputs = keras.ops.cast(inputs, self.variable_dtype)  # Half precision would round them.
        shared = keras.ops.broadcast_to(self.shared, (*keras.ops.shape(inputs)[:-1], self.count))
        return keras.ops.concatenate([inputs, shared], axis=-1)

    def compute_output_spec(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(self.compute_output_shape(inputs.shape), self.variable_dtype)

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> Shape:
        return (*input_shape[:-1], input_shape[-1] + self.count)

    def get_config(self) -> dict[str, Any]:
        initializer = keras.initializers.serialize(self.initializer)
        return super().get_config() | {"count": self.count, "initializer": initializer}


# MERGED _learned_scale:
# A noise level that is learned, and the same for every example.


@keras.saving.register_keras_serializable("tfp_bdl.layers")
class LearnedScale(keras.Layer):
    """Appends trainable raw scales to the means, for `likelihoods.Normal()` and its like.

    Each output has one scale, the softplus of its raw scale, which all examples share. A sampler
    treats the raw scale as any other weight: its prior is the one that matches the path
    `.../raw_scale`.

    Input shape `[..., K]`, output shape `[..., 2 * K]`.

    Args:
        initial_scale: The noise level to start from.
        **kwargs: The keywords of `keras.Layer`, such as `name`, `dtype` and `trainable`.
    """

    def __init__(self, initial_scale: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.initial_scale = checks.positive("initial_scale", initial_scale)
        self.supports_masking = True

    def build(self, input_shape: Shape) -> None:
        self.raw_scale = self.add_weight(
            name="raw_scale",
            shape=input_shape[-1:],
            initializer=keras.initializers.Constant(
                float(_gaussian.raw_scale_of(self.initial_scale))
            ),
            autocast=False,
        )

    @property
    def scale(self) -> Tensor:
        """The current noise level of each output."""
        return ops.softplus(self.raw_scale.value)

    def call(self, means: Tensor) -> Tensor:
        # Half precision would round the scale, so the outputs take the weights' type.
        means = ops.cast(means, self.variable_dtype)
        return ops.concatenate(
            [means, ops.broadcast_to(ops.convert(self.raw_scale), ops.dynamic_shape(means))], -1
        )

    def compute_output_spec(self, means: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(self.compute_output_shape(means.shape), self.variable_dtype)

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> Shape:
        return (*input_shape[:-1], 2 * input_shape[-1])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "initial_scale": self.initial_scale}
