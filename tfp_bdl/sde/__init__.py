"""Stochastic differential equations, in the manner of `tfp.math.ode`."""

from tfp_bdl.sde._brownian import BrownianTree, Increment
from tfp_bdl.sde._kl import solve_with_kl
from tfp_bdl.sde._results import Results, Status
from tfp_bdl.sde._solve import solve

__all__ = ["BrownianTree", "Increment", "Results", "Status", "solve", "solve_with_kl"]
