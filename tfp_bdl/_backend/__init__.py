"""What differs between TensorFlow and JAX: operations, compilation, gradients and devices.

`on_tensorflow` and `on_jax` hold twin modules, and this package exports those of Keras's backend.
The TensorFlow twin documents each name; tests/backend/test_twins.py checks that the two agree.
"""

from typing import TYPE_CHECKING

import keras

from tfp_bdl._backend import late, noise, ops
from tfp_bdl._backend.late import tfd
from tfp_bdl._backend.ops import (
    Layout,
    is_variable,
    path_of,
    positions_of,
    saved_variables,
    steps_taken,
)
from tfp_bdl._backend.team import Team

if TYPE_CHECKING or keras.backend.backend() == "tensorflow":
    from tfp_bdl._backend.on_tensorflow import (
        autodiff,
        chain_axis,
        compiling,
        devices,
        randomness,
        replicas,
    )
elif keras.backend.backend() == "jax":
    from tfp_bdl._backend.on_jax import (
        autodiff,
        chain_axis,
        compiling,
        devices,
        randomness,
        replicas,
    )
else:
    raise ImportError(
        "tfp_bdl runs on Keras's TensorFlow and JAX backends: set KERAS_BACKEND=tensorflow or "
        f"KERAS_BACKEND=jax before importing Keras. Received: backend={keras.backend.backend()!r}"
    )

Workers = replicas.Workers
