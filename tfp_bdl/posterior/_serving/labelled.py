"""Served models that read a data frame's columns by their labels, as their posterior does."""

from typing import Any

import keras

from tfp_bdl._base.types import Nest
from tfp_bdl._data import frames


class ReadsLabels:
    """To come before `keras.Model` among the bases of a class."""

    def training_columns(self) -> frames.Columns:
        raise NotImplementedError

    def __call__(self, inputs: Nest, *arguments: Any, **options: Any) -> Nest:
        return self._on_matched("__call__", inputs, *arguments, **options)

    def predict(self, x: Nest, *arguments: Any, **options: Any) -> Nest:
        return self._on_matched("predict", x, *arguments, **options)

    def predict_on_batch(self, x: Nest) -> Nest:
        return self._on_matched("predict_on_batch", x)

    def _on_matched(self, method: str, x: Nest, *arguments: Any, **options: Any) -> Nest:
        x = frames.matched("x", x, self.training_columns())
        return getattr(super(), method)(x, *arguments, **options)


@keras.saving.register_keras_serializable("tfp_bdl.posterior")
class Labelled(ReadsLabels, keras.Model):
    """A functional model that ends in a `ServedPosterior`."""

    def training_columns(self) -> frames.Columns:
        return self.layers[-1].training_columns()
