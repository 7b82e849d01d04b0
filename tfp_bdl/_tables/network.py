"""The default network of the scikit-learn estimators. docs/reference/tables.md describes it."""

import functools
import math
from collections.abc import Callable
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from tfp_bdl import priors
from tfp_bdl._base import Tensor
from tfp_bdl._data import ENCODED, Schema
from tfp_bdl._tables.features import Features
from tfp_bdl._tables.mixture_head import MixtureHead
from tfp_bdl._tables.model import TableModel
from tfp_bdl.likelihoods import HeadLayout

_EMBEDDING_SIZE = 8
_MOST_TENTS = 1024  # Of all the numbers together.
_HIDDEN_LAYERS = ((5000, [32] * 3), (200_000, [48] * 4), (math.inf, [64] * 4))  # By the most rows.


@keras.saving.register_keras_serializable("tfp_bdl.tables")
class TableNetwork(TableModel):
    """ReLU layers over a table's `Features` and embeddings.

    Each group of features has a scale of its own, which is sampled, so that a useless group is
    switched off. Training never touches the weights of an unseen level, of the distance beyond a
    number's range, or of the flag of one that is never missing. So they follow the prior, and widen
    a prediction that needs them.
    """

    def __init__(
        self, features: Features, widths: list[int], head: MixtureHead | None, **kwargs: Any
    ) -> None:
        """`widths` are those of the hidden layers, and then of the last one."""
        super().__init__(features.schema, **kwargs)
        self._head = head
        self.features, counts = features, features.schema.level_counts
        embedded = [i for i in range(len(counts)) if i not in features.one_hot]
        groups = features.groups()
        groups += [("levels", i) for i in embedded for _ in range(_EMBEDDING_SIZE)]
        numbering = {group: number for number, group in enumerate(dict.fromkeys(groups))}
        # Arrays, because Keras would track and wrap a list.
        self._widths, self._embedded = np.array(widths), np.array(embedded, int)
        self._group_of_feature = np.array([numbering[group] for group in groups])
        self._first_rows = np.cumsum([0, *(counts[i] for i in embedded)], dtype="int32")

        columns = len(self.schema.numbers) + len(counts)
        self.kernel = self._add_normal("kernel", (len(groups), widths[0]), 0.5 / math.sqrt(columns))
        self.bias = self.add_weight((widths[0],), "zeros", name="bias")
        self.log_scales = self.add_weight((len(numbering),), "zeros", name="log_scales")
        if embedded:
            shape = int(self._first_rows[-1]), _EMBEDDING_SIZE
            self.embeddings = self._add_normal("embeddings", shape, 0.1)
        self.dense = [
            keras.layers.Dense(width, dtype=self.dtype, name=f"dense_{i}")
            for i, width in enumerate(widths[1:], 1)
        ]
        for layer, fan_in in zip(self.dense, widths, strict=False):
            layer.build((None, fan_in))

    @classmethod
    def maker(
        cls, schema: Schema, matrix: np.ndarray, outputs: int, layout: HeadLayout | None
    ) -> Callable[[], Self]:
        """A function that makes networks of a size that suits the training table, `matrix`."""
        bins, hidden = _size_for(len(matrix))
        bins = min(bins, _MOST_TENTS // max(len(schema.numbers), 1))
        features = Features.of(schema, matrix, max(bins, 1))
        head = None
        if layout is not None and layout.components > 1:
            head = MixtureHead(layout.targets.shape[1], layout.components)
            outputs += head.added_inputs
        return functools.partial(cls, features, [*hidden, outputs], head, name="table_network")

    @staticmethod
    def default_prior() -> priors.PriorSpec:
        return {
            "bias": priors.Normal(1.0),
            "log_scales": priors.Normal(2.0),
            "": priors.Hierarchical(),
        }

    def call(self, inputs: dict[str, Tensor], training: bool | None = None) -> Tensor:
        matrix = inputs[ENCODED]
        parts = [self.features(matrix), *([self._embed(matrix)] if len(self._embedded) else [])]
        scales = ops.take(ops.exp(self.log_scales), self._group_of_feature, axis=0)
        if training:  # Scaling the kernel spares the gradient of the fixed features.
            kernel, count = self.kernel * scales[:, None], len(self.features.means)
            hidden = ops.matmul(parts[0], kernel[:count]) + self.bias
            hidden = sum((ops.matmul(part, kernel[count:]) for part in parts[1:]), hidden)
        else:  # A served row is far smaller than the kernel.
            hidden = ops.matmul(ops.concatenate(parts, 1) * scales, self.kernel) + self.bias
        for layer in self.dense:
            hidden = layer(ops.relu(hidden))
        return hidden if self._head is None else self._head(hidden)

    def get_config(self) -> dict[str, Any]:
        own = {"features": self.features.as_json(), "widths": self._widths.tolist()}
        return super().get_config() | own | {"head": self._head and vars(self._head)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        features = Features.from_json(Schema.from_json(config["schema"]), config["features"])
        head = config["head"] and MixtureHead(**config["head"])
        return cls(features, list(config["widths"]), head, name=config["name"])

    def _embed(self, matrix: Tensor) -> Tensor:
        positions = ops.take(self.schema.split(matrix)[2], self._embedded, axis=1)
        rows = ops.cast(positions, "int32") + self._first_rows[:-1]
        found = ops.take(self.embeddings, ops.reshape(rows, (-1,)), axis=0)
        return ops.reshape(found, (-1, len(self._embedded) * _EMBEDDING_SIZE))

    def _add_normal(self, name: str, shape: tuple[int, int], stddev: float) -> keras.Variable:
        return self.add_weight(shape, keras.initializers.RandomNormal(0, stddev), name=name)


def _size_for(rows: int) -> tuple[int, list[int]]:
    """The bins of a number, and the widths of the hidden layers."""
    bins = int(np.clip(2 ** round(math.log2(rows / 128)), 16, 128))
    return bins, next(hidden for most, hidden in _HIDDEN_LAYERS if rows <= most)
