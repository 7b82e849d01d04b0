"""Models that carry a table's `Schema`, so that it is stored and served with their weights."""

from typing import Any, Self

import keras
from keras import ops

from tfp_bdl._base import Tensor
from tfp_bdl._data import ENCODED, Schema
from tfp_bdl._units import network_of


class TableModel(keras.Model):
    """Takes what `schema.read` gives. A posterior of such a model reads raw tables by itself."""

    def __init__(self, schema: Schema, **kwargs: Any) -> None:
        # Half precision would round the positions of levels.
        super().__init__(**{**kwargs, "dtype": keras.config.floatx(), "autocast": False})
        self.schema = schema
        self.built = True

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "schema": self.schema.as_json()}

    def get_build_config(self) -> None:
        """None, since the constructor makes the weights."""


@keras.saving.register_keras_serializable("tfp_bdl.tables")
class OneHotModel(TableModel):
    """Gives a network the numbers, a flag for each that may be missing, and one-hot levels."""

    def __init__(self, schema: Schema, network: keras.Model, **kwargs: Any) -> None:
        super().__init__(schema, **kwargs)
        self.network = network
        self.run_eagerly, self.jit_compile = network.run_eagerly, network.jit_compile

    @staticmethod
    def count_features(schema: Schema) -> int:
        return len(schema.numbers) + len(_flagged(schema)) + sum(schema.level_counts)

    def call(self, inputs: dict[str, Tensor], training: bool | None = None) -> Tensor:
        numbers, flags, positions = self.schema.split(inputs[ENCODED])
        parts = [numbers, *(flags[:, i : i + 1] for i in _flagged(self.schema))]
        for i, count in enumerate(self.schema.level_counts):
            parts.append(ops.one_hot(ops.cast(positions[:, i], "int32"), count, dtype=self.dtype))
        return self.network(ops.concatenate(parts, 1), training=training)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"network": keras.saving.serialize_keras_object(self.network)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        network = keras.saving.deserialize_keras_object(config["network"])
        return cls(Schema.from_json(config["schema"]), network, name=config["name"])


def schema_of(model: keras.Layer) -> Schema | None:
    network = network_of(model)
    return network.schema if isinstance(network, TableModel) else None


def _flagged(schema: Schema) -> list[int]:
    return [i for i, number in enumerate(schema.numbers) if number.may_be_missing]
