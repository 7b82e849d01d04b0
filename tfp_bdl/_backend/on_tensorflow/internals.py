"""To be deleted once `layers` and `optimizers` use the new names."""

from tfp_bdl._backend import late
from tfp_bdl._backend.on_tensorflow import compiling, replicas

broadcast, thread_of_step = late.broadcast_distribution, replicas.thread_of_step
current_graph, is_control_flow_in = compiling.current_trace, compiling.is_in_control_flow_of
