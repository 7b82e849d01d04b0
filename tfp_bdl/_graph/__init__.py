"""Reading, comparing and linearising the graph of a traced function."""

from typing import TYPE_CHECKING

from tfp_bdl._backend import late
from tfp_bdl._graph import programs

if TYPE_CHECKING or late.ON_TENSORFLOW:
    from tfp_bdl._graph import on_tensorflow as graphs
else:
    from tfp_bdl._graph import on_jax as graphs
