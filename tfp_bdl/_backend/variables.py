"""To be deleted once on_jax/autodiff.py imports from `ops`."""

from tfp_bdl._backend.ops import positions_of as positions_of
