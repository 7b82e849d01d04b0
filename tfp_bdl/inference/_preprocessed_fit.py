"""`fit` for a model with a preprocessor.

A keras-hub task's own `fit` takes no generator or `PyDataset`, and a model that wraps a task has
Keras's. So the batches are preprocessed here, and given to Keras's `fit` and `evaluate`.
"""

from collections.abc import Iterator
from typing import Any

import keras

from tfp_bdl._base.types import Inputs, Logs, Nest
from tfp_bdl._data import streams
from tfp_bdl._data.streams import Rows
from tfp_bdl._model import preprocessed_data


def fit(
    model: keras.Model,
    data: Inputs,
    *,
    seeds: Iterator[int],
    validation_data: Inputs,
    callbacks: list[keras.callbacks.Callback],
    validation_batch_size: int,
    **options: Any,
) -> None:
    """`data` is an endless stream of raw batches, and `seeds` has one for each."""
    if validation_data is not None:
        callbacks = [_Validation(validation_data, validation_batch_size), *callbacks]
    batches = _for_keras(model, streams.weighted(iter(data), None, None, 1), seeds)
    keras.Model.fit(model, batches, callbacks=callbacks, **options)


def _for_keras(
    model: keras.Model, batches: Iterator[Rows], seeds: Iterator[int] | None = None
) -> Iterator[Nest]:
    found = preprocessed_data.for_call(model, batches, seeds)
    return (keras.utils.pack_x_y_sample_weight(*rows) for rows in found)


class _Validation(keras.callbacks.Callback):
    """Adds the validation scores to an epoch's logs, for the callbacks after it."""

    def __init__(self, data: Inputs, batch_size: int) -> None:
        super().__init__()
        rows = Rows(*data) if isinstance(data, tuple) else Rows(data)
        self._read = lambda: streams.weighted(*rows, batch_size)
        self._steps = sum(1 for _ in self._read())

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        batches = _for_keras(self.model, self._read())
        scores = keras.Model.evaluate(
            self.model, batches, steps=self._steps, verbose=0, return_dict=True
        )
        if logs is not None:
            logs.update({f"val_{name}": value for name, value in scores.items()})
