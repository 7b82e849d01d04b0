"""Small models and data with known answers, shared by the tests."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np

import tfp_bdl as bdl
from tests.backends import require_tensorflow

ROOT = Path(__file__).parent.parent
IS_OLD_KERAS = tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16)


class Constant(keras.Model):
    """Outputs its weights for every input: `size` independent one-weight problems."""

    def __init__(self, size):
        super().__init__()
        self.location = self.add_weight(shape=(size,), initializer="zeros", name="location")
        self.built = True

    def call(self, x):
        return keras.ops.zeros_like(x, self.location.dtype) + self.location


def classification(size=48, classes=3):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(size, 4)).astype("float32")
    return x, x[:, :classes].argmax(axis=1)


def dense(outputs=3, activation=None, inputs=4):
    return keras.Sequential([keras.Input((inputs,)), keras.layers.Dense(outputs, activation)])


def fit(model, data, *, epochs=1, callbacks=(), **options):
    return model.fit(
        data, epochs=epochs, callbacks=list(callbacks), shuffle=False, verbose=0, **options
    )


def collect(model, x, y, loss, *, optimizer=None, epochs=2, batch_size=16, **options):
    """Trains briefly, and returns the collector."""
    size = len(keras.tree.flatten(y)[0])
    model.compile(optimizer or bdl.optimizers.SGLD(0.01, num_data=size, seed=1), loss)
    collector = bdl.callbacks.SampleCollector(**options)
    fit(
        model,
        bdl.batches(x, y, batch_size=batch_size, seed=2),
        epochs=epochs,
        callbacks=[collector],
    )
    return collector


def weight_draws(posterior, index=0):
    return np.stack([posterior.get_weights(i)[index] for i in range(len(posterior))])


def run_python(code, *arguments, **environment):
    """Runs code in a new process, and returns how it ended."""
    return subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        capture_output=True,
        text=True,
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
        check=False,
    )


def one_batch(x, y):
    """A dataset that is this batch."""
    return bdl.batches(np.float32(x), np.float32(y), batch_size=len(x))


def sync(model):
    """In an epoch on JAX a model's variables are empty, until a callback asks for it."""
    reader = keras.callbacks.Callback()
    reader.set_model(model)
    return reader.model


def of_unknown_length(batches):
    require_tensorflow()  # A `PyDataset` knows its length, or has none.
    return batches.filter(lambda *_: True)
