"""A model that standardises a network's inputs, and gives its outputs in the targets' units."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import keras
import numpy as np

from tfp_bdl._backend import ops, replicas
from tfp_bdl._base.types import Nest, Tensor
from tfp_bdl.likelihoods import _special


@dataclasses.dataclass(frozen=True)
class Units:
    """Lists of numbers, with one for each column along the last axis; so it is JSON as a dict.

    Attributes:
        inputs: By `input_keys`, the `shift` and `scale` of each input that is standardised, and
            the `padding` that marks the steps to leave as they are, if there is one.
        outputs: By its position, the `shift`, `scale` and `is_softplus` of each head with units.
    """

    inputs: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    outputs: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.inputs or self.outputs)


@keras.saving.register_keras_serializable("tfp_bdl")
class InUnits(keras.Model):
    """Its weights are the network's, which sees and makes numbers near unit scale."""

    def __init__(self, network: keras.Model, units: Units, **kwargs: Any) -> None:
        super().__init__(**{"dtype": network.variable_dtype, **kwargs, "autocast": False})
        self.network, self.units = network, units
        self.output_names = getattr(network, "output_names", None)
        self._heads = {key: _ToUnits(units.outputs[key]) for key in units.outputs}
        self.run_eagerly, self.jit_compile = network.run_eagerly, network.jit_compile
        self.built = True

    @property
    def preprocessor(self) -> Any:
        """A task's, which runs before the inputs are standardised."""
        return self.network.preprocessor

    @property
    def preprocess_samples(self) -> Any:
        return self.network.preprocess_samples

    def call(self, inputs: Nest, training: bool | None = None) -> Nest:
        inputs = standardized(self.network, inputs, self.units.inputs)
        outputs = self.network(inputs, training=training)
        heads = [
            self._heads[str(index)](head) if str(index) in self._heads else head
            for index, head in enumerate(keras.tree.flatten(outputs))
        ]
        return keras.tree.pack_sequence_as(outputs, heads)

    def get_config(self) -> dict[str, Any]:
        network = keras.saving.serialize_keras_object(self.network)
        return {"name": self.name, "network": network, "units": dataclasses.asdict(self.units)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        network = keras.saving.deserialize_keras_object(config["network"])
        return cls(network, Units(**config["units"]), name=config["name"])

    def get_build_config(self) -> None:
        """The network has one of its own."""


class _ToUnits(keras.Layer):
    """A layer, so that Keras carries a head's mask past it."""

    def __init__(self, scaling: Mapping[str, Any]) -> None:
        super().__init__(autocast=False)
        self._scaling = tuple(np.array(scaling[key]) for key in ("shift", "scale", "is_softplus"))
        self.supports_masking = self.built = True

    def call(self, head: Tensor) -> Tensor:
        return in_units(head, *self._scaling)


def wrapped(model: keras.Model, units: Units) -> keras.Model:
    if not units or isinstance(model, InUnits):
        return model
    with replicas.scope_of(model):
        return InUnits(model, units)


def network_of(model: keras.Layer) -> keras.Layer:
    return model.network if isinstance(model, InUnits) else model


def units_of(model: keras.Layer) -> Units:
    return model.units if isinstance(model, InUnits) else Units()


def input_keys(model: keras.Layer, x: Nest) -> list[str]:
    """For each array of `x`. A functional model takes one input by its position or by its name."""
    paths = ["/".join(map(str, path)) or "0" for path, _ in keras.tree.flatten_with_path(x)]
    declared = model.inputs if isinstance(model, keras.Function) else []
    if not declared or isinstance(model.input, Mapping) or not isinstance(x, Mapping):
        return paths
    positions = {tensor.name: str(index) for index, tensor in enumerate(declared)}
    return [positions.get(path, path) for path in paths]


def standardized(model: keras.Layer, x: Nest, scalings: Mapping[str, Any]) -> Nest:
    of_leaves = map(scalings.get, input_keys(model, x))
    return keras.tree.pack_sequence_as(
        x, list(map(_standardized, keras.tree.flatten(x), of_leaves))
    )


def _standardized(x: Tensor, scaling: Mapping[str, Any] | None) -> Tensor:
    if scaling is None or x is None:
        return x
    x = _as_float(x)
    if len(scaling["scale"]) not in (1, x.shape[-1]):
        raise ValueError(
            f"The inputs must have the {len(scaling['scale'])} columns of training on their last "
            f"axis. Received: shape {tuple(x.shape)}"
        )
    shift, scale = (ops.cast(np.array(scaling[key]), x.dtype) for key in ("shift", "scale"))
    if scaling.get("padding") is None:
        return (x - shift) / scale
    is_padding = ops.all(ops.equal(x, scaling["padding"]), -1)[..., None]
    return ops.where(is_padding, x, (x - shift) / scale)


def in_units(head: Tensor, shift: np.ndarray, scale: np.ndarray, is_softplus: np.ndarray) -> Tensor:
    """An output that a likelihood reads through a softplus has that softplus scaled."""
    head = _as_float(head)
    shift, scale = ops.cast(shift, head.dtype), ops.cast(scale, head.dtype)
    if not is_softplus.any():
        return shift + scale * head
    spread = scale * _special.softplus(ops.maximum(head, -40.0))
    return ops.where(is_softplus, spread + ops.log(-_special.expm1(-spread)), shift + scale * head)


def _as_float(values: Tensor) -> Tensor:
    """Half precision would round a price or a year."""
    return values if ops.dtype_of(values) == "float64" else ops.cast(values, "float32")
