"""Every private part of Keras that the package uses, and what it reads from a running `fit`."""

from typing import TYPE_CHECKING

from tfp_bdl._backend import late
from tfp_bdl._keras import datasets, keras_internals, masks, probes
from tfp_bdl._keras.datasets import Contents, Order, Ordered
from tfp_bdl._keras.probes import FitCall
from tfp_bdl._keras.stateless import (
    Applied,
    Substitution,
    apply,
    captured_weights_error,
    has_users_layer,
    is_users_layer,
    positions_read,
    refresh_normalization,
)

if TYPE_CHECKING or late.ON_TENSORFLOW:
    from tfp_bdl._keras import on_tensorflow as fitting
else:
    from tfp_bdl._keras import on_jax as fitting
