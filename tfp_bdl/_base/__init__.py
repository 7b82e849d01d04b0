"""What every room uses: checks, configs, the warning class and progress bars."""

from tfp_bdl._base import checks, configs, rounding, sizes
from tfp_bdl._base.configs import arguments_in
from tfp_bdl._base.reporting import BayesWarning, Progress, check_verbose, silenced, warn
from tfp_bdl._base.types import (
    Distribution,
    DType,
    Inputs,
    LearningRate,
    Logs,
    Nest,
    PathLike,
    Shape,
    Targets,
    Tensor,
    TensorLike,
    Verbose,
)
