"""The served model of a posterior that is calibrated by group. It takes `(inputs, groups)`."""

from typing import Any, Self

import keras
import numpy as np

from tfp_bdl._backend import ops
from tfp_bdl._base import Nest, Tensor, silenced
from tfp_bdl._data import Groups, Schema, arrays
from tfp_bdl._posterior.served_table import EncodeColumns, holds_tensors, table_inputs


def served_with_groups(
    mixture: keras.Model, inputs: Nest, groups: Groups, schema: Schema | None
) -> keras.Model:
    """`mixture` takes the pair of `inputs` and the groups' positions."""
    if inputs is None:
        raise ValueError(
            "To be served with `groups`, a model must declare its inputs. Wrap it, as in "
            "`keras.Model(inputs, model(inputs))`, with a `keras.Input` for each."
        )
    positions = keras.Input((), dtype="int32", name="group_positions")
    pair = [inputs, positions]
    by_position = keras.Model(pair, mixture(pair), name="by_position")
    raw = table_inputs(schema) if schema else inputs
    encoded = EncodeColumns(schema, name="encode_columns")(raw) if schema else raw
    name = "groups"
    while name in [each.name for each in keras.tree.flatten(raw)]:
        name += "_"
    labels = keras.Input((), dtype=groups.dtype, name=name)
    with silenced():  # Keras warns of a key that is not its input's name.
        outputs = by_position([encoded, FindGroups(groups, name="find_groups")(labels)])
        served = ServedGroups([raw, labels], outputs, name="posterior")
    served([raw, labels])  # Keras converts to ONNX only a model that has been called.
    return served


@keras.saving.register_keras_serializable("tfp_bdl.posterior")
class ServedGroups(keras.Model):
    """Tensors go through every layer. Other data are read on the host, as `ServedTable`'s are."""

    def __call__(self, inputs: Nest, *arguments: Any, **options: Any) -> Nest:
        if holds_tensors(_as_pair(inputs)[1]):
            return super().__call__(list(inputs), *arguments, **options)
        return self.layers[-1](arrays.as_tensors(self._read(inputs)), *arguments, **options)

    def predict(self, x: Nest, *arguments: Any, **options: Any) -> Nest:
        if arrays.is_stream(x):
            return super().predict(x, *arguments, **options)
        return self.layers[-1].predict(self._read(x), *arguments, **options)

    def predict_on_batch(self, x: Nest) -> Nest:
        return self.layers[-1].predict_on_batch(self._read(x))

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        with silenced():
            return super().from_config(config, custom_objects)

    def _read(self, inputs: Nest) -> Nest:
        x, groups = _as_pair(inputs)
        schemas = [each.schema for each in self.layers if isinstance(each, EncodeColumns)]
        columns = self.layers[-1].get_layer("mixture").training_columns()
        x = schemas[0].read(x) if schemas else arrays.match_columns("x", x, columns)
        x = x if holds_tensors(x) else arrays.as_arrays("x", x)
        positions = self.get_layer("find_groups").groups.positions(groups)
        arrays.count_examples(x=x, groups=positions)
        return [x, positions]


@keras.saving.register_keras_serializable("tfp_bdl.posterior")
class FindGroups(keras.Layer):
    """Does in a graph what `Groups.positions` does on the host.

    Where a graph cannot raise, an unknown group has the position after the last.
    """

    def __init__(self, groups: Groups, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False, "trainable": False})
        # Keras would track and wrap an attribute, but does not look inside a closure.
        self._groups = lambda: groups
        self.supports_jit, self.built = groups.dtype != "string", True

    @property
    def groups(self) -> Groups:
        return self._groups()

    def call(self, labels: Tensor) -> Tensor:
        parse: Any = {"string": str, "int64": int, "bool": "True".__eq__}[self.groups.dtype]
        known = list(map(parse, self.groups.labels))
        matches = ops.cast(ops.equal(ops.expand_dims(labels, 1), np.array(known)), "int32")
        positions = len(known) - ops.sum(matches * np.arange(len(known), 0, -1, dtype="int32"), 1)
        rule = "`groups` must hold only those on which it was calibrated. Received:"
        ops.assert_all(positions < len(known), labels, rule, "")
        return positions

    def compute_output_spec(self, labels: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(labels.shape, "int32")

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "labels": list(self.groups.labels), "type": self.groups.dtype}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(Groups(config["labels"], config["type"]), name=config["name"])


def _as_pair(inputs: Nest) -> tuple[Nest, Any]:
    if not isinstance(inputs, list | tuple) or len(inputs) != 2:
        raise TypeError(
            "This model is calibrated by group, so it takes the pair `(x, groups)`. "
            f"Received: {type(inputs).__name__}"
        )
    return inputs[0], inputs[1]
