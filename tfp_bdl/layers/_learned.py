"""Layers that append learned parameters of a likelihood, which are the same for every example."""

from typing import Any

import keras

from tfp_bdl._backend import ops
from tfp_bdl._base import Shape, Tensor, checks, configs
from tfp_bdl.layers._gaussian import raw_scale_of
from tfp_bdl.layers._variational import Initializer


class _AppendsWeight(keras.Layer):
    """Appends its one weight, a vector, to the last axis of its inputs."""

    def call(self, inputs: Tensor) -> Tensor:
        [weight] = self.weights
        inputs = ops.cast(inputs, self.variable_dtype)  # Half precision would round the weight.
        rows = ops.broadcast_to(ops.convert(weight), (*ops.shape(inputs)[:-1], *weight.shape))
        return ops.concatenate([inputs, rows], -1)

    def compute_output_spec(self, inputs: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(self.compute_output_shape(inputs.shape), self.variable_dtype)

    def __repr__(self) -> str:
        return configs.describe(self)


@keras.saving.register_keras_serializable("tfp_bdl.layers")
class LearnedOutputs(_AppendsWeight):
    """Appends trainable outputs that all examples share.

    These outputs may be the cutpoints of `likelihoods.Ordinal`, the covariance of
    `MultivariateNormal`, or the logit of `ZeroInflated`. A sampler treats them like any other
    weights: their prior is the one that matches the path `.../shared`.

    Input shape `[..., K]`, output shape `[..., K + count]`.

    Args:
        count: The number of outputs to append.
        initializer: The initializer of their values.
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

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> Shape:
        return (*input_shape[:-1], input_shape[-1] + self.count)

    def get_config(self) -> dict[str, Any]:
        initializer = keras.initializers.serialize(self.initializer)
        return super().get_config() | {"count": self.count, "initializer": initializer}


@keras.saving.register_keras_serializable("tfp_bdl.layers")
class LearnedScale(_AppendsWeight):
    """Appends trainable raw scales to the means, for `likelihoods.Normal()` and the like.

    Each output has one noise scale that all examples share: the softplus of its raw scale. A
    sampler treats the raw scales like any other weights: their prior is the one that matches the
    path `.../raw_scale`.

    Input shape `[..., K]`, output shape `[..., 2 * K]`.

    Args:
        initial_scale: The noise level to start from.
        **kwargs: The keywords of `keras.Layer`, such as `name`, `dtype` and `trainable`.
    """

    def __init__(self, initial_scale: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.initial_scale = checks.positive("initial_scale", initial_scale)
        self.supports_masking = True

    @property
    def scale(self) -> Tensor:
        """The current noise level of each output."""
        return ops.softplus(self.raw_scale.value)

    def build(self, input_shape: Shape) -> None:
        start = keras.initializers.Constant(float(raw_scale_of(self.initial_scale)))
        self.raw_scale = self.add_weight(
            name="raw_scale", shape=input_shape[-1:], initializer=start, autocast=False
        )

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> Shape:
        return (*input_shape[:-1], 2 * input_shape[-1])

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"initial_scale": self.initial_scale}
