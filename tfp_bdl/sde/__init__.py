"""Stochastic differential equations, in the manner of `tfp.math.ode`."""

from tfp_bdl.sde._brownian import BrownianTree, Increment
from tfp_bdl.sde._equation import Diffusion as Diffusion
from tfp_bdl.sde._equation import Equation as Equation
from tfp_bdl.sde._equation import checked_drift as checked_drift
from tfp_bdl.sde._kl import solve_with_kl
from tfp_bdl.sde._results import Results, Status
from tfp_bdl.sde._results import nan_unless as nan_unless
from tfp_bdl.sde._results import raise_unless_solved as raise_unless_solved
from tfp_bdl.sde._solve import Options as Options
from tfp_bdl.sde._solve import integrate as integrate
from tfp_bdl.sde._solve import new_path as new_path
from tfp_bdl.sde._solve import solve
from tfp_bdl.sde._state import Structure as Structure
from tfp_bdl.sde._state import as_type as as_type
from tfp_bdl.sde._times import Times as Times

__all__ = ["BrownianTree", "Increment", "Results", "Status", "solve", "solve_with_kl"]
