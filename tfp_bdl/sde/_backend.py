"""The solver's primitives, in Keras's backend. The TensorFlow twin documents each name."""

from typing import TYPE_CHECKING

from tfp_bdl._backend import late

if TYPE_CHECKING or late.ON_TENSORFLOW:
    from tfp_bdl.sde import _on_tensorflow as primitives
else:
    from tfp_bdl.sde import _on_jax as primitives

__all__ = ["primitives"]
