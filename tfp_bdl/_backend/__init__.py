"""All that depends on TensorFlow or JAX as such, or on a private part of Keras.

`on_tensorflow` and `on_jax` have twin modules, of which this offers those of Keras's backend. A
name's contract is in its TensorFlow twin; tests/backend/test_twins.py keeps the two in step.
"""

from typing import TYPE_CHECKING

import keras

if TYPE_CHECKING or keras.backend.backend() == "tensorflow":
    from tfp_bdl._backend.on_tensorflow import (
        autodiff,
        batching,
        compiling,
        fitting,
        graphs,
        linearizing,
        precision,
        randomness,
        replicas,
        serving,
        updating,
        vectorizing,
        workers,
    )
elif keras.backend.backend() == "jax":
    from tfp_bdl._backend.on_jax import (
        autodiff,
        batching,
        compiling,
        fitting,
        graphs,
        linearizing,
        precision,
        randomness,
        replicas,
        serving,
        updating,
        vectorizing,
        workers,
    )
else:
    raise ImportError(
        "tfp_bdl runs on Keras's TensorFlow and JAX backends: set KERAS_BACKEND=tensorflow or "
        f"KERAS_BACKEND=jax before importing Keras. Received: backend={keras.backend.backend()!r}"
    )

Workers = workers.Workers

__all__ = [
    "Workers",
    "autodiff",
    "batching",
    "compiling",
    "fitting",
    "graphs",
    "linearizing",
    "precision",
    "randomness",
    "replicas",
    "serving",
    "updating",
    "vectorizing",
]
