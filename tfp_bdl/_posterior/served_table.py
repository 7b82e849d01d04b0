"""The served model of a raw table, whose inputs are the table's own columns."""

import keyword
import re
from collections.abc import Mapping
from typing import Any, Self

import keras
import numpy as np

from tfp_bdl._backend import late, ops
from tfp_bdl._base import Nest, Tensor, silenced
from tfp_bdl._data import ENCODED, Column, Schema, arrays

_NO_LEVEL = "\x1f unseen level"  # The lookup's own token, which must not be one of the levels.


def served_table(schema: Schema, mixture: keras.Model) -> keras.Model:
    """`mixture` takes what `schema` encodes."""
    inputs = table_inputs(schema)
    outputs = mixture(EncodeColumns(schema, name="encode_columns")(inputs))
    with silenced():  # Keras warns of a key that is not its input's name.
        served = ServedTable(inputs, outputs, name="posterior")
    served(inputs)  # Keras converts to ONNX only a model that has been called.
    return served


def table_inputs(schema: Schema) -> Nest:
    if schema.is_array:
        return keras.Input((len(schema.columns),), dtype=schema.columns[0].dtype, name="x")
    pairs = zip(schema.columns, _input_names(schema.names), strict=True)
    return {each.name: keras.Input((), dtype=each.dtype, name=name) for each, name in pairs}


@keras.saving.register_keras_serializable("tfp_bdl.posterior")
class ServedTable(keras.Model):
    """A functional model of an `EncodeColumns` and a mixture.

    Tensors go through both. Any other table is read on the host, as `Posterior` reads it, which
    matches its columns by name, checks them, and works on JAX too.
    """

    def __call__(self, inputs: Nest, *arguments: Any, **options: Any) -> Nest:
        if holds_tensors(inputs):
            return super().__call__(inputs, *arguments, **options)
        return self.layers[-1](self._schema.read(inputs), *arguments, **options)

    def call(self, inputs: Nest, training: bool | None = None) -> Nest:
        traced = ("float32", keras.config.floatx())
        others = [each.name for each in self._schema.columns if each.dtype not in traced]
        if others and not late.ON_TENSORFLOW:
            raise NotImplementedError(
                f"JAX cannot trace the text or the float64 of the columns {others}. Pass a data "
                "frame or NumPy arrays. To export the model, pickle the estimator, and load it "
                "with KERAS_BACKEND=tensorflow."
            )
        return super().call(inputs, training)

    def predict(self, x: Nest, *arguments: Any, **options: Any) -> Nest:
        if arrays.is_stream(x):
            return super().predict(x, *arguments, **options)
        return self.layers[-1].predict(self._schema.read(x), *arguments, **options)

    def predict_on_batch(self, x: Nest) -> Nest:
        return self.layers[-1].predict_on_batch(self._schema.read(x))

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        with silenced():
            return super().from_config(config, custom_objects)

    @property
    def _schema(self) -> Schema:
        return self.layers[-2].schema


@keras.saving.register_keras_serializable("tfp_bdl.posterior")
class EncodeColumns(keras.Layer):
    """Does in a graph what `Schema.read` does on the host."""

    def __init__(self, schema: Schema, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False, "trainable": False})
        self.schema = schema
        self.lookups = [
            keras.layers.StringLookup(vocabulary=list(each.levels), oov_token=_NO_LEVEL)
            for each in (self._levels() if late.ON_TENSORFLOW else ())
        ]
        self.supports_jit, self.built = not schema.categories, True

    def call(self, inputs: Nest) -> dict[str, Tensor]:
        if self.schema.is_array:
            names = self.schema.names
            inputs = dict(zip(names, ops.unstack(inputs, len(names), 1), strict=True))
        values = dict(inputs)
        for column, lookup in zip(self._levels(), self.lookups, strict=True):
            # The lookup gives 0 for an unseen level, where the schema has the last position.
            values[column.name] = (lookup(values[column.name]) - 1) % (len(column.levels) + 1)
        return self.schema.encode(values)

    def _levels(self) -> list[Column]:
        return [each for each in self.schema.columns if each.kind == "level"]

    def compute_output_spec(self, inputs: Nest) -> dict[str, keras.KerasTensor]:
        return {ENCODED: keras.KerasTensor((None, self.schema.width), keras.config.floatx())}

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "schema": self.schema.as_json()}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(Schema.from_json(config["schema"]), name=config["name"])


def _input_names(labels: list[str]) -> list[str]:
    """Distinct names of the kind that a SavedModel's signature allows."""
    taken = ["encode_columns", "mixture"]
    for label in labels:
        name = re.sub("[^a-z0-9]+", "_", label.lower()).strip("_")
        name = name if name[:1].isalpha() else f"column_{name}"
        while name in taken or keyword.iskeyword(name):
            name += "_"
        taken.append(name)
    return taken[2:]


def holds_tensors(inputs: Any) -> bool:
    parts = inputs.values() if isinstance(inputs, Mapping) else [inputs]
    others = (each for each in parts if not isinstance(each, np.ndarray))
    return any(isinstance(each, keras.KerasTensor) or ops.is_tensor(each) for each in others)
