"""Whole jobs in one call: `sample` and `laplace`."""

from tfp_bdl._inference.closing import (
    Comparison,
    advice_on_baselines,
    compare_with_baselines,
    length_setting,
)
from tfp_bdl._inference.laplace_fit import laplace
from tfp_bdl._inference.sampling import sample
